from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.progress import as_hook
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

    "after_iter" follows all `on_train_batch_end` hooks and precedes our saves. The others come in list order.
    To end the run, set `trainer.should_stop` on all ranks.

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
        self._seen_step: int | None = None
        """`global_step` at the previous "before_iter"."""

    def _arguments(self) -> dict[str, Any]:
        return {"fn": self._fn, "position": self._position, "every": self._every.steps}

    def _attach(self, run: Run) -> None:
        if run.is_first_fit:
            self._seen_step = None
        if run.is_fit:
            run.keep(type(self).__name__, Part(lambda: self._seen_step, self._restore))
        if run.is_fit and self._position == "after_iter":
            run.on(Event.BATCH_HOOKS_DONE, partial(self._after_batch, run, run.use(Position)), Order.TRACK)

    def _restore(self, step: int | None) -> None:
        self._seen_step = step

    def _after_batch(self, run: Run, position: Position) -> None:
        if position.step_is_due(self._every):
            reducer = run.find(TrainingReducer)
            reading = reducer.expected_read(reduce=reducer.reduces_this_batch) if reducer else nullcontext()
            with reading, as_hook(run.trainer, "on_train_batch_end"):
                self._fn(run.trainer, run.trainer.lightning_module)

    def _require_setup(self) -> None:
        if self._position == "after_iter":  # The other positions are plain hooks.
            super()._require_setup()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_setup()
        if self._position == "before_run":
            self._fn(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._position == "before_iter":
            step, previous_step, self._seen_step = trainer.global_step, self._seen_step, trainer.global_step
            if self._every.due_between(step - 1 if previous_step is None else previous_step, step):
                self._fn(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position == "after_run":
            self._fn(trainer, pl_module)
