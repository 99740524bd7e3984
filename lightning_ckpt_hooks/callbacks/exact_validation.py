from lightning_ckpt_hooks.metrics.unpadded import UnpaddedEvaluation
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class ExactValidation(RunCallback):
    """Make a validation or test metric on several ranks equal that of one process.

    The samples with which a distributed sampler pads are not evaluated, and logged values are those of all ranks.
    Where ranks with uneven data could hang, the padding stays, and a warning says why.

    >>> exact = ExactValidation()
    """

    def _attach(self, run: Run) -> None:
        if run.trainer.world_size > 1 and run.stage != "predict":
            run.use(UnpaddedEvaluation)
