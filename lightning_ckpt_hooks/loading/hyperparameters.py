"""Which hyperparameters differ between two launches."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any


def differing(stored: Mapping[Any, Any], current: Mapping[Any, Any]) -> list[str]:
    """Names with a leading underscore are LightningCLI's own."""
    names = [name for name in {**stored, **current} if not str(name).startswith("_")]
    return [str(n) for n in names if n not in stored or n not in current or _differ(stored[n], current[n])]


def _differ(old: Any, new: Any) -> bool:
    try:
        return bool(_plain(old) != _plain(new))
    except Exception:  # Such as a dataclass that holds an array, or a config value that cannot be resolved.
        return False


def _plain(value: Any) -> Any:
    """A form that is equal for equal values, also for arrays, NaN, and objects that compare by identity."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(each) for each in value]
    if isinstance(value, float) and value != value:
        return "nan"
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _plain(value.tolist())
    if isinstance(value, partial):
        return [_plain(each) for each in (value.func, value.args, value.keywords)]
    if isinstance(value, Namespace | SimpleNamespace):
        return _plain(vars(value))
    if value is None or any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return value
    return type(value), re.sub(r"0x[0-9a-fA-F]+|\d{9,}", "", repr(value))  # Without its address.
