from typing import Any

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.resume import Resumer
from lightning_ckpt_hooks.bridge.run import Fit, Run
from lightning_ckpt_hooks.policy import arguments


class ExactResume(Hook):
    """Make a resumed run go on bit for bit as one that never stopped.

    >>> exact = ExactResume()

    Args:
        replay: Read the finished batches of the epoch again, and do not just skip their indices. That is
            slower, and exact even where DataLoader workers draw random numbers.
    """

    _kind = "exact resume"

    def __init__(self, *, replay: bool = False) -> None:
        self._replay = arguments.flag("replay", replay)
        self._resumer: Resumer | None = None

    def _join(self, run: Run) -> None:
        if isinstance(run, Fit):
            if sum(isinstance(hook, ExactResume) for hook in run.hooks) > 1:
                raise ValueError("The Trainer has more than one ExactResume. Keep one.")
            self._resumer = Resumer(run, replay=self._replay)

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        assert self._resumer is not None
        self._resumer.load(state, checkpoint)

    def _begin(self, fit: Fit) -> None:
        assert self._resumer is not None
        self._resumer.begin()

    def _state(self, fit: Fit) -> Any:
        assert self._resumer is not None
        return self._resumer.state()

    def _leave(self) -> None:
        if self._resumer:
            self._resumer.close()
        self._resumer = None
