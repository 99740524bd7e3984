"""Record the position of Lightning's train iterator, and restore it on resume."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

from lightning_ckpt_hooks.bridge.callbacks import may_save_state
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase, Restart
from lightning_ckpt_hooks.exact_resume.data.changes import DataChanges
from lightning_ckpt_hooks.exact_resume.data.cursor import Cursor
from lightning_ckpt_hooks.exact_resume.data.field_forms import epochs_in
from lightning_ckpt_hooks.exact_resume.data.rewind import SHARED_STREAM, Rewind
from lightning_ckpt_hooks.exact_resume.data.users_code import UsersCode, reads_progress
from lightning_ckpt_hooks.exact_resume.data.worker_draws import WorkerDraws
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.exact_resume.parts.generators import random_state_of
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.loader_parts import is_warm
from lightning_ckpt_hooks.torch_state.random_state import RandomState
from lightning_ckpt_hooks.torch_state.skipping import has_indices


class TrainData(ResumePart):
    def __init__(self, run: Run, restart: Restart, *, replay: bool) -> None:
        self._run, self._trainer, self._loaders = run, run.trainer, run.loaders
        self._restart, self._replay = restart, replay
        self.cursors: list[Cursor] = []
        self.draws: list[WorkerDraws] = []
        self._changes = DataChanges(run, restart)
        self._awaits_resume = False
        self._built = ""
        """The random state in which the loaders were made."""
        self._built_in = 0
        self._before_fetch: dict[str, Any] = {}
        run.loaders.train_with(self._cursors_for)
        self._users = UsersCode(run)
        run.on(Event.SET_UP_TRAIN_DATA, self._set_up)
        run.on(Event.TRAIN_LOADERS_RESTORED, self._show_new_cursors)
        run.on(Event.START_EPOCH_LOOP, self._start_epoch, Order.TRACK)
        run.on(Event.BATCH_START, self._before_batch, Order.TRACK)
        run.on_close(self._release)

    def prepare_resume(self, saved: SavedState) -> None:
        """A resume is coming, so Lightning's first iterator must load nothing."""
        self._awaits_resume, self._built = True, "" if saved.is_new_rank else saved.own["built"]
        self._built_in = saved.own["reloads"][0]

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        over = phase in AFTER_EPOCH or self._run.progress.last_batch
        data = self._before_fetch if self._loaders.reads_ahead and not over else self._mark()
        return {
            "data": {**data, "fields": [each.fields.changed() for each in self.cursors]},
            "data_over": over,
            "warm": [is_warm(each) for each in self._loaders.train],
            "built": self._built,
        }

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        data = dict(captured["data"])
        marks = zip(self.cursors, data["cursors"], data.pop("fields"), strict=True)
        cursors = [cursor.stored(mark, fields) for cursor, mark, fields in marks]
        data.update(cursors=cursors, random=random_state.encode(data["random"]))
        return {"data": data, **self._changes.describe()}

    def predict_problems(self, stored: dict[str, Any]) -> list[str]:
        trainer, marks = self._trainer, stored["data"]["cursors"]
        is_shared = any(each["kept"] and not each["exhausted"] and each["count"] != each["length"] for each in marks)
        # In the first epoch a skip reaches the position, and a run may be one endless epoch.
        if not is_shared or not (stored["data_over"] or trainer.current_epoch) or self._run.progress.finished:
            return []
        iterated = [each for cursor in self.cursors for each in cursor.fields.iterated]
        may_find_its_place = self._users.builds_by_step or reads_progress(iterated)
        has_state = may_save_state(trainer) or any(each.is_stateful for each in self.cursors)
        return [] if may_find_its_place or has_state else [SHARED_STREAM]

    def restore(self, saved: SavedState) -> None:
        random = random_state_of(self._run)
        before = random.get()
        self._restore_position(saved)
        if saved.is_new_rank:  # It must not go on with the random state of the rank whose position it took.
            random.set(before)

    def _restore_position(self, saved: SavedState) -> None:
        self._awaits_resume, own = False, saved.own
        self._cursors_for(self._loaders.train)
        marks = [{**each, "start": random_state.decode(each["start"])} for each in own["data"]["cursors"]]
        data, marks = own["data"], [marks[min(index, len(marks) - 1)] for index in range(len(self.cursors))]
        may_be_cut = self._users.has_restored_a_number or self._users.builds_by_step
        if not own["data_over"]:
            marks = [
                self._mark_if_unskippable(*each, saved, may_be_cut) for each in zip(self.cursors, marks, strict=True)
            ]
        rewinds = self._rewinds_for(marks, saved)
        if self._changes.detect(saved, marks, may_be_cut=may_be_cut):
            knowing = [each.was_restored() or each.was_told_its_place for each in rewinds]
            data, marks = self._changes.rescaled(saved, self.cursors, marks, knowing)
            rewinds = self._rewinds_for(marks, saved)
        self.draws = [each.draws for each in rewinds]
        if own["data_over"]:
            for index, rewind in enumerate(rewinds):
                rewind.to_epoch_end(warm=any(own["warm"][index : index + 1]))
            return self._report_lost_state(rewinds, saved)
        is_shown = self._run.is_global_zero and self._trainer.progress_bar_callback is not None
        at_save = random_state.decode(own["random"])
        with tqdm(
            None, "Replaying data", sum(each["count"] for each in marks), leave=False, disable=not is_shown
        ) as bar:
            for rewind in rewinds:
                rewind.into_epoch(at_save, bar.update, replay=self._replay)
            self._loaders.restore_iterator(data)
            for cursor, rewind in zip(self.cursors, rewinds, strict=True):
                if rewind.positions_itself:
                    saved.leave_to_user(cursor.fields)
            if self._loaders.reads_ahead:
                self._read_ahead(random_state.decode(data["random"]), saved)
        for rewind in rewinds:
            rewind.finish()
        return self._report_lost_state(rewinds, saved)

    def _mark_if_unskippable(
        self, cursor: Cursor, mark: dict[str, Any], saved: SavedState, may_be_cut: bool
    ) -> dict[str, Any]:
        """Set "stays" for a loader that must not be skipped, although its pass begins as before.

        A dataset that the user has cut to the saved position has the same indices. A queue that training fills
        would never yield the skipped batches.
        """
        if has_indices(cursor.loader):
            stays = may_be_cut and (
                cursor.fields.has_other_dataset(mark["fields"]) or self._changes.has_other_subsets(saved)
            )
        else:
            stays = self._users.fills_a_queue_of(cursor.fields.iterated)
            if stays:
                saved.inexact("the train loader reads a queue that training fills, so no batch was skipped")
        return {**mark, "stays": True, "fields": epochs_in(mark["fields"])} if stays else mark

    def _report_lost_state(self, rewinds: list[Rewind], saved: SavedState) -> None:
        datasets = [each for cursor in self.cursors for each in cursor.fields.datasets]
        by_hooks = self._users.names_in_epoch_hooks(datasets, after_epoch=saved.own["data_over"])
        for rewind in rewinds:
            rewind.report_lost_state(by_hooks, after_epoch=saved.own["data_over"])

    def _rewinds_for(self, marks: list[dict[str, Any]], saved: SavedState) -> list[Rewind]:
        pairs = zip(self.cursors, marks, strict=True)
        return [Rewind(cursor, mark, saved.reasons, built_by_step=self._users.builds_by_step) for cursor, mark in pairs]

    def _read_ahead(self, random: dict[str, Any] | None, saved: SavedState) -> None:
        self._random = random_state_of(self._run)
        if random is not None:
            self._random.set(random, saved.users_generators())
        self._before_batch()
        self._loaders.read_ahead()

    def _set_up(self, set_up: Callable[[], None]) -> None:
        # `train_dataloader()` may draw its data or read the epoch, so a resumed run calls it as the first did.
        random, cursors = RandomState(self._trainer.strategy.root_device), self.cursors
        if self._awaits_resume and self._built:
            random.set(random_state.decode(self._built))
        before = random.get()
        # A `train_dataloader` that works out its own position needs the true epoch.
        as_then = self._awaits_resume and not self._users.builds_by_step
        try:
            with self._run.progress.as_epoch(self._built_in) if as_then else nullcontext():
                set_up()
        finally:
            self._loaders.hide_stand_ins()
        if self.cursors is not cursors:
            self._built = random_state.encode(before)

    def _show_new_cursors(self) -> None:
        self._release()
        self.cursors = []
        self._loaders.show_stand_ins()

    def _cursors_for(self, loaders: list[Any]) -> list[Any]:
        """Check the loaders each time: the Tuner rebuilds them while our seams are inactive."""
        if [id(cursor.loader) for cursor in self.cursors] != list(map(id, loaders)):
            self._release()
            device = self._trainer.strategy.root_device
            self.cursors = [
                Cursor(loader, device, self._trainer.world_size, awaits_resume=self._awaits_resume)
                for loader in loaders
            ]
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
        return {
            "cursors": [each.mark(for_each_batch=random is not None) for each in self.cursors],
            **self._loaders.iterator_state(),
            "random": random,
        }
