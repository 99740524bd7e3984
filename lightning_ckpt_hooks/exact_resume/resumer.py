"""Exact resume: gather the parts of every rank, and put Lightning's loops back at their point."""

import copy
from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase, Restart
from lightning_ckpt_hooks.bridge.strategies import is_strategy
from lightning_ckpt_hooks.exact_resume.data.train import TrainData
from lightning_ckpt_hooks.exact_resume.data.validation import ValidationData
from lightning_ckpt_hooks.exact_resume.inexact import InexactWarning
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.exact_resume.parted_buffers import PartedBuffers
from lightning_ckpt_hooks.exact_resume.parts.averaging import Averaging
from lightning_ckpt_hooks.exact_resume.parts.buckets import Buckets
from lightning_ckpt_hooks.exact_resume.parts.generators import Generators
from lightning_ckpt_hooks.exact_resume.parts.gradients import PendingGradients
from lightning_ckpt_hooks.exact_resume.parts.module_state import ModuleState
from lightning_ckpt_hooks.exact_resume.parts.own_parameters import OwnParameters
from lightning_ckpt_hooks.exact_resume.parts.plain_attributes import PlainAttributes
from lightning_ckpt_hooks.exact_resume.parts.pruning import Pruning
from lightning_ckpt_hooks.exact_resume.parts.running_metrics import RunningMetrics
from lightning_ckpt_hooks.exact_resume.parts.spikes import SpikeWindows
from lightning_ckpt_hooks.exact_resume.parts.unsaved_buffers import UnsavedBuffers
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.exact_resume.sanity_check import run_and_undo
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part

_STORED_KIND = "exact resume"
_BEFORE_BATCH_DONE = "batch_ending", "validation_due", "validation_ending"


