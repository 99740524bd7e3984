"""Keep the weights that earn a score, wherever a hook could change them before the save.

A validation's score is known only after hooks may have swapped its weights out again. So weights that were
swapped in are kept before the first batch, and all others only once they have won. A hook may also change
them after the last batch, so a launch's first validation keeps them in any case, and shows whether the others must.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import delegates_writing, is_sharded
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.scores import EarnedBy
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.planner import Planner
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights, validated_weights
from lightning_ckpt_hooks.saving.validated.swaps import Swaps
from lightning_ckpt_hooks.torch_state.copies import copied_to

_BEFORE_SCORE = "on_validation_batch_end on_validation_epoch_end"
_SWAP = "A hook has swapped other weights in for a validation"
_AFTER_SCORE = "on_validation_end on_validation_model_train train"


class WeightKeeper:
    """It acts on rank 0 alone, whose weights are saved."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._swaps = run, run.trainer, run.use(Swaps)
        self._is_sharded, self._is_delegated = is_sharded(run.trainer), delegates_writing(run.trainer)
        self._kept: KeptWeights | None = None
        self._in_case: KeptWeights | None = None
        """The weights that the first validation has begun with, until its end."""
        self._is_first_step = self._is_in_doubt = self._always_keep = self._warned = False
        if run.is_global_zero:
            run.on(Event.RESTORED, self._look_for_hooks)
        run.on_close(self.take)

    def take(self) -> KeptWeights | None:
        kept, self._kept, self._in_case = self._kept, None, None
        return kept

    def unserved(self) -> dict[str, Any]:
        """For a checkpoint that others save now: the weights of a score that has yet to get its file."""
        kept = self._kept
        if not (kept and self._has_winner("validation", "step")):
            return {}
        if not kept.swapped and kept.are_just(validated_weights(self._trainer)):
            return {}
        return {"weights": copied_to(kept.snapshot, "cpu"), "swapped": kept.swapped}

    def restore_due(self, unserved: dict[str, Any]) -> None:
        if "weights" in unserved and self._run.is_global_zero:
            self._keep(lambda: unserved["weights"], swapped=unserved["swapped"])

    def _look_for_hooks(self) -> None:
        run, trainer = self._run, self._trainer
        may_copy = not (self._is_sharded or averaged_modules(trainer))  # An average is at hand in any case.
        self._code_before_score = may_copy and has_code_for(trainer, _BEFORE_SCORE)
        self._code_after_score = has_code_for(trainer, _AFTER_SCORE)
        has_buffers = not self._is_delegated and any(each.options.background for each in run.use(Folders).savers)
        self._is_in_doubt = self._code_before_score and has_buffers
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
        run.on(Event.EVAL_STEP, self._before_step)
        if not self._is_sharded:
            run.on(Event.DUMP_WEIGHTS, run.use(Dumper).weights_for_dump)
            run.on(Event.VALIDATION_END, self._end_validation, Order.SAVE)
            if has_code_for(trainer, "on_train_epoch_end"):
                run.on(Event.BATCH_DONE, self._before_epoch_hooks)

    def _start_validation(self) -> None:
        self._is_first_step, self._in_case = True, None
        if self._code_before_score:
            self._swaps.watch()

    def _before_step(self) -> None:
        first, self._is_first_step = self._is_first_step, False
        if first and (self._swaps.seen or self._always_keep):
            self._keep_swapped()
        elif first and self._is_in_doubt and not self._kept:
            self._keep(self._trainer.lightning_module.state_dict, swapped=False)
            self._in_case, self._is_in_doubt = self.take(), False

    def _keep_swapped(self) -> None:
        if self._is_sharded:
            self._warn(
                f"{_SWAP}. The model is sharded, so the best files hold the weights that it has once the validation is "
                "over."
            )
        elif self._is_delegated:
            self._warn(f"{_SWAP}, and a strategy or plugin writes the files: the best ones hold the training weights.")
        self._keep(self._swapped_weights, swapped=True)

    def _swapped_weights(self) -> dict[str, Any]:
        """After a swap with an EMA copy, both keys get the validated weights, or the hook would swap them on load."""
        weights = self._trainer.lightning_module.state_dict()
        pairs = self._swaps.exchanged.items()
        weights.update({copy: weights[used] for copy, used in pairs if {copy, used} <= weights.keys()})
        return weights

    def _end_validation(self) -> None:
        in_case, self._in_case, has_won = self._in_case, None, self._has_winner("validation")
        may_have_changed = self._code_before_score and not (self._kept or self._swaps.seen)
        has_changed = may_have_changed and (has_won or in_case is not None) and self._swaps.have_changed()
        if has_changed:
            self._always_keep = True
            self._warn_of_change(is_lost=has_won and not in_case)
        if not has_won:
            self._kept = None
        elif in_case and has_changed:
            in_case.note_swap()
            self._kept = in_case
        elif in_case and in_case.are_just(validated_weights(self._trainer)):
            self._kept = in_case
        elif self._kept is None and self._code_after_score:
            self._keep(partial(validated_weights, self._trainer), swapped=False)

    def _warn_of_change(self, *, is_lost: bool) -> None:
        """Nothing shows whether the score came from the weights before the change, or is computed from it."""
        but = f", apart from that of step {self._trainer.global_step}" if is_lost else ""
        self._warn(
            "A hook has changed parameters in a validation, before its score was known. From now on the best files "
            f"hold the weights of the validation's first batch{but}. If the score depends on the change, as on a "
            "fitted temperature, keep that value in a buffer. If not, make the change in `on_validation_end`."
        )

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

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)
