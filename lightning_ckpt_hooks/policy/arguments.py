"""Checks of constructor arguments. Each returns the value in its normal form."""

import math
import numbers
import os
import re
import reprlib
import signal
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(days?|d|hours?|h|minutes?|min|m|seconds?|sec|s)"

DTYPES = "bfloat16", "float16", "float32", "float64"


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be {least} or more, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else count(name, value, least)


def number(name: str, value: Any, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if (isinstance(value, int) and abs(value) > sys.float_info.max) or not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, not {value!r}.")
    if float(value) < least:
        raise ValueError(f"`{name}` must be {least:g} or more, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a string, not {value!r}.")
    if not value.strip():
        raise ValueError(f"`{name}` must not be empty.")
    return value


def texts(name: str, value: Any) -> tuple[str, ...]:
    """One string or several, without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(dict.fromkeys(text(name, item) for item in (value if several else [value])))


def choice(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return str(value)


def dtype(name: str, value: Any) -> str | None:
    """The name of a torch dtype, from the dtype or from that name."""
    return None if value is None else choice(name, str(value).removeprefix("torch."), *DTYPES)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, not {value!r}.")
    return value


def location(name: str, value: Any) -> str:
    """A URL as it is, or an absolute path, so that a later change of directory moves nothing."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{name}` must be a path or a URL, not {value!r}.")
    path = text(name, os.fspath(value))
    if "\0" in path:
        raise ValueError(f"`{name}` must not hold a null character: {path!r}.")
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def duration(name: str, value: Any) -> float:
    """Seconds, from a timedelta, a number of seconds, "1h30m", "HH:MM:SS" or "DD:HH:MM:SS"."""
    if not math.isfinite(seconds := _seconds(name, value)):
        raise ValueError(f"`{name}` must be a finite time, not {reprlib.repr(value)}.")
    return seconds


def time_limit(name: str, value: Any) -> float | None:
    seconds = None if value is None else duration(name, value)
    if seconds == 0:
        raise ValueError(f"`{name}` must be more than 0, not {value!r}. None turns it off.")
    return seconds


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, str):
        return number(name, value, least=0)
    words = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", words):
        return float(words)
    if re.fullmatch(r"(\d+:){2,3}\d+(\.\d+)?", words):
        parts = reversed(words.split(":"))
        return sum(float(part) * _SECONDS[unit] for part, unit in zip(parts, "smhd", strict=False))
    if re.fullmatch(rf"({_AMOUNT}\s*)+", words):
        return sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_AMOUNT, words))
    raise ValueError(f"`{name}` must be a time such as '30m', '1h30m' or '00:30:00', not {value!r}.")


def signals(name: str, value: Any) -> tuple[signal.Signals, ...]:
    found = []
    for item in [value] if isinstance(value, str | int) else value or ():
        try:
            each = signal.Signals[item] if isinstance(item, str) else signal.Signals(item)
        except (KeyError, ValueError):
            raise ValueError(f"`{name}` takes names such as 'SIGTERM', not {item!r}.") from None
        if each.name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"`{name}` cannot hold {each.name}: no process can catch it.")
        found.append(each)
    return tuple(found)
