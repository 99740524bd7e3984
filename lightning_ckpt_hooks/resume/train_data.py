"""Follow Lightning's train iterator through an epoch, and take a new one to the same point."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch.utils.data import IterableDataset

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase, Restart
from lightning_ckpt_hooks.resume.cursor import Cursor
from lightning_ckpt_hooks.resume.generators import random_state_of
from lightning_ckpt_hooks.resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.loader_parts import is_warm
from lightning_ckpt_hooks.torch_state.random_state import RandomState


class TrainData(ResumePart):
    def __init__(self, run: Run, restart: Restart, *, replay: bool) -> None:
        self._run, self._trainer, self._loaders = run, run.trainer, run.loaders
        self._restart, self._replay = restart, replay
        self.cursors: list[Cursor] = []
        self._parked = False
        self._built = ""
        """The random state in which the loaders were made."""
        self._built_in = 0
        self._before_fetch: dict[str, Any] = {}
        run.loaders.stand_ins = self._cursors_for
        run.on(Event.SET_UP_TRAIN_DATA, self._set_up)
        run.on(Event.TRAIN_LOADERS_RESTORED, self._show_new_cursors)
        run.on(Event.START_EPOCH_LOOP, self._start_epoch, Order.TRACK)
        run.on(Event.BATCH_START, self._before_batch, Order.TRACK)
        run.on_close(self._release)

    def park(self, saved: SavedState) -> None:
        """A resume is coming, so Lightning's first iterator must load nothing."""
        self._parked, self._built = True, "" if saved.is_new_rank else saved.own["built"]
        self._built_in = saved.own["reloads"][0]

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        over = phase in AFTER_EPOCH or self._run.progress.last_batch
        return {
            "data": self._before_fetch if self._loaders.reads_ahead and not over else self._mark(),
            "data_over": over,
            "warm": [is_warm(each) for each in self._loaders.train],
            "built": self._built,
        }

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        data = captured["data"]
        cursors = [{**each, "start": random_state.encode(each["start"])} for each in data["cursors"]]
        return {
            "data": {**data, "cursors": cursors, "random": random_state.encode(data["random"])},
            "shape": self._shape(),
        }

    def restore(self, saved: SavedState) -> None:
        random = random_state_of(self._run)
        before = random.get()
        self._restore_position(saved)
        if saved.is_new_rank:  # It must not go on with the random state of the rank whose position it took.
            random.set(before)

    def _restore_position(self, saved: SavedState) -> None:
        self._parked, own = False, saved.own
        self._cursors_for(self._loaders.train)
        marks = [{**each, "start": random_state.decode(each["start"])} for each in own["data"]["cursors"]]
        data, marks = own["data"], [marks[min(index, len(marks) - 1)] for index in range(len(self.cursors))]
        changes = self._changes(saved)
        saved.reasons[:0] = changes
        if self._run.ranks.any(bool(changes)):
            data, marks = self._rescaled(saved, marks)
        if own["data_over"]:
            for index, (cursor, mark) in enumerate(zip(self.cursors, marks, strict=True)):
                cursor.go_to_epoch_start(mark, warm=any(own["warm"][index : index + 1]))
            return
        for cursor, mark in zip(self.cursors, marks, strict=True):
            saved.reasons += cursor.go_to(mark, replay=self._replay, show_progress=self._run.is_global_zero)
        self._loaders.restore_iterator(data)
        if self._loaders.reads_ahead:
            if (random := random_state.decode(data["random"])) is not None:
                self._random.set(random)
            self._before_batch()
            self._loaders.read_ahead()

    def _set_up(self, set_up: Callable[[], None]) -> None:
        # `train_dataloader()` may draw its data or read the epoch, so a resumed run calls it as the first did.
        random, cursors = RandomState(self._trainer.strategy.root_device), self.cursors
        if self._parked and self._built:
            random.set(random_state.decode(self._built))
        before = random.get()
        try:
            with self._run.progress.as_epoch(self._built_in) if self._parked else nullcontext():
                set_up()
        finally:
            self._loaders.hide_stand_ins()
        if self.cursors is not cursors:
            self._built = random_state.encode(before)

    def _show_new_cursors(self) -> None:
        self.cursors = []
        self._loaders.show_stand_ins()

    def _cursors_for(self, loaders: list[Any]) -> list[Any]:
        """The Tuner makes the loaders anew while our seams stand aside."""
        if [id(cursor.loader) for cursor in self.cursors] != list(map(id, loaders)):
            device = self._trainer.strategy.root_device
            self.cursors = [Cursor(loader, device, self._trainer.world_size, parked=self._parked) for loader in loaders]
        return self.cursors

    def _start_epoch(self, start: Callable[[], None]) -> None:
        with self._loaders.making_iterator():
            start()
        self._random = random_state_of(self._run)

    def _before_batch(self) -> None:
        if self._loaders.reads_ahead:
            self._before_fetch = self._mark(self._random.get())

    def _release(self) -> None:
        for cursor in self.cursors:
            cursor.release()

    def _mark(self, random: Any = None) -> dict[str, Any]:
        return {"cursors": [each.mark() for each in self.cursors], **self._loaders.iterator_state(), "random": random}

    def _shape(self) -> dict[str, list[Any]]:
        """What the position in the data depends on, for each loader."""
        shapes = [_shape_of(each) for each in self._loaders.train]
        return {what: [each[what] for each in shapes] for what in _shape_of(None)}

    def _changes(self, saved: SavedState) -> list[str]:
        pairs: dict[str, Any] = {"world size": (len(saved.shared["ranks"]), self._run.ranks.size)}
        reloads = self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if not (saved.after_epoch and reloads):
            pairs.update({what: (saved.own["shape"][what], now) for what, now in self._shape().items()})
            if all(old == new for old, new in pairs.values()):
                pairs = {"number of batches": (saved.shared["batches"], self._trainer.num_training_batches)}
        return [f"the {what} was {_one(old)} and is {_one(new)}" for what, (old, new) in pairs.items() if old != new]

    def _rescaled(self, saved: SavedState, marks: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The samples that are left, or else the same share of the epoch, in the batches that it has now."""
        done, batches = self._run.progress.batches_done_in_epoch, self._trainer.num_training_batches
        shift = None if saved.own["data_over"] else self._shift_for(marks)
        if shift:
            done = shift["count"]
        elif not saved.after_epoch and float("inf") not in (batches, saved.shared["batches"]):
            done = done * batches // saved.shared["batches"]
            if not saved.own["data_over"]:
                done -= done % self._trainer.accumulate_grad_batches
                saved.reasons.append("some samples of this epoch may come twice or not at all")
        if not saved.after_epoch:
            self._restart.set_batches_done_in_epoch(done)
        rescaled = []
        for cursor, mark in zip(self.cursors, marks, strict=True):
            start = {"at_first": mark["start"]["at_iter"], **mark["start"]}
            count = done % (_length(cursor) or done + 1)
            rescaled.append({"start": start, "count": count, "exhausted": False, "own": None, "shift": shift})
        return {**saved.own["data"], **self._loaders.iterator_state_after(done)}, rescaled

    def _shift_for(self, marks: list[dict[str, Any]]) -> dict[str, Any] | None:
        """The epoch keeps its new length, and as many batches count as done as leave room for the rest."""
        (cursor, *others), seen = self.cursors, marks[0].get("seen")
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
        "data length": _length(dataset),
        "number of stream workers": workers,
    }


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
