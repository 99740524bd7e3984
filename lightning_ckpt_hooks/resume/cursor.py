"""How far one train loader has got in this epoch, and the way back to that point."""

import copy
import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.torch_state.data_libraries import end_restoring, has_shuffle_buffer
from lightning_ckpt_hooks.torch_state.draw_watch import DrawWatch
from lightning_ckpt_hooks.torch_state.global_order import GlobalOrder
from lightning_ckpt_hooks.torch_state.loader_parts import is_from, is_warm, parts, set_warm, with_fields
from lightning_ckpt_hooks.torch_state.random_state import RandomState
from lightning_ckpt_hooks.torch_state.skipping import has_indices, skipping

_LOST_BUFFER = (
    "a shuffled Hugging Face dataset leaves its buffer out of its state, so this epoch lacks those samples. "
    "`ExactResume(replay=True)` is exact"
)


class Cursor(Transient):
    """Stands in for a loader inside Lightning's combined iterator.

    It keeps the random state of two points, since a sampler draws its order at one or the other: when the
    iterator is made, and when its first batch is asked for.
    """

    def __init__(self, loader: Any, device: torch.device, world_size: int, *, parked: bool) -> None:
        self.loader = loader
        self.parked = parked
        self.draws = DrawWatch()
        self.order = GlobalOrder.of(loader, world_size)
        self._shift: dict[str, Any] | None = None
        """After a change of the global batch: the samples "seen" by then, their "order", and that batch's "count"."""
        self._device = device
        self._stateful = _is_stateful(loader)
        self._iterator: Iterator[Any] = iter(())
        self._start: dict[str, Any] = {}
        self._count = 0
        self._exhausted = False
        self._own_before: Any = None
        """The loader's own state at the end of the epoch before."""
        self._restored = self._starts_late = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Cursor":
        if not self.parked:
            if self._stateful and self._count:  # A torchdata loader that has no iterator yet would make one.
                self._own_before = copy.deepcopy(self.loader.state_dict())
            self._random = RandomState(self._device, [self.loader])
            if self._restored:
                end_restoring(self.loader)
            self._restored = self._starts_late = False
            self._start = {"warm": is_warm(self.loader), "at_iter": self._random.get()}
            self._count, self._exhausted, self._shift = 0, False, None
            self._iterator = iter(self.loader)
        return self

    def __next__(self) -> Any:
        if self._exhausted or self.parked:
            raise StopIteration
        if self._count == 0:
            self._start = {**self._start, "at_first": self._random.get()}
        try:
            batch = self._start_late() if self._starts_late else next(self._iterator)
        except StopIteration:
            self._exhausted = True
            raise
        self._count += 1
        return batch

    def _start_late(self) -> Any:
        """A loader whose `__iter__` is a generator draws its workers' seed only now. It drew it before the save."""
        self._starts_late = False
        seeds = torch.Generator()
        seeds.set_state(self._start["at_first"]["torch"])
        with self.draws.watching(self.loader, True), with_fields(self.loader, {"generator": seeds}):
            return next(self._iterator)

    def release(self) -> None:
        """Let the iterator's workers stop."""
        self._iterator = iter(())

    def mark(self) -> dict[str, Any]:
        own = copy.deepcopy(self.loader.state_dict()) if self._stateful else None
        position = {"start": self._start, "count": self._count, "exhausted": self._exhausted}
        return {**position, "own": own, "own_before": self._own_before, "shift": self._shift, "seen": self._seen()}

    def _seen(self) -> dict[str, Any] | None:
        """How many samples all ranks have seen, of how many, and in which order."""
        if self.order is None:
            return None
        shift: dict[str, Any] = self._shift or {"seen": 0, "count": 0, "order": self.order.recipe(self._start)}
        seen = shift["seen"] + (self._count - shift["count"]) * self.order.batch_size
        return {"count": seen, "of": self.order.samples, "order": shift["order"]} if shift["order"] else None

    def go_to_epoch_start(self, mark: dict[str, Any], *, warm: bool) -> None:
        """Leave the loader as it was between two epochs. Lightning makes the next iterator."""
        self.parked, self._start = False, mark["start"]
        with self.draws.watching(self.loader, warm):
            self._end_epoch_with(mark["own"])
            if not self._stateful and is_from(self.loader, "torchdata") and hasattr(self.loader, "state_dict"):
                iter(self.loader)  # Or Lightning's call of `state_dict` would make the next epoch's iterator.
            set_warm(self.loader, warm)

    def go_to(self, mark: dict[str, Any], *, replay: bool, show_progress: bool) -> list[str]:
        """Returns why the rest of the epoch will differ."""
        loader, start, count = self.loader, mark["start"], mark["count"]
        self.parked, self._start, self._count, self._exhausted = False, start, count, mark["exhausted"]
        self._random = RandomState(self._device, [loader])
        if self._exhausted:
            return []
        # A file of 0.1.0 lacks the state from which a loader with one of its own could be replayed.
        stateless = has_indices(loader) and not hasattr(loader.dataset, "state_dict")
        replays = replay and (stateless or "own_before" in mark)
        uses_own = mark["own"] is not None and self._stateful and not replays
        self._shift = mark.get("shift") if self.order else None
        skips = bool(self._shift) or (not (replay or uses_own) and has_indices(loader))
        self._own_before = mark.get("own_before")
        if replays and not stateless:
            self._end_epoch_with(self._own_before)
        with self.draws.watching(loader, start["warm"] or uses_own or skips), skipping(loader, skips) as indices:
            set_warm(loader, start["warm"] and not uses_own)
            self._random.set(start["at_iter"])
            if uses_own:
                loader.load_state_dict(copy.deepcopy(mark["own"]))
            indices.skip = count
            if self._shift and self.order:
                indices.instead, indices.skip = (
                    self.order.batches_after(self._shift["seen"], self._shift["order"]),
                    count - self._shift["count"],
                )
            self._iterator = iter(loader)
        if uses_own:
            self._restored = True
            self._starts_late = bool(count) and isinstance(loader, DataLoader) and inspect.isgenerator(self._iterator)
            return [_LOST_BUFFER] if count and has_shuffle_buffer(loader) else []
        if count or self._shift:
            self._random.set(start["at_first"])
            if skips:
                indices.catch_up()
            else:
                batches = itertools.islice(self._iterator, count)
                deque(tqdm(batches, "Replaying data", count, leave=False, disable=not show_progress), maxlen=0)
        return []

    def _end_epoch_with(self, own: Any) -> None:
        self._own_before = own
        if own is not None and self._stateful:
            self.loader.load_state_dict(copy.deepcopy(own))
            iter(self.loader)  # torchdata applies a state to the next iterator, which must be this one.
            end_restoring(self.loader)


def _is_stateful(loader: Any) -> bool:
    # Lightning's wrapper draws a new order at each `iter`, and torchdata calls that more often on load.
    wrapper = lightning_classes("trainer.connectors.data_connector.DistributedSamplerWrapper")
    wrapped = isinstance(loader, DataLoader) and any(isinstance(each, wrapper) for each in parts(loader))
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not wrapped
