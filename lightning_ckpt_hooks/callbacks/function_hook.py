from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.metrics.reducer import TrainingReducer
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part

POSITIONS = "before_run", "before_iter", "after_iter", "after_run"


class FunctionHook(RunCallback):
    """Call `fn(trainer, pl_module)` on every rank, at one position in training.

    >>> hook = FunctionHook(lambda trainer, module: None, position="after_iter", every=100)

    Args:
        fn: The function.
        position: "before_run", "after_run", "before_iter" or "after_iter". An iteration is an optimizer step.
        every: "after_iter" runs once n, 2n, ... steps are done, and "before_iter" when 0, n, 2n, ... are.
    """

    _needs_setup = False
    _in_batch_end_hook = True

    _of_a_run = ("_in_batch_end_hook",)

    def __init__(self, fn: Callable[..., Any], *, position: str, every: int = 1) -> None:
        self._fn = arguments.function("fn", fn)
        self._position = arguments.choice("position", position, *POSITIONS)
        self._every = Every(steps=arguments.count("every", every, least=1))
        if every != 1 and position.endswith("_run"):
            raise ValueError(f"`every={every}` has no meaning at {position!r}, which comes once.")
        self._seen_step: int | None = None
        """The step count when this was last at its position."""

    def _arguments(self) -> dict[str, Any]:
        return {"fn": self._fn, "position": self._position, "every": self._every.steps}

    def _attach(self, run: Run) -> None:
        if run.is_first_fit:
            self._seen_step = None
        if run.is_fit:
            run.keep(type(self).__name__, Part(lambda: self._seen_step, self._restore))
        if run.is_fit and self._position == "after_iter":
            run.on(Event.ATTACHED, partial(self._choose_place, run))

    def _choose_place(self, run: Run) -> None:
        """Follow all hooks of the batch and its reduction, where other callbacks have wrapped the loop for that."""
        position, reducer = run.find(Position), run.find(TrainingReducer)
        self._in_batch_end_hook = not (position or reducer)
        if position:
            run.on(Event.BATCH_END, lambda: self._call_if_due(run.trainer, position.previous_step))
        elif reducer:
            run.on(Event.BATCH_HOOKS_DONE, lambda: self._call_if_due(run.trainer, self._seen_step))

    def _restore(self, step: int | None) -> None:
        self._seen_step = step

    def _call_if_due(self, trainer: Trainer, previous_step: int | None) -> None:
        step = self._seen_step = trainer.global_step
        if self._every.due_between(step - 1 if previous_step is None else previous_step, step):
            self._fn(trainer, trainer.lightning_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position == "before_run":
            self._fn(trainer, pl_module)
        elif self._position == "after_iter":
            self._seen_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._position == "before_iter":
            self._call_if_due(trainer, self._seen_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._position == "after_iter" and self._in_batch_end_hook:
            self._call_if_due(trainer, self._seen_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position == "after_run":
            self._fn(trainer, pl_module)
