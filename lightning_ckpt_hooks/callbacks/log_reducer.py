from lightning_ckpt_hooks.metrics.reducer import EvaluationReducer, TrainingReducer, skip_needless_moves
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class LogReducer(RunCallback):
    """Make what `self.log` sends to loggers, monitors and schedulers the value over all ranks.

    Values pair by name and travel in one collective, on the steps where something reads them. Means are
    weighted by batch size. Values logged with `sync_dist`, and torchmetrics objects, stay as they are.

    >>> reducer = LogReducer()
    """

    def _attach(self, run: Run) -> None:
        if run.trainer.world_size == 1 or run.stage == "predict":
            return
        run.use(EvaluationReducer)
        if run.is_fit:
            run.use(TrainingReducer)
        skip_needless_moves(run)
