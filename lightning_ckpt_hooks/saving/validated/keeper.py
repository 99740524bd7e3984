"""Keep the weights that earn a score, wherever a hook could change them before the save.

A validation's score is known only after hooks may have swapped its weights out again. So weights that were
swapped in are kept before the first batch, and all others only once they have won.
"""

from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import is_sharded, shards_with_torch, stable_parameters
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import Checkpointer
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.save_points import SavePoints
from lightning_ckpt_hooks.saving.sharded.swaps import SwapWarning
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint, ParametersBeforeValidation
from lightning_ckpt_hooks.saving.validated.kept import validated_weights
from lightning_ckpt_hooks.saving.validated.swaps import Swaps

_BEFORE_SCORE = "on_validation_batch_end on_validation_epoch_end"
_AFTER_SCORE = "on_validation_end on_validation_model_train train"


class WeightKeeper:
    """It acts on rank 0 alone, whose weights are saved."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._checkpointer, self._points = run.use(Checkpointer), run.use(SavePoints)
        self._swaps, self._is_first_step = run.use(Swaps), False
        self._validated: Fingerprint | None = None
        run.use(ParametersBeforeValidation)
        self._always_keep = self._warned = False
        if run.is_global_zero and not is_sharded(run.trainer):
            run.on(Event.RESTORED, self._look_for_hooks)
        elif run.is_global_zero and shards_with_torch(run.trainer):
            run.use(SwapWarning)

    def _look_for_hooks(self) -> None:
        run, trainer = self._run, self._trainer
        self._epoch_end_code = has_code_for(trainer, "on_train_epoch_end")
        self._code_after_score = has_code_for(trainer, _AFTER_SCORE)
        self._code_before_score = has_code_for(trainer, _BEFORE_SCORE, but="WeightAveraging")
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
        run.on(Event.EVAL_STEP, self._before_step)
        run.on(Event.DUMP_WEIGHTS, run.use(Dumper).weights_for_dump)
        run.on(Event.VALIDATION_END, self._end_validation, Order.SAVE)
        run.on(Event.BATCH_DONE, self._before_epoch_hooks, Order.DECIDE)

    def _start_validation(self) -> None:
        self._is_first_step = True
        self._validated = self._run.use(ParametersBeforeValidation).get() if self._code_before_score else None

    def _before_step(self) -> None:
        first, self._is_first_step = self._is_first_step, False
        if first and (self._swaps.seen or self._always_keep):
            if self._checkpointer.backend.delegates:
                self._warn("a strategy or plugin writes the files, so the best ones hold the training weights")
            self._validated = None
            self._checkpointer.keep(self._swapped_weights, swapped=True)

    def _swapped_weights(self) -> dict[str, Any]:
        """After an exchange both places get the validated weights, or the same hook would swap them out on load."""
        weights = self._trainer.lightning_module.state_dict()
        weights.update(
            {copy: weights[used] for copy, used in self._swaps.exchanged.items() if {copy, used} <= weights.keys()}
        )
        return weights

    def _end_validation(self) -> None:
        validated, self._validated = self._validated, None
        if not self._checkpointer.has_winner(self._points.point(), "validation"):
            self._checkpointer.kept = None
        elif self._checkpointer.kept is None:
            if validated and not validated.matches(Fingerprint(stable_parameters(self._trainer))):
                self._always_keep = True
                self._warn(
                    f"they were gone by its end, so the best file of step {self._trainer.global_step} lacks them"
                )
            if self._code_after_score:
                self._checkpointer.keep(partial(validated_weights, self._trainer), swapped=False)

    def _before_epoch_hooks(self) -> None:
        progress = self._run.progress
        waits = self._epoch_end_code and (progress.last_batch or progress.stopping)
        if (
            waits
            and not self._checkpointer.kept
            and self._checkpointer.has_winner(self._points.point(), "validation", "step")
        ):
            self._checkpointer.keep(partial(validated_weights, self._trainer), swapped=False)

    def _warn(self, consequence: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"A hook has swapped other weights in for a validation, and {consequence}.")
