"""Detect a changed dataset, batch size or world size on resume, and convert the saved position to match."""

import math
from typing import Any

from torch.utils.data import IterableDataset, Subset

from lightning_ckpt_hooks.bridge.restart import Restart
from lightning_ckpt_hooks.exact_resume.data.cursor import Cursor
from lightning_ckpt_hooks.exact_resume.data.field_forms import epochs_in
from lightning_ckpt_hooks.exact_resume.fingerprints import fingerprint
from lightning_ckpt_hooks.exact_resume.part import SavedState
from lightning_ckpt_hooks.formats.upgrade import blank_mark
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.loader_parts import length_of, parts

Marks = list[dict[str, Any]]
_OTHER_SPLIT = (
    "the train set is another subset of its data than before, so it may hold validation samples. Give `random_split` "
    "a seeded generator"
)


class DataChanges:
    def __init__(self, run: Run, restart: Restart) -> None:
        self._run, self._trainer, self._loaders, self._restart = run, run.trainer, run.loaders, restart

    def describe(self) -> dict[str, Any]:
        limit = float(self._trainer.limit_train_batches)
        return {"shape": self._shape(), "limit": limit, "limits": self._loaders.limits, "subsets": self._subsets()}

    def _shape(self) -> dict[str, list[Any]]:
        """What the position in the data depends on, for each loader."""
        shapes = [_shape_of(each) for each in self._loaders.train]
        return {what: [each[what] for each in shapes] for what in _shape_of(None)}

    def _subsets(self) -> list[int]:
        subsets = (each for each in parts(*self._loaders.train) if isinstance(each, Subset))
        return [fingerprint(vars(each).get("indices")) for each in subsets]

    def has_other_subsets(self, saved: SavedState) -> bool:
        return saved.own["subsets"] not in (None, self._subsets())

    def detect(self, saved: SavedState, marks: Marks, *, may_be_cut: bool) -> bool:
        """Whether the data setup has changed on any rank. A collective.

        `may_be_cut` says that the user's code may have removed the finished samples from the dataset.
        """
        changes = self._changes(saved, marks)
        for change in reversed(changes):
            saved.inexact(change, first=True)
        if not (changes or may_be_cut or self._makes_new_loaders(saved)) and self.has_other_subsets(saved):
            saved.inexact(_OTHER_SPLIT)
        return self._run.ranks.any(bool(changes))

    def _makes_new_loaders(self, saved: SavedState) -> bool:
        return bool(saved.after_epoch and self._trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    def _changes(self, saved: SavedState, marks: Marks) -> list[str]:
        pairs: dict[str, Any] = {"world size": (len(saved.shared["ranks"]), self._run.ranks.size)}
        if not self._makes_new_loaders(saved):
            pairs.update({what: (saved.own["shape"][what], now) for what, now in self._shape().items()})
            batches = saved.shared["batches"], self._trainer.num_training_batches
            is_alike = all(old == new for what, (old, new) in pairs.items() if what != "data length")
            if is_alike and batches[0] != batches[1] and self._is_same_epoch(saved, marks, pairs["data length"]):
                self._loaders.set_epoch_length(batches[0], saved.own["limits"])
                return []
            if all(old == new for old, new in pairs.values()):
                pairs = {"number of batches": batches}
        return [f"the {what} was {_one(old)} and is {_one(new)}" for what, (old, new) in pairs.items() if old != new]

    def _is_same_epoch(self, saved: SavedState, marks: Marks, data_lengths: tuple[Any, Any]) -> bool:
        """Whether the epoch's length differs only because Lightning, which measures it once, did so at the resume."""
        if saved.own["limit"] != self._trainer.limit_train_batches or len(marks) != len(saved.own["limits"]):
            return False
        if math.inf in (saved.shared["batches"], self._trainer.num_training_batches):
            return False
        now, lengths = self._loaders.limits, [mark["length"] or math.inf for mark in marks]
        is_what_is_left = now == [length - mark["count"] for length, mark in zip(lengths, marks, strict=True)]
        differs_by_epoch = now in (lengths, saved.own["limits"])
        return is_what_is_left or (differs_by_epoch and data_lengths[0] == data_lengths[1])

    def rescaled(
        self, saved: SavedState, cursors: list[Cursor], marks: Marks, know_their_place: list[bool]
    ) -> tuple[dict[str, Any], Marks]:
        """The new position: after the samples already seen if possible, else at the same fraction of the epoch."""
        done, batches = self._run.progress.batches_done_in_epoch, self._trainer.num_training_batches
        shift = None if saved.own["data_over"] else self._shift_for(cursors, marks)
        if shift:
            done = shift["count"]
        elif not saved.after_epoch and math.inf not in (batches, saved.shared["batches"]):
            done = done * batches // saved.shared["batches"]
            if not saved.own["data_over"]:
                done -= done % self._trainer.accumulate_grad_batches
                saved.inexact("some samples of this epoch may come twice or not at all")
        if not saved.after_epoch:
            self._restart.set_batches_done_in_epoch(done)
        rescaled = []
        for cursor, mark, knows in zip(cursors, marks, know_their_place, strict=True):
            start = {"at_first": mark["start"]["at_iter"], **mark["start"], "before_last": None}
            count = done % (length_of(cursor) or done + 1)
            kept = {"start": start, "fields": epochs_in(mark["fields"]), "exhausted": False, "own": None}
            rescaled.append({**blank_mark(count), **kept, "shift": shift, "stays": knows and not shift})
        return {**saved.own["data"], **self._loaders.iterator_state_after(done)}, rescaled

    def _shift_for(self, cursors: list[Cursor], marks: Marks) -> dict[str, Any] | None:
        """Count enough batches as done that the unseen samples fill the rest of the epoch. None if not possible."""
        (cursor, *others), seen = cursors, marks[0]["seen"]
        if others or not (seen and cursor.order) or len(cursor) != self._trainer.num_training_batches:
            return None
        left = cursor.order.count_batches_after(seen["count"])
        if seen["of"] != cursor.order.samples or not left:
            return None
        return {"seen": seen["count"], "order": seen["order"], "count": len(cursor) - left}


def _shape_of(loader: Any) -> dict[str, int | None]:
    batcher = loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler
    size, dataset = getattr(batcher, "batch_size", None), getattr(loader, "dataset", loader)
    workers = getattr(loader, "num_workers", None) if isinstance(dataset, IterableDataset) else None
    return {
        "batch size": size if isinstance(size, int) else None,
        "data length": length_of(dataset),
        "number of stream workers": workers,
    }


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
