from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.resume.loading import Loading
from lightning_ckpt_hooks.resume.resumer import Resumer
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class ExactResume(RunCallback):
    """Make a resumed run go on bit for bit as one that never stopped.

    >>> exact = ExactResume()

    Args:
        replay: Read the finished batches of the epoch again, and do not just skip their indices. That is
            slower, and exact even where DataLoader workers draw random numbers.
    """

    def __init__(self, *, replay: bool = False) -> None:
        self._replay = arguments.flag("replay", replay)

    def _attach(self, run: Run) -> None:
        if not run.is_fit:
            return
        if sum(isinstance(each, ExactResume) for each in run.callbacks) > 1:
            raise ValueError("The Trainer has more than one ExactResume. Keep one.")
        run.use(Loading)
        Resumer(run, replay=self._replay)