class Resumer:
    def __init__(self, run: Run, *, replay: bool = False) -> None:
        self._run, self._trainer, self._restart = run, run.trainer, Restart(run.trainer)
        self._position, self._point = run.use(Position), run.use(ResumePoint)
        self._validation, self._data = ValidationData(run, self._restart), TrainData(run, self._restart, replay=replay)
        self._metrics = RunningMetrics(run, self._restart)
        self._parts: list[ResumePart] = []
        """In the order in which they are restored."""
        self._generators, self._inexact, self._parted = Generators(run), InexactWarning(run), PartedBuffers(run)
        self._saved: SavedState | None = None
        """The state to resume from, until training has gone on from it."""
        self._has_taken_over = False
        self._finishing: Phase | None = None
        """The saved phase, while the rest of its batch is run."""
        self._point.follow_all_saves(self._capture_rank)
        run.keep(_STORED_KIND, Part(self._gather, self._load, capture_alone=self._state_after_error))
        run.on(Event.RESTORED, self._begin, Order.DECIDE)
        run.on(Event.FIT_LOOP_DONE, self._end_finished_job, Order.TRACK)
        run.on_close(self._restart.restore_limits)
        run.on(Event.EPOCH_START, self._start_epoch, Order.TRACK)
        run.on(Event.START_EPOCH_LOOP, self._resume_in_epoch)
        run.on(Event.IS_VALIDATION_DUE, self._is_validation_due)
        run.on(Event.BATCH_END, self._end_batch, Order.TRACK)

    def _begin(self) -> None:
        """The model is now wrapped and has its optimizers."""
        run = self._run
        self._buckets, self._averaging = Buckets(run), Averaging(run)
        # The weights and buffers come before the data, since a stream may run the model.
        in_model = (
            UnsavedBuffers(run),
            self._averaging,
            PlainAttributes(run),
            Pruning(run),
            ModuleState(run, self._parted),
            OwnParameters(run),
        )
        of_training = self._buckets, self._metrics, SpikeWindows(run), PendingGradients(run)
        self._parts = [*in_model, self._validation, self._data, *of_training, self._generators]
        phase = self._saved.shared["phase"] if self._saved else None
        if phase:
            run.on(Event.EVALUATE, self._evaluate)
            run.on(Event.SET_UP_TRAIN_DATA, self._take_over_after, Order.EXIT)
        if phase in (*_BEFORE_BATCH_DONE, "epoch_ending"):
            self._point.expect_rest()
        if phase in _BEFORE_BATCH_DONE:
            self._restart.lift_limits()  # Or the last validation, the last hooks and the final files are skipped.

    # Saving.

    def _capture_rank(self) -> dict[str, Any] | None:
        # Lightning drops its loaders when a hook calls `validate` or `test`.
        if self._point.phase in ("unstarted", "inside") or not self._run.loaders.train:
            return None
        state: dict[str, Any] = {"reasons": []}
        for part in self._parts:
            state.update(part.capture(self._point.phase, state["reasons"]))
        return state

    def _gather(self) -> dict[str, Any] | None:
        """The state is whole on rank 0 only."""
        if self._saved:
            return self._saved.shared
        self._parted.compare()
        mark, trainer = self._point.bookmark(), self._trainer
        own = mark.rank_state
        if own is not None:
            own = {**own, **{key: value for part in self._parts for key, value in part.to_stored(own).items()}}
            own["foreseen"] = [reason for part in self._parts for reason in part.predict_problems(own)]
        # A signal handler may save while the ranks are at different points, so all must take part.
        ranks = self._run.ranks.gather_on_rank_zero(own)
        if own is None or None in ranks:
            return self._state_after_error() if self._run.loaders.train else None
        self._inexact.warn_ahead([reason for each in ranks for reason in each.pop("foreseen")])
        metrics = self._run.find(GlobalMetrics)
        return {
            "phase": mark.phase,
            "loops": mark.loops,
            "previous_step": mark.previous_step,
            "batches": trainer.num_training_batches,
            "accumulation": trainer.accumulate_grad_batches,
            "in_epoch_hooks": self._position.in_epoch_hooks,
            "buckets": self._buckets.order,
            "epoch_unjudged": metrics is not None and metrics.epoch_unjudged,
            "ranks": ranks,
        }

    def _state_after_error(self) -> dict[str, Any] | None:
        if self._saved:
            return self._saved.shared
        if self._point.phase != "unstarted":
            return {"phase": "inside"}
        return None if self._trainer.global_step else {"phase": "unstarted"}

    # Resuming.

    def _load(self, shared: dict[str, Any] | None) -> None:
        if is_strategy(self._trainer, "DeepSpeedStrategy"):  # Under ZeRO-3, each rank reads what it has saved itself.
            shared = self._run.ranks.broadcast(shared)
        if shared and "ranks" in shared:
            rank, size = self._run.ranks.rank, len(shared["ranks"])
            own = shared["ranks"][rank % size]
            self._saved = SavedState(shared, own, rank >= size, list(own["reasons"]))
            # A file from within a validation is resumed there, where the hook swaps its weights out again.
            if self._run.state.loading.get(KEY, {}).get("swapped") and shared["phase"] != "validation_ending":
                self._saved.inexact("the file holds the weights that were scored, and training went on from others")
            self._data.prepare_resume(self._saved)
            self._validation.prepare_resume(self._saved)
            loops = copy.deepcopy(shared["loops"])
            loops["state_dict"].pop("combined_loader", None)  # It has only rank 0's loader state.
            self._run.state.replace_fit_loop(loops)
        elif not (shared and shared["phase"] == "unstarted"):
            why = (
                "was saved in the middle of a batch"
                if shared
                else "holds no ExactResume state (random state and place in the data)"
            )
            self._inexact.start_as_stock(f"{self._run.state.source} {why}")

    def _evaluate(self, evaluate: Callable[[], Any]) -> Any:
        return run_and_undo(self._trainer, evaluate) if self._trainer.sanity_checking else evaluate()

    def _end_finished_job(self) -> None:
        """For a finished job: put its last epoch in `callback_metrics`, and log it if a kill prevented that."""
        saved, interrupted, epoch = self._saved, self._run.state.interrupted, self._trainer.current_epoch
        if not (saved and self._run.progress.finished):
            return
        if interrupted:
            self._averaging.make_swa_scheduler()
            self._restart.take_over()
        if saved.shared["phase"] == "epoch_ending" and interrupted:
            self._resume_between_epochs(saved)
        elif saved.shared["phase"] == "epoch_ending" or saved.shared["in_epoch_hooks"]:
            self._metrics.restore(saved)
            self._restart.finish_epoch(epoch - saved.after_epoch, log=interrupted, whole=saved.after_epoch)

    def _take_over_after(self, set_up_data: Callable[[], None]) -> None:
        """Clear Lightning's restart flags after `setup_data`, just before it would act on them."""
        set_up_data()
        if self._saved and not (self._has_taken_over or self._run.progress.finished):
            self._has_taken_over = True
            self._restart.take_over()

    def _start_epoch(self) -> None:
        self._restart.restore_limits()
        if self._saved and self._saved.after_epoch:
            self._resume_between_epochs(self._saved)
        elif self._saved:
            self._restart.skip_epoch_start()

    def _resume_between_epochs(self, saved: SavedState) -> None:
        self._restore(saved)
        if saved.shared["phase"] == "epoch_ending":
            self._position.resume_epoch_end(self._trainer.current_epoch - 1)
            if metrics := self._run.find(GlobalMetrics):
                metrics.resume_epoch_end(unjudged=saved.shared["epoch_unjudged"])
            self._restart.finish_epoch(self._position.epoch, log=True)
            self._run.emit(Event.EPOCH_DONE)

    def _resume_in_epoch(self, start: Callable[[], None]) -> None:
        if not (saved := self._saved):
            start()
            return
        self._restart.restore_counts()
        start()
        self._run.loaders.make_train_iterator()
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
        self._restore(saved)
        phase = saved.shared["phase"]
        if phase != "between_batches":
            self._finishing = phase
            self._restart.finish_batch(phase)
            self._finishing = None

    def _restore(self, saved: SavedState) -> None:
        self._saved = None
        if builtin_callbacks(self._trainer, "GradientAccumulationScheduler"):
            self._trainer.accumulate_grad_batches = saved.shared["accumulation"]
        for part in self._parts:
            part.restore(saved)
        self._point.resume_at(saved.shared["phase"])
        self._position.resume_batch(saved.shared["previous_step"])
        self._inexact.start(saved.reasons, [*self._data.draws, *self._validation.draws])

    def _is_validation_due(self, ask_lightning: Callable[[], bool]) -> bool:
        if self._finishing in (None, "batch_ending"):
            return ask_lightning()
        # A validation by the clock would not be due now. And this launch may have none.
        return self._finishing == "validation_due" and self._trainer.enable_validation

    def _end_batch(self) -> None:
        if self._finishing == "validation_due":
            self._position.resume_after_step()
