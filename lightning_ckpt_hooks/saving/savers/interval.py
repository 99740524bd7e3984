"""Checkpoints by step, epoch, clock, request and signal."""

import math
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep, KeepLatest
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.formats.metadata import LAST
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.flags import BatchFlags, Request
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.saved_files import SavedFiles, View
from lightning_ckpt_hooks.saving.savers.base import Saver, SaverOptions


@dataclass(frozen=True)
class Triggers:
    every: Every
    seconds: float
    final: bool
    signals: tuple[signal.Signals, ...]
    request: Request


class IntervalSaver(Saver):
    commit_order = 2
    saves_regularly = True

    def __init__(
        self,
        run: Run,
        options: SaverOptions,
        files: SavedFiles,
        *,
        triggers: Triggers,
        keep: KeepLatest,
        template: Template,
        save_last: bool | str,
    ) -> None:
        super().__init__(options)
        self._files, self._triggers, self._keep, self._template = files, triggers, keep, template
        self.files, self.save_last = files, save_last
        self.names_metrics = bool(template.metrics)
        self._position, self._point = run.use(Position), run.use(ResumePoint)
        self._due, self._clock = False, time.monotonic()
        self._saved_early = False
        """This step was saved for an exit or before its validation. If it proves the last, it is saved again."""
        self._requested, self._time_is_up = triggers.request.flag_in(run), run.use(BatchFlags).flag(self._read_clock)
        files.forget_files()
        run.on(Event.RESTORED, self._start_clock)
        # A mirror is pruned before the first batch.
        run.on(
            Event.RESTORED,
            lambda: self._note_stride(math.ceil(run.trainer.global_step / (run.progress.batches_done or math.inf))),
        )
        run.on(Event.BATCH_START, self._start_batch)
        run.on(Event.BATCH_END, self._end_batch)
        run.on(Event.EPOCH_DONE, self._end_epoch)

    def _start_clock(self) -> None:
        self._clock = time.monotonic()

    def _note_stride(self, steps: int) -> None:
        if steps > self._keep.stride:
            self._keep = replace(self._keep, stride=steps)

    def _read_clock(self) -> bool:
        return 0 < self._triggers.seconds <= time.monotonic() - self._clock

    def _start_batch(self) -> None:
        self._saved_early = False

    def _end_batch(self) -> None:
        self._due |= self._position.step_is_due(self._triggers.every)
        self._note_stride(self._position.new_steps)

    def _end_epoch(self) -> None:
        self._due |= self._position.epoch_is_due(self._triggers.every)

    def keeps(self) -> dict[str, Keep]:
        return {self.owner: self._keep}

    def is_due(self, at: SavePoint) -> bool:
        asked = bool(self._requested.value or self._time_is_up.value) or at.requested
        ending = at.signal in self._triggers.signals or at.out_of_time or at.after_error
        final = at.final and (self._triggers.final or self._saved_early)
        return self._due or (asked and at.stepped) or ending or final

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        even_if_saved = (self._due and not at.after_error) or (at.final and self._saved_early)
        saved = *folder.series(self.owner).at(at.step), *folder.series(self.owner, diverged=True).at(at.step)
        if not even_if_saved and any(
            folder.exists(each) and each.resumable >= self.options.with_optimizer for each in saved
        ):
            return []
        return [SaveRequest(self.owner, f"{self._template.render(at.epoch, at.step, at.values)}.ckpt")]

    def clear_due(self, at: SavePoint) -> None:
        is_early = at.exiting or (self._point.phase == "validation_due" and self.is_due(at))
        self._due, self._saved_early = False, is_early and not at.final
        if at.stepped:
            self._requested.take()
            if self._time_is_up.take():
                self._start_clock()

    def unserved(self) -> dict[str, Any]:
        position, every = self._position, self._triggers.every
        due = self._due or position.step_is_due(every) or (position.in_epoch_hooks and position.epoch_is_due(every))
        return {"due": due, "early": self._saved_early} if due or self._saved_early else {}

    def restore_due(self, unserved: dict[str, Any]) -> None:
        self._due, self._saved_early = unserved["due"], unserved["early"]

    def view(self, folder: Folder, changed: Iterable[str]) -> View:
        """As for a `ModelCheckpoint` without a monitor, the newest file is the only one, and the best."""
        if (newest := folder.series(self.owner).newest) is None:
            return View({LAST: None})
        path = folder.path(newest)
        last = folder.store.path(LAST) if self.save_last else ""
        return View({LAST: (path, None)}, best_path=path, last_path=last, newest_step=newest.step)

    def show(self, view: View | None) -> None:
        assert view is not None
        self._files.show(view)
