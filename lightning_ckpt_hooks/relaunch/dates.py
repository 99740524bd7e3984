"""Dates and times in paths and names, which differ from launch to launch and mean nothing by it."""

import glob
import re

_DAY = r"20\d\d[-_./]?(?:0[1-9]|1[0-2])[-_./]?[0-3]\d|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[0-3]\d"
_TIME = r"[0-2]\d[-_:.]?[0-5]\d(?:[-_:.]?[0-5]\d(?:\.\d{3,6})?)?"
_DATED = re.compile(
    rf"(?<!\d)(?:(?:{_DAY})(?:[-_/T .]{{0,2}}{_TIME})?|[0-2]\d[-:][0-5]\d[-:][0-5]\d|1[7-9]\d{{8}})(?!\d)"
)


def undated(text: str) -> str:
    """The same for two texts that differ only in date and time."""
    return _DATED.sub("<date>", text)


def any_date(path: str) -> str:
    """A pattern for `glob` that matches the path at any date, and some others too."""
    pieces = zip(_DATED.split(path), [*_DATED.findall(path), ""], strict=True)
    return "".join(glob.escape(text) + re.sub(r"[^/]+", "*", date) for text, date in pieces)
