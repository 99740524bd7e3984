"""The user's functions that some hooks may call, found by the names in their code. Nothing is run."""

import dis
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.attributes import ATOMS, closure_of, fields_of, is_users

_MOST_FUNCTIONS, _MOST_THINGS, _MOST_ITEMS = 500, 5000, 32
_EVERYDAY_NAMES = {name for kind in (torch.Tensor, np.ndarray, list, dict, set, str) for name in dir(kind)}


class CodeSearch:
    """Looks up every name in the code found so far on every object found so far. So it errs towards finding more.

    `forwards` also follows the `forward` of each module that is named. `guesses` also follows `getattr`, and takes a
    method that no object here has from every class that has it: the object may be made later.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        given: Iterable[Any],
        *,
        forwards: bool,
        guesses: bool = False,
        reads: Callable[[Any], bool] = is_users,
    ) -> None:
        """`given` is what the roots get as arguments. `reads` chooses among the functions and classes."""
        self._reads = reads
        self.functions: list[FunctionType] = []
        self.names: set[str] = set()
        self._things: dict[int, Any] = {id(each): each for each in given}
        self._calls: dict[FunctionType, None] = {}
        self._looked_up: dict[int, set[str]] = {}
        self._found_names = set(_EVERYDAY_NAMES)
        self._forwards = forwards
        for root in roots:
            self._add(root)
        while self._read_functions() | self._follow_names() or (guesses and self._guess()):
            pass

    def _add(self, thing: Any) -> None:
        kind = type(thing)
        if kind is MethodType:
            self._things.setdefault(id(thing.__self__), thing.__self__)
            self._add(thing.__func__)
        elif kind is FunctionType:
            self._calls.setdefault(thing)
            self._calls.setdefault(inspect.unwrap(thing))
        elif kind not in ATOMS and id(thing) not in self._things and len(self._things) < _MOST_THINGS:
            self._things[id(thing)] = thing
            for each in self._goes_with(thing):
                self._add(each)

    def _goes_with(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if kind in (list, tuple, dict):
            return list(itertools.islice(thing.values() if kind is dict else thing, _MOST_ITEMS))
        if kind is partial:
            return thing.func, thing.args, thing.keywords
        if issubclass(kind, nn.Module):
            is_container = issubclass(kind, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            calls = [each for _, each in _members(thing, {"forward", "__call__"})] if self._forwards else []
            return [*calls, *(thing._modules.values() if is_container else ())]
        return [each for _, each in _members(thing, {"__call__", "__iter__", "__next__", "__getitem__", "__len__"})]

    def _read_functions(self) -> bool:
        new = [each for each in self._calls if type(each) is FunctionType and self._reads(each)]
        new = new[len(self.functions) : _MOST_FUNCTIONS]
        for function in new:
            self.functions.append(function)
            names = names_in(function)
            self.names |= names
            variables = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
            imported = [sys.modules.get(name) for name in imports_of(function)]
            for each in *variables, *imported, *closure_of(function).values(), *(function.__defaults__ or ()):
                self._add(each)
        return bool(new)

    def _follow_names(self) -> bool:
        before = len(self._things), len(self._calls)
        for key, thing in list(self._things.items()):
            done = self._looked_up.get(key, set())
            self._looked_up[key] = set(self.names)
            for name, each in _members(thing, self.names - done):
                self._found_names.add(name)
                self._add(each)
        return before != (len(self._things), len(self._calls))

    def _guess(self) -> bool:
        before = len(self._things), len(self._calls)
        called = {name for function in self.functions for name in _called_methods(function)}
        unknown = called - self._found_names
        self._found_names |= unknown
        if unknown:
            for kind in self._classes:
                if not unknown.isdisjoint(vars(kind)):
                    self._add(kind)
        if "getattr" in self.names:
            for thing in list(self._things.values()):
                if is_users(type(thing)) and issubclass(type(thing), nn.Module):
                    for each in [*fields_of(thing).values(), *thing._modules.values()]:
                        self._add(each)
        return before != (len(self._things), len(self._calls))

    @cached_property
    def _classes(self) -> list[type]:
        kinds, seen = [object], {id(object)}
        for kind in kinds:
            new = [each for each in type.__subclasses__(kind) if id(each) not in seen]
            seen.update(map(id, new))
            kinds += new
        return [each for each in kinds if "__module__" in vars(each) and self._reads(each)]

    @property
    def things(self) -> list[Any]:
        return list(self._things.values())

    def library_functions(self) -> set[str]:
        """The names of the library functions that the code can reach, under whatever alias."""
        return {each.__name__ for each in self._calls if type(each) is FunctionType and not is_users(each)}


def _members(thing: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """The members with these names. A property gives its getter, unrun. All base classes count, for `super()`."""
    kind, own = type(thing), fields_of(thing)
    if issubclass(kind, type):
        own = {}
    for fields in own, dict(own.get("_modules", {})) if issubclass(kind, nn.Module) else {}:
        yield from ((name, fields[name]) for name in sorted(names & fields.keys()))
    if not issubclass(kind, ModuleType):
        for base in thing.__mro__ if issubclass(kind, type) else kind.__mro__:
            for name in sorted(names & vars(base).keys()):
                member = vars(base)[name]
                if type(member) in (staticmethod, classmethod):
                    member = member.__func__
                yield name, member.fget if type(member) is property else member


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


def names_in(function: FunctionType) -> set[str]:
    return {name for code in _with_nested(function.__code__) for name in code.co_names}


def instructions_of(function: FunctionType) -> list[dis.Instruction]:
    codes = _with_nested(function.__code__)
    return [each for code in codes for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def imports_of(function: FunctionType) -> list[str]:
    """The modules that it imports as it runs."""
    if not any(dis.opmap["IMPORT_NAME"] in code.co_code[::2] for code in _with_nested(function.__code__)):
        return []
    package, found = str(function.__globals__.get("__package__")), []
    for level, _, each in zip(*(instructions_of(function)[start:] for start in range(3)), strict=False):
        if each.opname == "IMPORT_NAME":
            parent = package.rsplit(".", level.argval - 1)[0] if type(level.argval) is int and level.argval else ""
            found.append(f"{parent}.{each.argval}".strip("."))
    return found


def _called_methods(function: FunctionType) -> Iterator[str]:
    """From Python 3.12, the lowest bit of LOAD_ATTR's argument marks a method call."""
    for each in instructions_of(function):
        is_method = sys.version_info >= (3, 12) and each.opname == "LOAD_ATTR" and (each.arg or 0) & 1
        if is_method or each.opname == "LOAD_METHOD":
            yield each.argval
