"""Where saves happen: once a batch is wholly over, its validation included, and once an epoch is.

A save that is due on an epoch's last batch waits for the epoch's end, so that a step is written once.
"""

from dataclasses import replace
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import run_final_hooks
from lightning_ckpt_hooks.bridge.strategies import stable_parameters
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.preemption.crashes import Crashes
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.checkpoint_metadata import CheckpointMetadata
from lightning_ckpt_hooks.saving.driver import Checkpointer
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint


class SavePoints:
    def __init__(self, run: Run) -> None:
        self._run, self._progress, self._position = run, run.progress, run.use(Position)
        run.use(Crashes)
        self._checkpointer = run.use(Checkpointer)
        self.signal = 0
        """The signal that the ranks have agreed on."""
        self.out_of_time = False
        self._stamps = run.use(CheckpointMetadata)
        self._loaded_epoch, self._training_has_ended = 0, False
        self._names_metrics = False
        self._before_train_end: Fingerprint | None = None
        for event in Event.VALIDATION_DONE, Event.EPOCH_DONE, Event.TRAIN_DONE:
            run.on(event, run.use(BatchFlags).sync, Order.SYNC)
        run.state.on_restored.append(self._note_epoch)
        run.on(Event.RESTORED, self._take_up, Order.SAVE)
        run.on(Event.FIT_LOOP_DONE, self._make_up_for_the_end, Order.SAVE)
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
        at = SavePoint(self._position.epoch, step, stepped=stepped)
        return replace(at, signal=self.signal, out_of_time=self.out_of_time) if stepped else at

    def _note_epoch(self, checkpoint: dict[str, Any]) -> None:
        self._loaded_epoch = checkpoint.get("epoch", 0)

    def _take_up(self) -> None:
        """An exact resume comes by the save point that the loaded step has missed. Any other must save now."""
        if self._checkpointer.folders.read_only:
            return
        self._stamps.take_up()
        if not (self._run.use(ResumePoint).has_rest_to_run or self._progress.finished):
            epoch, self._position.epoch = self._position.epoch, self._loaded_epoch
            self.save_here(between_epochs=True)
            self._position.epoch = epoch

    def _make_up_for_the_end(self) -> None:
        """Lightning skips a job that is finished, and a kill may have come before its final files."""
        if self._training_has_ended or not (self._run.state.interrupted and self._progress.finished):
            return
        self._position.epoch = self._loaded_epoch
        self._save_final(weights_changed=False)
        if self._has_exports and self._run.ranks.any(has_code_for(self._run.trainer, "on_train_end")):
            try:
                run_final_hooks(self._run.trainer, self._loaded_epoch)
            except (AttributeError, LookupError, TypeError, ValueError) as error:  # A hook misses what training left.
                warn(f"The final exports lack what `on_train_end` does: without training, it failed with {error!r}.")
        self._checkpointer.end(finished=True)

    @property
    def _has_exports(self) -> bool:
        return any(not saver.options.model_checkpoint for saver in self._checkpointer.savers)

    def _before_validation(self) -> None:
        metrics = self._run.find(GlobalMetrics)
        waits = self._progress.last_batch or self._names_metrics or (metrics and metrics.monitors)
        if self._position.stepped and not self._progress.stopping and (self.point().exiting or not waits):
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
        self._training_has_ended = True
        self._save_final(weights_changed=False)
        if self._has_exports:
            self._before_train_end = self._fingerprint()

    def _after_final_hooks(self) -> None:
        """Weight averaging swaps its result in there, and the final exports are to hold it."""
        before = self._before_train_end
        if before and self._run.ranks.any(not before.matches(self._fingerprint())):
            self._save_final(weights_changed=True)
        self._checkpointer.end(finished=True)

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(stable_parameters(self._run.trainer))
