"""Find out, without running it, whether code gathers tensors from all ranks. Those must have one size."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single"}
_DIST_GATHER = ("dist", "gather"), ("distributed", "gather")
_LIBRARIES = {"torch", "torchmetrics", "numpy", "lightning", "pytorch_lightning", "lightning_fabric"}
_PASSED_OVER = _LIBRARIES | {"lightning_ckpt_hooks"} | sys.stdlib_module_names


def gathering_function(roots: Iterable[Any], module: nn.Module, depth: int) -> str | None:
    """The name of a function that gathers, among the roots and what they name. Any of them may be handed `module`."""
    level, seen = list(roots), set()
    for _ in range(depth):
        found = []
        for each in level:
            owner, function = (each.__self__, each.__func__) if isinstance(each, MethodType) else (None, each)
            function = inspect.unwrap(function)
            if not _is_users(function) or (function, id(owner)) in seen:
                continue
            seen.add((function, id(owner)))
            codes = list(_with_nested(function.__code__))
            names = {name for code in codes for name in code.co_names}
            named = _reachable([owner, module, *_variables(function, names)], names)
            if names & _GATHERS or any(map(_is_gather, named)) or any(map(_calls_dist_gather, codes)):
                return str(function.__qualname__)
            found += [call for thing in named if thing is not module for call in _calls_of(thing)]
        level = found
    return None


def _is_users(function: Any) -> bool:
    return type(function) is FunctionType and (function.__module__ or "").partition(".")[0] not in _PASSED_OVER


def _is_gather(thing: Any) -> bool:
    """Under any alias."""
    return type(thing) is FunctionType and thing.__name__ in _GATHERS


def _calls_dist_gather(code: CodeType) -> bool:
    """The name `gather` alone is far more often that of `torch.gather`."""
    words = (each.argval for each in dis.get_instructions(code) if isinstance(each.argval, str))
    return "gather" in code.co_names and any(pair in _DIST_GATHER for pair in itertools.pairwise(words))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


def _variables(function: FunctionType, names: set[str]) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def _reachable(start: list[Any], names: set[str]) -> list[Any]:
    """Through attributes with these names."""
    things, known = list(start), set(map(id, start))
    for thing in things:
        for attribute in _attributes(thing, names):
            if id(attribute) not in known and len(things) < 1000:
                known.add(id(attribute))
                things.append(attribute)
    return things


def _attributes(thing: Any, names: set[str]) -> Iterator[Any]:
    """Runs no property. A method comes from every base class, for `super()`."""
    if type(thing) in (FunctionType, MethodType):
        return
    own = _fields(thing)
    for fields in own, own.get("_modules", {}) if issubclass(type(thing), nn.Module) else {}:
        yield from (fields[name] for name in names & fields.keys())
    if not issubclass(type(thing), ModuleType) and thing is not None:
        for kind in thing.__mro__ if issubclass(type(thing), type) else type(thing).__mro__:
            for member in (vars(kind)[name] for name in names & vars(kind).keys()):
                function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                if type(function) is FunctionType:
                    yield MethodType(function, thing)


def _fields(thing: Any) -> Any:
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def _calls_of(thing: Any) -> list[Any]:
    if type(thing) in (FunctionType, MethodType):
        return [thing]
    parts = thing.modules() if issubclass(type(thing), nn.Module) else [thing]
    return [each for part in parts for each in _attributes(part, {"forward", "__call__"}) if callable(each)]
