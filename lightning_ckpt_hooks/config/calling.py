"""Call a constructor with arguments as people type them."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from lightning_ckpt_hooks.messages import did_you_mean, listed

_KEYWORDS = ("mode", "rule", "ties", "format", "position", "save_strategy", "eval_strategy", "early_stop_strategy")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def call(kind: str, factory: Callable[..., Any], given: Mapping[Any, Any]) -> Any:
    parameters = inspect.signature(factory).parameters.values()
    named = {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    ours = factory.__module__.partition(".")[0] == "lightning_ckpt_hooks"
    values = {}
    for name, value in given.items():
        if name not in named:
            if not takes_any:
                raise ValueError(
                    f"{kind} has no argument {name!r}.{did_you_mean(name, named)} It takes {listed(named)}."
                )
            values[name] = value
        elif value is None and ours and not _may_be(named[name], type(None)) and not _may_be(named[name], Any):
            raise ValueError(f"{kind}'s argument {name!r} is empty. Give it a value, or leave it out.")
        elif ours and name in _KEYWORDS and isinstance(value, str):
            values[name] = value.strip().lower()
        else:
            values[name] = _converted(value, named[name])
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in values]:
        raise ValueError(f"{kind} needs the argument {listed(missing)}.")
    return factory(**values)


def _may_be(parameter: inspect.Parameter, kind: Any) -> bool:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return type(parameter.default) is kind
    if isinstance(annotation, str):
        return getattr(kind, "__name__", None) in annotation.replace(" ", "").split("|")
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return kind in (typing.get_args(annotation) if is_union else [annotation])


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    if _may_be(parameter, str):
        return value
    if _may_be(parameter, bool):
        return as_truth(value)
    if _may_be(parameter, int) or _may_be(parameter, float):
        return as_number(value, whole=_may_be(parameter, int))
    return value


def as_truth(value: Any) -> Any:
    """ "false" as False. What is no truth value stays as it is, for the check that follows to name."""
    return _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value


def as_number(value: Any, *, whole: bool = False) -> Any:
    """ "5" as 5, and where a whole number is wanted, 1e3 as 1000."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if whole and isinstance(value, float) and value.is_integer() else value
