from lightning_ckpt_hooks.metrics.reducer import EvaluationReducer, TrainingReducer, skip_needless_moves
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class LogReducer(RunCallback):
    """Make what `self.log` sends to loggers, monitors and schedulers the value over all ranks.

    Values pair by name and travel in one collective, on the steps where something reads them. Means are
    weighted by batch size. Values logged with `sync_dist`, and torchmetrics objects, stay as they are.

    Between logging steps, the progress bar shows rank 0's own value. A hook that reads `trainer.callback_metrics` in
    the first batch gets global values at every step, and one that starts later from the next logging step on. A
    validation value with `on_step=True` is reduced if some rank has logged one by the end of a loader's first batch.

    >>> reducer = LogReducer()
    """

    def _attach(self, run: Run) -> None:
        if run.trainer.world_size == 1 or run.stage == "predict":
            return
        run.use(EvaluationReducer)
        if run.is_fit:
            run.use(TrainingReducer)
        skip_needless_moves(run)
