from typing import Any

from lightning_ckpt_hooks.exact_resume.early_stopping import StockStoppers
from lightning_ckpt_hooks.exact_resume.resumer import Resumer
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class ExactResume(RunCallback):
    """Make a resumed run go on bit for bit as one that never stopped.

    `IntervalCheckpoint` and `BestCheckpoint` bring this along. Add it beside stock savers, or for its arguments.

    >>> exact = ExactResume(replay=True)

    Args:
        replay: Read the finished batches of the epoch again, and do not just skip their indices. That is
            slower, and exact even where DataLoader workers draw random numbers.
        enabled: False resumes as stock Lightning does.
    """

    def __init__(self, *, replay: bool = False, enabled: bool = True) -> None:
        self._replay = arguments.flag("replay", replay)
        self._enabled = arguments.flag("enabled", enabled)

    def _arguments(self) -> dict[str, Any]:
        return {"replay": self._replay, "enabled": self._enabled}

    def _attach(self, run: Run) -> None:
        if sum(isinstance(each, ExactResume) for each in run.callbacks) > 1:
            raise ValueError("The Trainer has more than one ExactResume. Keep one.")
        if run.is_fit and self._enabled:
            run.use(Loading)
            run.use(StockStoppers)
            Resumer(run, replay=self._replay)


def bring_exact_resume(run: Run) -> None:
    """Turn exact resume on for a saver, unless the Trainer has its own `ExactResume`."""
    run.use(StockStoppers)
    if not any(isinstance(each, ExactResume) for each in run.callbacks):
        run.use(Resumer)
