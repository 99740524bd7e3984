"""Dates and times in paths and names, which differ from launch to launch and mean nothing by it."""

import glob
import re
import time

_DAY = r"20\d\d[-_./]?(?:0[1-9]|1[0-2])[-_./]?[0-3]\d|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[0-3]\d"
_TIME = r"[0-2]\d[-_:.]?[0-5]\d(?:[-_:.]?[0-5]\d(?:\.\d{3,6})?)?"
_DAY_SECONDS = 24 * 3600
_DATED = re.compile(
    rf"(?<!\d)(?:(?:{_DAY})(?:[-_/T .]{{0,2}}{_TIME})?|[0-2]\d[-:][0-5]\d[-:][0-5]\d|1[7-9]\d{{8}})(?!\d)"
)


def undated(text: str) -> str:
    """The same for two texts that differ only in date and time."""
    return _DATED.sub("<date>", text)


def is_alike(earlier: str, own: str) -> bool:
    """Whether only the clock has moved. A date that is not of these days says something, as a fold's cut-off does."""
    if undated(earlier) != undated(own):
        return False
    pairs = zip(_DATED.findall(earlier), _DATED.findall(own), strict=False)
    return all(before == now or _is_recent(now) for before, now in pairs)


def _is_recent(date: str) -> bool:
    days = [time.time() + day * _DAY_SECONDS for day in (-2, -1, 0, 1)]  # A job may prepare for long before `fit`.
    if re.fullmatch(r"1\d{9}", date):
        return days[0] < int(date) < days[-1]
    starts = tuple(time.strftime(form, time.localtime(day)) for day in days for form in ("%Y%m%d", "%b%d"))
    plain = re.sub(r"[-_./:]", "", date)
    return plain.startswith(starts) or (plain.isdigit() and len(plain) == len("hhmmss"))


def any_date(path: str) -> str:
    """A pattern for `glob` that matches the path at any date, and some others too."""
    pieces = zip(_DATED.split(path), [*_DATED.findall(path), ""], strict=True)
    return "".join(glob.escape(text) + re.sub(r"[^/]+", "*", date) for text, date in pieces)
