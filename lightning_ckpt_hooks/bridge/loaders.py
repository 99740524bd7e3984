"""The Trainer's loaders, just before Lightning makes their iterators, and the parts that they are made of."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_ckpt_hooks.bridge.patches import Patches

_LONGEST_LIST = 256
"""A longer list is taken to hold samples, unless it starts with a dataset."""


class Loaders:
    """No hook is early enough: workers have drawn their first indices before `on_train_start`."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.before_train: list[Callable[[list[Any]], None]] = []
        """Called when the train loaders are made, or made anew."""
        self.before_validation: list[Callable[[list[Any]], None]] = []
        self._trainer = trainer
        fit_loop = trainer.fit_loop
        patches.before(fit_loop, "_load_combined_loader_states", lambda: _tell(self.before_train, fit_loop))
        for loop in fit_loop.epoch_loop.val_loop, trainer.validate_loop:
            patches.before(loop, "reset", lambda loop=loop: _tell(self.before_validation, loop))  # type: ignore[misc]

    @property
    def train(self) -> list[Any]:
        return _flattened(self._trainer.fit_loop)

    @property
    def validation(self) -> list[Any]:
        return _flattened(self._trainer.fit_loop.epoch_loop.val_loop)

    @property
    def next_epoch(self) -> int:
        """After a resume, `current_epoch` may still be that of the checkpoint."""
        return int(self._trainer.fit_loop.epoch_progress.current.processed)

    def remake_train_iterator(self) -> None:
        self._trainer.fit_loop._combined_loader.reset()
        iter(self._trainer.fit_loop._data_fetcher)


def _flattened(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _tell(listeners: list[Callable[[list[Any]], None]], loop: Any) -> None:
    for listener in listeners:
        listener(_flattened(loop))


def parts(*roots: Any) -> list[Any]:
    """The roots and all loaders, samplers and datasets inside them, outermost first."""
    found = {id(root): root for root in roots}
    queue = list(found.values())
    for part in queue:
        for child in _children(part):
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
    return hasattr(kind, "set_epoch") or (yields_data and bool(getattr(item, "__dict__", None)))


def has_persistent_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0
