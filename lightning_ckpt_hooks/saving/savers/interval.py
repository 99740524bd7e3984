"""Checkpoints by step, epoch, clock, request and signal."""

import signal
import time
from dataclasses import dataclass, replace
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.flags import BatchFlags, Request
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import SavedFiles, Saver, SaverOptions


@dataclass(frozen=True)
class Triggers:
    every: Every
    seconds: float
    final: bool
    signals: tuple[signal.Signals, ...]
    request: Request


class IntervalSaver(Saver):
    commit_order = 2

    def __init__(
        self,
        run: Run,
        options: SaverOptions,
        files: SavedFiles,
        *,
        triggers: Triggers,
        retention: Retention,
        template: Template,
    ) -> None:
        super().__init__(options)
        self._files, self._triggers, self._retention = files, triggers, retention
        self._template = template
        self.names_metrics, self.resumes_runs = bool(self._template.metrics), options.with_optimizer
        self._position, self._progress = run.use(Position), run.progress
        self._due, self._clock = False, time.monotonic()
        self._saved_early = False
        """This step was saved for an exit, and its epoch's end is not in that file."""
        triggers.request.attach(run)
        if triggers.seconds:
            run.use(BatchFlags).add(lambda: time.monotonic() - self._clock >= triggers.seconds, self._time_is_up)
        run.on(Event.RESTORED, self._start_clock)
        run.on(Event.BATCH_START, self._start_batch)
        run.on(Event.BATCH_END, self._end_batch)
        run.on(Event.EPOCH_DONE, self._end_epoch)

    def _start_clock(self) -> None:
        self._clock = time.monotonic()

    def _time_is_up(self, _: int) -> None:
        self._triggers.request.granted = True
        self._start_clock()

    def _start_batch(self) -> None:
        self._saved_early = False

    def _end_batch(self) -> None:
        self._due |= self._position.step_is_due(self._triggers.every)
        if self._position.new_steps > self._retention.stride:
            self._retention = replace(self._retention, stride=self._position.new_steps)

    def _end_epoch(self) -> None:
        self._due |= self._position.epoch_is_due(self._triggers.every)

    def is_due(self, at: SavePoint) -> bool:
        asked = self._triggers.request.granted or at.signal in self._triggers.signals or at.out_of_time
        final = at.final and (self._triggers.final or self._saved_early)
        return self._due or (asked and at.stepped) or final or at.after_error

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        owned = folder.owned(self.owner)
        is_due = (self._due and not at.after_error) or (at.final and self._saved_early)
        for newest in owned.newest, folder.owned(self.owner, diverged=True).newest:
            if not is_due and newest and newest.step == at.step and folder.exists(newest):
                return []
        redone = owned.at(at.epoch, at.step)  # After a resume from an older file.
        obsolete = redone + self._retention.expired(owned.without(redone), folder.exists, pruned=owned.extended)
        request = SaveRequest(self.owner, self._template.render(at.epoch, at.step, at.values), obsolete=obsolete)
        return [replace(request, is_last=True, keep=self._retention.last)]

    def served(self, at: SavePoint) -> None:
        self._due, self._saved_early = False, at.exiting and not at.final and self._progress.last_batch
        if at.stepped:
            self._triggers.request.take()

    def unserved(self) -> dict[str, Any]:
        position, every = self._position, self._triggers.every
        due = self._due or position.step_is_due(every) or (position.in_epoch_hooks and position.epoch_is_due(every))
        return {"due": due, "early": self._saved_early} if due or self._saved_early else {}

    def take_up(self, unserved: dict[str, Any]) -> None:
        self._due, self._saved_early = unserved["due"], unserved["early"]

    def inspect(self, folder: Folder) -> FileMetadata | None:
        return folder.owned(self.owner).newest

    def surplus(self, folder: Folder) -> list[FileMetadata]:
        return self._retention.expired(folder.owned(self.owner).by_age[:-1], folder.exists)

    def view(self, folder: Folder) -> tuple[str, str]:
        newest = folder.owned(self.owner).newest
        last = folder.path(newest) if newest and newest.name in folder.mirrored else folder.store.path(LAST)
        return (folder.path(newest), last) if newest else ("", "")

    def show(self, view: tuple[str, str]) -> None:
        self._files.best_path, self._files.last_path = view
        self._files.scores = {view[0]: None} if view[0] else {}
