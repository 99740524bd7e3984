from typing import Any

from lightning_ckpt_hooks.distributed.ranks import initialized
from lightning_ckpt_hooks.exact_validation.unpadded import UnpaddedEvaluation
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class ExactValidation(RunCallback):
    """Make a validation or test metric on several ranks equal that of one process.

    The samples with which a distributed sampler pads are not evaluated, and logged values are those of all ranks.
    Any callback of this package with a `monitor` brings this along.

    >>> off = ExactValidation(enabled=False)

    Args:
        enabled: False leaves the padding in, as stock Lightning does.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = arguments.flag("enabled", enabled)

    def _arguments(self) -> dict[str, Any]:
        return {"enabled": self._enabled}

    def _attach(self, run: Run) -> None:
        bring_exact_validation(run)
        if evaluation := run.find(UnpaddedEvaluation):
            evaluation.note_asked_for()


def bring_exact_validation(run: Run) -> None:
    """Turn exact validation on for a callback with a monitor, unless the user has disabled it."""
    is_off = any(isinstance(each, ExactValidation) and not each._enabled for each in run.callbacks)
    if not is_off and run.trainer.world_size > 1 and initialized() and run.stage != "predict":
        run.use(UnpaddedEvaluation)
