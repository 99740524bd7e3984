"""A sharded model's best files hold the weights at hand. Say so where others have earned the score."""

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import stable_parameters
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint, ParametersBeforeValidation


class SwapWarning:
    """It acts on rank 0 alone."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._parameters = run.trainer, run.use(ParametersBeforeValidation)
        self._before: Fingerprint | None = None
        self._warned = False
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
        run.on(Event.EVAL_STEP, self._before_step)

    def _start_validation(self) -> None:
        self._before = None if self._warned else self._parameters.get()

    def _before_step(self) -> None:
        before, self._before = self._before, None
        if before and not before.matches(Fingerprint(stable_parameters(self._trainer))):
            self._warned = True
            warn(
                "A hook has swapped other weights in for a validation. The model is sharded, so the best files hold "
                "the weights that it has once the validation is over."
            )
