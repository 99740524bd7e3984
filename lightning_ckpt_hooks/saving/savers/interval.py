"""Checkpoints by step, epoch, clock, request and signal."""

import signal
import time
from dataclasses import dataclass, replace

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.flags import BatchFlags, Request
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import SavedFiles, Saver, SaverOptions
from lightning_ckpt_hooks.storage.folder import Folder
from lightning_ckpt_hooks.storage.metadata import LAST, FileMetadata

_DEFAULT_NAME = Template("{epoch}-{step}")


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
        template: Template | None,
        with_optimizer: bool,
    ) -> None:
        super().__init__(options)
        self._files, self._triggers, self._retention = files, triggers, retention
        self._template, self._with_optimizer = template or _DEFAULT_NAME, with_optimizer
        self.names_metrics = bool(self._template.metrics)
        self._position = run.use(Position)
        self._due, self._clock = False, time.monotonic()
        triggers.request.attach(run)
        if triggers.seconds:
            run.use(BatchFlags).add(lambda: time.monotonic() - self._clock >= triggers.seconds, self._time_is_up)
        run.on(Event.RESTORED, self._start_clock)
        run.on(Event.BATCH_END, self._end_batch)
        run.on(Event.EPOCH_DONE, self._end_epoch)

    def _start_clock(self) -> None:
        self._clock = time.monotonic()

    def _time_is_up(self, _: int) -> None:
        self._triggers.request.granted = True
        self._start_clock()

    def _end_batch(self) -> None:
        self._due |= self._position.step_is_due(self._triggers.every)
        if self._position.new_steps > self._retention.stride:
            self._retention = replace(self._retention, stride=self._position.new_steps)

    def _end_epoch(self) -> None:
        self._due |= self._position.epoch_is_due(self._triggers.every)

    def is_due(self, at: SavePoint) -> bool:
        asked = self._triggers.request.granted or at.signal in self._triggers.signals
        return self._due or (asked and at.stepped) or (at.final and self._triggers.final)

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        owned = folder.owned(self.owner)
        newest = owned.newest
        if not self._due and newest and newest.step == at.step and folder.exists(newest):
            return []
        redone = owned.at(at.epoch, at.step)  # After a resume from an older file.
        obsolete = redone + self._retention.expired(owned.without(redone), folder.exists, pruned=owned.extended)
        stem = self._template.render(at.epoch, at.step, at.values)
        return [SaveRequest(self.owner, stem, obsolete=obsolete, with_optimizer=self._with_optimizer, is_last=True)]

    def served(self, at: SavePoint) -> None:
        self._due = False
        if at.stepped:
            self._triggers.request.take()

    def inspect(self, folder: Folder) -> FileMetadata | None:
        return folder.owned(self.owner).newest

    def view(self, folder: Folder) -> tuple[str, str]:
        newest = folder.owned(self.owner).newest
        return (folder.store.path(newest.name), folder.store.path(LAST)) if newest else ("", "")

    def show(self, view: tuple[str, str]) -> None:
        self._files.best_path, self._files.last_path = view
        self._files.scores = {view[0]: None} if view[0] else {}
