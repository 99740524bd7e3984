"""Keep the weights that earn a score, wherever a hook could change them before the save.

A validation's score is known only after hooks may have swapped its weights out again. So weights that were
swapped in are kept before the first batch, and all others only once they have won.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import delegates_writing, is_sharded
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.scores import EarnedBy
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.planner import Planner
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights, validated_weights
from lightning_ckpt_hooks.saving.validated.swaps import Swaps
from lightning_ckpt_hooks.torch_state.copies import copied_to

_BEFORE_SCORE = "on_validation_batch_end on_validation_epoch_end"
_AFTER_SCORE = "on_validation_end on_validation_model_train train"


class WeightKeeper:
    """It acts on rank 0 alone, whose weights are saved."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._swaps = run, run.trainer, run.use(Swaps)
        self._is_sharded, self._is_delegated = is_sharded(run.trainer), delegates_writing(run.trainer)
        self._kept: KeptWeights | None = None
        self._is_first_step = self._always_keep = self._warned = False
        if run.is_global_zero:
            run.on(Event.RESTORED, self._look_for_hooks)
        run.on_close(self.take)

    def take(self) -> KeptWeights | None:
        kept, self._kept = self._kept, None
        return kept

    def unserved(self) -> dict[str, Any]:
        """For a checkpoint that others save now: the weights of a score that has yet to get its file."""
        kept = self._kept
        if not (kept and self._has_winner("validation", "step")):
            return {}
        if not kept.swapped and kept.are_all_in(now := validated_weights(self._trainer)) and kept.equal(now):
            return {}
        return {"weights": copied_to(kept.snapshot, "cpu"), "swapped": kept.swapped}

    def restore_due(self, unserved: dict[str, Any]) -> None:
        if "weights" in unserved and self._run.is_global_zero:
            self._keep(lambda: unserved["weights"], swapped=unserved["swapped"])

    def _look_for_hooks(self) -> None:
        run, trainer = self._run, self._trainer
        self._code_before_score = not self._is_sharded and has_code_for(trainer, _BEFORE_SCORE, but="WeightAveraging")
        self._code_after_score = has_code_for(trainer, _AFTER_SCORE)
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
        run.on(Event.EVAL_STEP, self._before_step)
        if not self._is_sharded:
            run.on(Event.DUMP_WEIGHTS, run.use(Dumper).weights_for_dump)
            run.on(Event.VALIDATION_END, self._end_validation, Order.SAVE)
            if has_code_for(trainer, "on_train_epoch_end"):
                run.on(Event.BATCH_DONE, self._before_epoch_hooks)

    def _start_validation(self) -> None:
        self._is_first_step = True
        if self._code_before_score:
            self._swaps.watch()

    def _before_step(self) -> None:
        first, self._is_first_step = self._is_first_step, False
        if not (first and (self._swaps.seen or self._always_keep)):
            return
        if self._is_sharded:
            self._warn(
                ". The model is sharded, so the best files hold the weights that it has once the validation is over"
            )
        elif self._is_delegated:
            self._warn(", and a strategy or plugin writes the files, so the best ones hold the training weights")
        self._keep(self._swapped_weights, swapped=True)

    def _swapped_weights(self) -> dict[str, Any]:
        """After a swap with an EMA copy, both keys get the validated weights, or the hook would swap them on load."""
        weights = self._trainer.lightning_module.state_dict()
        pairs = self._swaps.exchanged.items()
        weights.update({copy: weights[used] for copy, used in pairs if {copy, used} <= weights.keys()})
        return weights

    def _end_validation(self) -> None:
        if not self._has_winner("validation"):
            self._kept = None
        elif self._kept is None:
            if self._code_before_score and not self._swaps.seen and self._swaps.have_changed():
                self._always_keep, step = True, self._trainer.global_step
                self._warn(f", and they were gone by its end, so the best file of step {step} lacks them")
            if self._code_after_score:
                self._keep(partial(validated_weights, self._trainer), swapped=False)

    def _before_epoch_hooks(self) -> None:
        """Keep a winner's weights now, since its save comes after the epoch-end hooks, which may change them."""
        progress = self._run.progress
        if (progress.last_batch or progress.stopping) and not self._kept and self._has_winner("validation", "step"):
            self._keep(partial(validated_weights, self._trainer), swapped=False)

    def _has_winner(self, *earned_by: EarnedBy) -> bool:
        point = SavePoint(self._run.use(Position).epoch, self._trainer.global_step)
        return self._run.use(Planner).has_winner(point, *earned_by)

    def _keep(self, weights: Callable[[], dict[str, Any]], *, swapped: bool) -> None:
        if not (self._is_sharded or self._is_delegated):  # There, a state dict may be a collective.
            self._run.use(PendingSave).wait()  # That write reads from the same buffers.
            self._kept = self._run.use(Snapshots).keep(weights(), swapped=swapped)

    def _warn(self, consequence: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"A hook has swapped other weights in for a validation{consequence}.")
