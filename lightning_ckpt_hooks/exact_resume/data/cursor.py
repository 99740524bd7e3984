"""Track one train loader's position in the epoch. `rewind.py` restores it."""

import copy
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.exact_resume.data.field_forms import Forms
from lightning_ckpt_hooks.exact_resume.data.fingerprint_log import FingerprintLog
from lightning_ckpt_hooks.exact_resume.data.global_order import GlobalOrder
from lightning_ckpt_hooks.exact_resume.data.loader_fields import LoaderFields
from lightning_ckpt_hooks.exact_resume.data.loader_pass import Pass
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.data_libraries import end_restoring
from lightning_ckpt_hooks.torch_state.loader_parts import is_from, is_warm, parts
from lightning_ckpt_hooks.torch_state.random_state import RandomState
from lightning_ckpt_hooks.torch_state.skipping import IndexTap, has_indices

_RANDOM_CHECKS = 8


class Cursor(Transient):
    """Stands in for a loader inside Lightning's combined iterator."""

    def __init__(self, loader: Any, device: torch.device, world_size: int, *, awaits_resume: bool) -> None:
        self.loader, self._device, self._awaits_resume = loader, device, awaits_resume
        self.order = GlobalOrder.of(loader, world_size)
        self.is_stateful = _is_stateful(loader)
        # A Hugging Face stream's `state_dict` takes milliseconds, and re-reading a few batches on resume is harmless.
        self._batches_per_state = 64 if any(is_from(each, "datasets") for each in parts(loader)) else 1
        self.fields = LoaderFields(loader, epochs_only=self.is_stateful)
        self.tap = IndexTap(loader, self._see_draw)
        # Swapping in the `IndexTap` would change what a stateful loader saves.
        self.follows_indices = has_indices(loader) and not hasattr(loader, "state_dict")
        self._follows_batches = self.is_stateful or not has_indices(loader)
        self._draws = False
        """Whether loading a batch draws from a global generator. If not, the slow read of their states is skipped."""
        self._checks_left = _RANDOM_CHECKS if not self.order and not getattr(loader, "num_workers", 0) else 0
        self.current = Pass()
        self.knows_its_place = False
        """Whether a resume has shown that the user's code gives the loader its position."""
        self._first_fingerprints: FingerprintLog | None = None
        """The fingerprints of the run's first pass."""
        self._on_first_batch: Callable[[FingerprintLog], None] | None = None

    def __len__(self) -> int:
        self.current.note_length(length := len(self.loader))
        return length

    def __iter__(self) -> "Cursor":
        if self._awaits_resume:
            return self
        earlier = self.current
        own_before = earlier.own_before
        if self.is_stateful and earlier.count:  # A torchdata loader that has no iterator yet would make one.
            own_before = copy.deepcopy(self.loader.state_dict())
        if earlier.is_from_own_state:
            end_restoring(self.loader)
        self.fields.find_holders()
        self._random = self.random_state()
        self.current = Pass(
            start={"warm": is_warm(self.loader), "at_iter": self._random.get()},
            fields={"at_iter": self.fields.changed()},
            own_before=own_before,
            older_iterators=self.fields.iterators(),
        )
        with self.tapped():
            self.current.go_on_with(iter(self.loader))
        earlier.go_on_with(iter(()))  # A resumed pass is in a reference cycle, and its workers must stop now.
        return self

    def __next__(self) -> Any:
        now = self.current
        if now.exhausted or self._awaits_resume:
            raise StopIteration
        if now.count == 0:
            now.before_first(self._random.get())
            now.note_fields("at_first", self.fields.changed())
        else:
            now.before_next(self._random.get_global() if self._draws or self._checks_left else None)
        try:
            batch = next(now.iterator)
        except StopIteration:
            if self._on_first_batch and not now.count and not now.is_second_try:
                return self._try_again()
            now.end()
            raise
        if now.count and self._checks_left:
            self._draws = random_state.encode(now.before_last) != random_state.encode(self._random.get_global())
            self._checks_left = 0 if self._draws else self._checks_left - 1
        now.count_batch()
        if self._follows_batches:
            now.fingerprints.note(batch)
        # A save during validation is one batch behind what Lightning has read.
        now.fingerprints.forget_up_to(now.count - 3)
        if now.count == 1:
            self._after_first_batch()
        return batch

    def _try_again(self) -> Any:
        """Restart a self-restoring loader that was saved on an epoch's last batch, and so gave an empty pass."""
        start = self.current.start
        self._random.set(start["at_iter"])
        iter(self).current.note_second_try()
        self._random.set_global(start["at_first"])
        return next(self)

    def _after_first_batch(self) -> None:
        self.fields.find_holders()
        self.current.note_fields("after_first", self.fields.changed())
        self._first_fingerprints = self._first_fingerprints or FingerprintLog(self.current.fingerprints.first)
        if on_first_batch := self._on_first_batch:
            self._on_first_batch = None
            on_first_batch(self.current.fingerprints)

    def _see_draw(self, draw: Any) -> None:
        if self.follows_indices:
            self.current.fingerprints.note(draw)

    def set_knows_its_place(self, knows: bool) -> None:
        self.knows_its_place = knows

    def random_state(self) -> RandomState:
        return RandomState(self._device, [self.loader])

    def tapped(self) -> AbstractContextManager[None]:
        return self.tap.in_place() if self.follows_indices else nullcontext()

    def go_on_with(
        self, resumed: Pass, origin: int | None, on_first_batch: Callable[[FingerprintLog], None] | None = None
    ) -> None:
        """`on_first_batch` gets the fingerprints of the next pass, once that has its first batch."""
        self.current, self._awaits_resume, self._on_first_batch = resumed, False, on_first_batch
        self._first_fingerprints = None if origin is None else FingerprintLog(origin)
        self._random = self.random_state()

    def release(self) -> None:
        """Drop the iterator and any reference cycle: persistent workers stop only when their loader is freed."""
        self.current.go_on_with(iter(()))
        self._on_first_batch = None
        self.tap.remove()

    def kept_iterators(self) -> list[str]:
        """The paths of iterators in the loader that predate this pass, and so continue across epochs."""
        older = self.current.older_iterators
        return [path for path, each in self.fields.iterators().items() if older.get(path) is each] if older else []

    def mark(self, *, for_each_batch: bool) -> dict[str, Any]:
        """The current position. This may run for every batch, so work that only a save needs belongs in `stored`."""
        now = self.current
        if not (for_each_batch and now.own and now.count - now.own.count < self._batches_per_state):
            now.note_own_state(self.loader.state_dict() if self.is_stateful else None)
        return {
            "pass": now,
            "start": {**now.start, "before_last": now.before_last},
            "count": now.count,
            "exhausted": now.exhausted,
            "own": now.own,
        }

    def stored(self, mark: dict[str, Any], fields: Forms) -> dict[str, Any]:
        """A `mark` as checkpoint data. `fields` has the loader attributes that had changed by the save."""
        own = dict(mark)
        marked: Pass = own.pop("pass")
        return {
            **own,
            "own": pickle.loads(mark["own"].pickled),
            "own_count": mark["own"].count,
            "start": random_state.encode(mark["start"]),
            "own_before": marked.own_before,
            "shift": marked.shift,
            "seen": self._seen(marked, mark["count"]),
            "trail": marked.fingerprints.stored(mark["count"]),
            "origin": self._first_fingerprints and self._first_fingerprints.first,
            "fields": self.fields.stored({**marked.fields, "saved": fields}),
            "kept": self.kept_iterators(),
            "length": marked.length,
            "knows_its_place": self.knows_its_place,
        }

    def _seen(self, marked: Pass, count: int) -> dict[str, Any] | None:
        """How many samples all ranks have seen, of how many, and in which order."""
        if self.order is None:
            return None
        shift: dict[str, Any] = marked.shift or {"seen": 0, "count": 0, "order": self.order.recipe(marked.start)}
        seen = shift["seen"] + (count - shift["count"]) * self.order.batch_size
        return {"count": seen, "of": self.order.samples, "order": shift["order"]} if shift["order"] else None


def _is_stateful(loader: Any) -> bool:
    # Lightning's wrapper draws a new order at each `iter`, and torchdata calls that more often on load.
    wrapper = lightning_classes("trainer.connectors.data_connector.DistributedSamplerWrapper")
    wrapped = isinstance(loader, DataLoader) and any(isinstance(each, wrapper) for each in parts(loader))
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not wrapped
