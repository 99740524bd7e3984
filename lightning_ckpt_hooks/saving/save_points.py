"""Where saves happen: once a batch is wholly over, its validation included, and once an epoch is.

A save that is due on an epoch's last batch waits for the epoch's end, so that a step is written once.
"""

from dataclasses import replace

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.checkpointer import Checkpointer
from lightning_ckpt_hooks.saving.fingerprint import Fingerprint
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver


class SavePoints:
    def __init__(self, run: Run) -> None:
        self._run, self._progress, self._position = run, run.progress, run.use(Position)
        self._checkpointer = run.use(Checkpointer)
        self.signal = 0
        """The signal that the ranks have agreed on."""
        self._names_metrics = False
        self._before_train_end: Fingerprint | None = None
        for event in Event.VALIDATION_DONE, Event.EPOCH_DONE, Event.TRAIN_DONE:
            run.on(event, run.use(BatchFlags).sync, Order.SYNC)
        run.on(Event.BEFORE_VALIDATION, self._before_validation, Order.SAVE)
        run.on(Event.BATCH_DONE, self._after_batch, Order.SAVE)
        run.on(Event.EPOCH_DONE, self._after_epoch, Order.SAVE)
        run.on(Event.BEFORE_TRAIN_END, self._before_final_hooks, Order.SAVE)
        run.on(Event.TRAIN_DONE, self._after_final_hooks, Order.SAVE)

    def add(self, saver: Saver) -> None:
        self._checkpointer.add(saver)
        if saver.names_metrics:
            self._names_metrics = True
            self._run.use(GlobalMetrics)

    def save_here(self, *, final: bool = False, weights_changed: bool = False, between_epochs: bool = False) -> None:
        """Write what is due. All ranks call this."""
        at = replace(self.point(), final=final, weights_changed=weights_changed)
        if self._checkpointer.is_due(at):
            if self._names_metrics:
                metrics = self._run.use(GlobalMetrics)
                latest = metrics.latest if between_epochs else metrics.latest_with_steps()
                at = replace(at, values={**metrics.own_values(), **latest})
            self._checkpointer.save(at)
        self._run.emit(Event.SAVE_POINT, at)

    def point(self) -> SavePoint:
        stepped, step = self._position.stepped, self._run.trainer.global_step
        return SavePoint(self._position.epoch, step, signal=self.signal if stepped else 0, stepped=stepped)

    def _before_validation(self) -> None:
        metrics = self._run.find(GlobalMetrics)
        waits = self._progress.last_batch or self._names_metrics or (metrics and metrics.monitors)
        if self._position.stepped and not self._progress.stopping and (self.signal or not waits):
            self.save_here()

    def _after_batch(self) -> None:
        if not (self._progress.last_batch or self._progress.stopping):
            self.save_here()

    def _after_epoch(self) -> None:
        final = self._progress.finished
        with self._progress.in_finished_epoch():
            self.save_here(final=final, between_epochs=True)

    def _save_final(self, *, weights_changed: bool) -> None:
        self.save_here(final=True, weights_changed=weights_changed, between_epochs=True)
        self._checkpointer.finish()

    def _before_final_hooks(self) -> None:
        self._save_final(weights_changed=False)
        if any(not saver.options.model_checkpoint for saver in self._checkpointer.savers):
            self._before_train_end = self._fingerprint()

    def _after_final_hooks(self) -> None:
        """Weight averaging swaps its result in there, and the final exports are to hold it."""
        before = self._before_train_end
        if before and self._run.ranks.any(not before.matches(self._fingerprint())):
            self._save_final(weights_changed=True)

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._run.trainer.lightning_module.parameters())
