from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every, Moment

POSITIONS = "before_run", "before_iter", "after_iter", "after_run"


class FunctionHook(Hook):
    """Call `fn(trainer, pl_module)` on every rank, at one position in training.

    >>> hook = FunctionHook(lambda trainer, module: None, position="after_iter", every=100)

    Args:
        fn: The function.
        position: "before_run", "after_run", "before_iter" or "after_iter". An iteration is an optimizer step.
        every: "after_iter" runs once n, 2n, ... steps are done, and "before_iter" when 0, n, 2n, ... are.
    """

    def __init__(self, fn: Callable[..., Any], *, position: str, every: int = 1) -> None:
        self._fn = arguments.function("fn", fn)
        self._position = arguments.choice("position", position, *POSITIONS)
        self._every = Every(steps=arguments.count("every", every, least=1))
        if every != 1 and position.endswith("_run"):
            raise ValueError(f"`every={every}` has no meaning at {position!r}, which comes once.")
        self._reset()

    def _reset(self) -> None:
        self._started_step: int | None = None

    def _state(self, fit: Fit) -> Any:
        return self._started_step

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        self._started_step = state

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position == "before_run":
            self._fn(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._position == "before_iter":
            step, previous = trainer.global_step, self._started_step
            self._started_step = step
            if self._every.due_between(step - 1 if previous is None else previous, step):
                self._fn(trainer, pl_module)

    def _on(self, fit: Fit, moment: Moment) -> None:
        if self._position == "after_iter" and self._every.due(moment):
            self._fn(fit.trainer, fit.trainer.lightning_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position == "after_run":
            self._fn(trainer, pl_module)
