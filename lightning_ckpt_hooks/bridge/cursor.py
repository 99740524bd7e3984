"""How far one train loader has got in this epoch, and the way back to that point."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm import tqdm

from lightning_ckpt_hooks.bridge import random_state
from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.loaders import has_persistent_workers, parts
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.random_state import RandomState

_WATCHED_BATCHES = 64


class Cursor(Transient):
    """Stands in for a loader inside Lightning's combined iterator.

    It keeps the random state of two points, since a sampler draws its order at one or the other: when the
    iterator is made, and when its first batch is asked for.
    """

    def __init__(self, loader: Any, device: torch.device, *, parked: bool) -> None:
        self.loader = loader
        self.parked = parked
        self.draws = DrawWatch()
        self._device = device
        self._stateful = _is_stateful(loader)
        self._iterator: Iterator[Any] = iter(())
        self._start: dict[str, Any] = {}
        self._count = 0
        self._exhausted = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Cursor":
        if not self.parked:
            self._random = RandomState(self._device, [self.loader])
            self._start = {"warm": is_warm(self.loader), "at_iter": self._random.get()}
            self._count, self._exhausted = 0, False
            self._iterator = iter(self.loader)
        return self

    def __next__(self) -> Any:
        if self._exhausted or self.parked:
            raise StopIteration
        if self._count == 0:
            self._start = {**self._start, "at_first": self._random.get()}
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._exhausted = True
            raise
        self._count += 1
        return batch

    def release(self) -> None:
        """Let the iterator's workers stop."""
        self._iterator = iter(())

    def mark(self) -> dict[str, Any]:
        own = copy.deepcopy(self.loader.state_dict()) if self._stateful else None
        return {"start": self._start, "count": self._count, "exhausted": self._exhausted, "own": own}

    def go_to_epoch_start(self, mark: dict[str, Any], *, warm: bool) -> None:
        """Leave the loader as it was between two epochs. Lightning makes the next iterator."""
        self.parked = False
        with self.draws.watching(self.loader, warm):
            if mark["own"] is not None and self._stateful:
                self.loader.load_state_dict(mark["own"])
                iter(self.loader)  # torchdata applies a state to the next iterator, which must be this one.
            set_warm(self.loader, warm)

    def go_to(self, mark: dict[str, Any], *, replay: bool, show_progress: bool) -> None:
        loader, start, count = self.loader, mark["start"], mark["count"]
        self.parked, self._start, self._count, self._exhausted = False, start, count, mark["exhausted"]
        self._random = RandomState(self._device, [loader])
        if self._exhausted:
            return
        replays = replay and _has_indices(loader) and not hasattr(loader.dataset, "state_dict")
        uses_own = mark["own"] is not None and self._stateful and not replays
        skips = not (replay or uses_own) and _has_indices(loader)
        with self.draws.watching(loader, start["warm"] or uses_own or skips), _skipping(loader, skips) as indices:
            set_warm(loader, start["warm"] and not uses_own)
            self._random.set(start["at_iter"])
            if uses_own:
                loader.load_state_dict(mark["own"])
            indices.skip = count
            self._iterator = iter(loader)
        if count and not uses_own:
            self._random.set(start["at_first"])
            if skips:
                indices.catch_up()
            else:
                batches = itertools.islice(self._iterator, count)
                deque(tqdm(batches, "Replaying data", count, leave=False, disable=not show_progress), maxlen=0)


def is_warm(loader: Any) -> bool:
    """Whether persistent workers are running. Starting them draws a seed, and going on does not."""
    return has_persistent_workers(loader) and loader._iterator is not None


def set_warm(loader: Any, warm: bool) -> None:
    if warm and has_persistent_workers(loader) and not is_warm(loader):
        iter(loader)
    elif not warm and is_warm(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


def _is_stateful(loader: Any) -> bool:
    # Lightning's wrapper draws a new order at each `iter`, and torchdata calls that more often on load.
    wrapper = lightning_classes("trainer.connectors.data_connector.DistributedSamplerWrapper")
    wrapped = isinstance(loader, DataLoader) and any(isinstance(each, wrapper) for each in parts(loader))
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not wrapped


def _has_indices(loader: Any) -> bool:
    """Whether each batch comes from one draw of the loader's sampler."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__.__module__.split(".")[0] in ("torch", "torchdata")


class _Indices:
    """A sampler that, once, passes over its first `skip` draws. Until `skip` is set it is empty."""

    def __init__(self, sampler: Any) -> None:
        self.skip: int | None = None
        self._sampler = sampler
        self._current: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.skip is None:
            return iter(())
        self._current = iter(self._sampler)
        return self._rest(self._current)

    def _rest(self, draws: Iterable[Any]) -> Iterator[Any]:
        self.catch_up()
        yield from draws

    def catch_up(self) -> None:
        deque(itertools.islice(self._current, self.skip), maxlen=0)
        self.skip = 0


@contextmanager
def _skipping(loader: Any, skips: bool) -> Iterator[_Indices]:
    name = "sampler" if getattr(loader, "batch_sampler", None) is None else "batch_sampler"
    indices = _Indices(getattr(loader, name, None))
    if skips:
        set_warm(loader, False)
    with _swapped(loader, {name: indices} if skips else {}):
        yield indices


@contextmanager
def _swapped(loader: Any, fields: dict[str, Any]) -> Iterator[None]:
    """An iterator keeps what it was made with. A DataLoader refuses plain assignment of some fields."""
    earlier = {name: getattr(loader, name) for name in fields}
    for name, value in fields.items():
        object.__setattr__(loader, name, value)
    try:
        yield
    finally:
        for name, value in earlier.items():
            object.__setattr__(loader, name, value)


class DrawWatch:
    """Finds out whether workers draw random numbers, from the first batches that each loads anyway."""

    def __init__(self) -> None:
        self._seen: torch.Tensor | None = None
        self._before, self._batches = "", 0
        self._init: Callable[[int], None] | None = None

    @property
    def seen(self) -> bool:
        return self._seen is not None and bool(self._seen)

    @contextmanager
    def watching(self, loader: Any, matters: bool) -> Iterator[None]:
        fields = {}
        if matters and isinstance(loader, DataLoader) and loader.num_workers:
            self._seen = torch.zeros((), device="cpu").share_memory_()
            self._init, self._collate = loader.worker_init_fn, loader.collate_fn
            fields = {"worker_init_fn": self.start_worker, "collate_fn": self.collate}
        with _swapped(loader, fields):
            yield

    def start_worker(self, worker_id: int) -> None:
        if self._init:
            self._init(worker_id)
        self._before = _worker_state()

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        self._batches += 1
        if self._batches <= _WATCHED_BATCHES and self._seen is not None and self._before != _worker_state():
            self._seen.fill_(1)
        return batch


def _worker_state() -> str:
    info = get_worker_info()
    return random_state.encode(RandomState(torch.device("cpu"), [info.dataset] if info else []).get())
