"""The samplers, datasets and transforms that a loader is made of, and its workers."""

import ctypes
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

_LONGEST_LIST = 256
"""A longer list is taken to hold samples, unless it starts with a dataset."""


def parts(*roots: Any, most: int | None = 500) -> list[Any]:
    """The roots and the loaders, samplers and datasets inside them, outermost first, up to `most` objects."""
    found = {id(root): root for root in roots}
    queue = list(found.values())
    for part in queue:
        for child in _children(part):
            if most is not None and len(queue) >= most:
                return queue
            if id(child) not in found:
                found[id(child)] = child
                queue.append(child)
    return queue


def _children(part: Any) -> Iterator[Any]:
    for name, value in getattr(part, "__dict__", {}).items():
        if name == "_iterator" and isinstance(part, DataLoader):
            continue
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if len(items) <= _LONGEST_LIST:
            yield from filter(_may_hold_parts, items)
        elif isinstance(next(iter(items)), DataLoader | Dataset | Sampler):
            yield from items


def _may_hold_parts(item: Any) -> bool:
    kind = type(item)
    if isinstance(item, nn.Module | type) or inspect.isroutine(item):
        return False
    yields_data = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") or callable(item)  # A transform.
    return (
        hasattr(kind, "set_epoch")
        or is_from(item, "webdataset")
        or (yields_data and bool(getattr(item, "__dict__", None)))
    )


def is_from(part: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(part).__mro__)


def has_persistent_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0


def is_warm(loader: Any) -> bool:
    """Whether persistent workers are running. Starting them draws a seed, and going on does not."""
    return has_persistent_workers(loader) and loader._iterator is not None


def set_warm(loader: Any, warm: bool) -> None:
    if warm and has_persistent_workers(loader) and not is_warm(loader):
        iter(loader)
    elif not warm and is_warm(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


@contextmanager
def with_fields(loader: Any, fields: dict[str, Any]) -> Iterator[None]:
    """Set loader attributes for the block, past DataLoader's `__setattr__`. An iterator made there keeps them."""
    earlier = {name: getattr(loader, name) for name in fields}
    for name, value in fields.items():
        object.__setattr__(loader, name, value)
    try:
        yield
    finally:
        for name, value in earlier.items():
            object.__setattr__(loader, name, value)


def takes_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))


def shares_its_epoch(dataset: Any) -> bool:
    fields = (value for name, value in getattr(dataset, "__dict__", {}).items() if "epoch" in name)
    shared = SynchronizedBase, ctypes._SimpleCData
    return any(each.is_shared() if torch.is_tensor(each) else isinstance(each, shared) for each in fields)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
