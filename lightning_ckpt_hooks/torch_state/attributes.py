"""Walk the objects reachable through attributes, naming each by a path that is the same in every launch."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

LIBRARIES = {"torch", "torchdata", "torchmetrics", "numpy", "lightning", "pytorch_lightning", "lightning_fabric"}
ATOMS = frozenset({type(None), bool, int, float, str})
_NOT_USERS = LIBRARIES | {"lightning_ckpt_hooks"} | sys.stdlib_module_names
_MOST_OBJECTS, _MOST_ITEMS, _MOST_DATASETS = 2000, 32, 256
_CLOSED_CLASSES = {"Trainer", "Logger", "Optimizer", "Metric", "_BaseDataLoaderIter", "Thread", "BaseProcess"}
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def is_users(thing: type | FunctionType) -> bool:
    """Whether a class or function is from outside torch, Lightning and Python itself."""
    return str(thing.__module__).partition(".")[0] not in _NOT_USERS


def is_installed(thing: type | FunctionType) -> bool:
    """Whether a class or function is from a package that pip has put in place, and not from the user's project."""
    return "-packages" in str(getattr(sys.modules.get(thing.__module__), "__file__", ""))


def is_a(thing: Any, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(thing).__mro__)


def fields_of(thing: Any) -> Mapping[str, Any]:
    """Its attributes, read without running any of its code."""
    with suppress(AttributeError):
        return object.__getattribute__(thing, "__dict__")  # type: ignore[no-any-return]
    fields = {}
    for kind in filter(is_users, type(thing).__mro__):
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    fields[name] = member.__get__(thing)
    return fields


def own_fields(thing: Any) -> dict[str, Any]:
    """Without what torch keeps in every module and loader, and Lightning's record of a sampler's arguments."""
    fields = fields_of(thing).items()
    if issubclass(type(thing), DataLoader):
        return {name: value for name, value in fields if not name.startswith("_")}
    hidden = _OF_ANY_MODULE if issubclass(type(thing), nn.Module) else ()
    return {name: value for name, value in fields if name not in hidden and not name.startswith("__pl_")}


def holders(roots: Mapping[str, Any], enters: Callable[[Any], bool] = lambda _: True) -> dict[str, Any]:
    """The roots and the objects with attributes inside them, nearest first. A Trainer is not entered."""
    return {path: thing for path, thing, is_holder in reachable(roots, enters) if is_holder}


def reachable(roots: Mapping[str, Any], enters: Callable[[Any], bool]) -> Iterator[tuple[str, Any, bool]]:
    """Each object once, with whether its attributes were entered."""
    seen, queue = set(), list(roots.items())
    for path, thing in itertools.islice(queue, _MOST_OBJECTS + len(roots)):
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        inside = _contents(thing)
        is_holder = inside is None and not is_closed(thing) and enters(thing) and bool(fields_of(thing))
        yield path, thing, is_holder
        if is_holder:
            inside = own_fields(thing).items()
            if issubclass(type(thing), nn.Module) and not is_a(thing, "LightningModule"):  # It may be a transform.
                inside = [*inside, *thing._modules.items()]
        queue += ((f"{path}.{name}".lstrip("."), each) for name, each in inside or () if type(each) not in ATOMS)


def is_closed(thing: Any) -> bool:
    """Whether the walk stops at this object, such as a Trainer or a logger, whose state is not its holder's."""
    return is_a(thing, *_CLOSED_CLASSES)


def _contents(thing: Any) -> Iterable[tuple[Any, Any]] | None:
    """The items of a container, method, partial or closure. None for an object whose attributes are to be walked."""
    kind = type(thing)
    if kind in (list, tuple):
        is_entered = len(thing) <= _MOST_ITEMS or issubclass(type(thing[0]), Dataset)
        return enumerate(thing[:_MOST_DATASETS]) if is_entered else ()
    if kind is dict:
        return [each for each in thing.items() if type(each[0]) in ATOMS] if len(thing) <= _MOST_ITEMS else ()
    if kind is MethodType:
        return [("__self__", thing.__self__)]
    if kind is partial:
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    if kind is FunctionType:
        return closure_of(thing).items()
    return () if issubclass(kind, type | ModuleType | torch.Tensor | np.ndarray) else None


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found
