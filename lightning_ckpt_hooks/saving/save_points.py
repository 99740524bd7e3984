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
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.checkpoint_metadata import CheckpointMetadata
from lightning_ckpt_hooks.saving.driver import SaveDriver
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint


class SavePoints:
    def __init__(self, run: Run) -> None:
        self._run, self._progress, self._position = run, run.progress, run.use(Position)
        self._driver, self._folders, self._pending = run.use(SaveDriver), run.use(Folders), run.use(PendingSave)
        self._metadata = run.use(CheckpointMetadata)
        self._loaded_epoch = 0
        self._has_ended = self._is_saving_missed_files = False
        self._before_train_end: Fingerprint | None = None
        for event in Event.VALIDATION_DONE, Event.EPOCH_DONE, Event.TRAIN_DONE:  # These may have taken long.
            run.on(event, run.use(BatchFlags).sync, Order.SYNC)
        run.on(Event.STATE_LOADED, self._note_epoch)
        run.on(Event.RESTORED, self._save_what_was_due, Order.SAVE)
        run.on(Event.BEFORE_VALIDATION, self._before_validation, Order.SAVE)
        run.on(Event.BATCH_DONE, self._after_batch, Order.SAVE)
        run.on(Event.EPOCH_DONE, self._after_epoch, Order.SAVE)
        run.on(Event.BEFORE_TRAIN_END, self._before_final_hooks, Order.SAVE)
        run.on(Event.TRAIN_DONE, self._after_final_hooks, Order.SAVE)
        run.on(Event.FIT_LOOP_DONE, self._save_missed_final_files, Order.SAVE)

    def add(self, saver: Saver) -> None:
        self._driver.add_saver(saver)
        if saver.names_metrics:
            self._run.use(GlobalMetrics)

    def here(self) -> SavePoint:
        epoch = self._loaded_epoch if self._is_saving_missed_files else self._position.epoch
        return SavePoint(epoch, self._run.trainer.global_step, self._position.stepped)

    def _before_validation(self) -> None:
        """A save waits for a validation that may give its step another file, or its file a name."""
        point, metrics = self._driver.agree(self.here()), self._run.find(GlobalMetrics)
        needs_scores = any(each.names_metrics for each in self._folders.savers) or bool(metrics and metrics.monitors)
        waits = (self._progress.last_batch or needs_scores) and not point.exiting
        if point.stepped and not (waits or self._progress.stopping):
            self._driver.after_batch(point)

    def _after_batch(self) -> None:
        if self._progress.last_batch or self._progress.stopping:
            self._driver.agree(self.here())
        else:
            self._driver.after_batch(self.here())

    def _after_epoch(self) -> None:
        point = replace(self.here(), between_epochs=True, final=self._progress.finished)
        with self._progress.in_finished_epoch():
            self._driver.after_batch(point)

    def _before_final_hooks(self) -> None:
        self._has_ended = True
        self._save_final()
        if self._has_exports:
            self._before_train_end = self._fingerprint()

    def _after_final_hooks(self) -> None:
        """Weight averaging swaps its result in during `on_train_end`, and the final exports must hold it."""
        before = self._before_train_end
        if before and self._run.ranks.any(not before.matches(self._fingerprint())):
            self._save_final(weights_changed=True)
        self._driver.end(finished=True)

    def _save_final(self, *, weights_changed: bool = False) -> None:
        self._driver.after_batch(replace(self.here(), between_epochs=True, final=True, weights_changed=weights_changed))
        self._pending.finish()

    @property
    def _has_exports(self) -> bool:
        return any(not saver.options.model_checkpoint for saver in self._folders.savers)

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(stable_parameters(self._run.trainer))

    # Saves that a kill prevented in the last launch.

    def _note_epoch(self, checkpoint: dict[str, Any]) -> None:
        self._loaded_epoch = checkpoint.get("epoch", 0)

    def _save_what_was_due(self) -> None:
        """Write the files that were still due at the loaded step. An exact resume reaches that save point itself."""
        if self._folders.read_only:
            return
        self._metadata.restore_due()
        if not (self._run.use(ResumePoint).has_rest_to_run or self._progress.finished):
            self._driver.after_batch(replace(self.here(), epoch=self._loaded_epoch, between_epochs=True))

    def _save_missed_final_files(self) -> None:
        """Lightning skips a job that is finished, and a kill may have come before its final files."""
        if self._has_ended or self._folders.read_only or not self._progress.finished:
            return
        if not self._run.state.interrupted:  # The folders are open only to fetch what their mirrors have.
            self._driver.end(finished=True)
            return
        self._is_saving_missed_files = True
        self._save_final()
        if self._has_exports and self._run.ranks.any(has_code_for(self._run.trainer, "on_train_end")):
            try:
                run_final_hooks(self._run.trainer, self._loaded_epoch)
            except (AttributeError, LookupError, TypeError, ValueError) as error:  # A hook misses what training left.
                warn(
                    "A kill came before the final exports. They were written now, but lack what `on_train_end` does "
                    f"to the weights: in this launch, which has trained nothing, it failed with {error!r}."
                )
        self._driver.end(finished=True)
