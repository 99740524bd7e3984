import math
import os
from functools import partial
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import refuse_sharded
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.metrics.tensorboard import TensorBoardWriter
from lightning_ckpt_hooks.metrics.window import Window, learning_rates
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.submodules import plain_key


class TensorBoardStats(RunCallback):
    """Write the global means of training values, learning rates and histograms to TensorBoard.

    >>> stats = TensorBoardStats(every_n_train_steps=100, axis="env_steps")

    Args:
        every_n_train_steps: How often to write the means since the last time, as `mean/<name>`.
        axis: A logged counter. The same figures are also written against it, as `by_<axis>/<name>`.
            Log it with `reduce_fx="sum"` to add up the ranks.
        histograms: Also write a histogram of each weight, as `weights/<name>`.
        log_dir: Where to write. The default is the Trainer's TensorBoard logger.
    """

    _of_a_run = ("_board",)

    def __init__(
        self,
        *,
        every_n_train_steps: int = 50,
        axis: str | None = None,
        histograms: bool = False,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._every = Every(steps=arguments.count("every_n_train_steps", every_n_train_steps, least=1))
        self._axis = None if axis is None else arguments.text("axis", axis)
        self._histograms = arguments.flag("histograms", histograms)
        self._log_dir = None if log_dir is None else arguments.location("log_dir", log_dir)

    def add_histogram(self, name: str, values: Any) -> None:
        """Write a histogram of `values` at the current step. Other ranks than 0 may call it, and write nothing."""
        if self._run is None or not self._run.is_fit:
            raise RuntimeError("`add_histogram` works only while the Trainer that has this callback is fitting.")
        self._board.histogram(name, torch.as_tensor(values), self._run.trainer.global_step)

    def _arguments(self) -> dict[str, Any]:
        return {
            "every_n_train_steps": self._every.steps,
            "axis": self._axis,
            "histograms": self._histograms,
            "log_dir": self._log_dir,
        }

    def _attach(self, run: Run) -> None:
        if not run.is_fit:
            return
        if self._histograms:
            refuse_sharded(run.trainer, "TensorBoardStats(histograms=True)")
        self._board = TensorBoardWriter(run, self._log_dir)
        run.on_close(lambda: delattr(self, "_board"))
        run.use(Position)
        if self._axis:
            run.use(GlobalMetrics)
        run.on(Event.BATCH_END, partial(self._write_if_due, run, Window(run, type(self).__name__)))

    def _write_if_due(self, run: Run, window: Window) -> None:
        if not run.use(Position).step_is_due(self._every):
            return
        means, rates, step = window.take(), learning_rates(run.trainer), run.trainer.global_step
        self._board.scalars({**{f"mean/{name}": mean for name, mean in means.items()}, **rates}, step)
        if self._axis:
            self._write_by_axis(run.use(GlobalMetrics), self._axis, {**means, **rates})
        if self._histograms:
            module = run.trainer.lightning_module
            for name, weight in module.named_parameters():
                self._board.histogram(f"weights/{plain_key(module, name)}", weight, step)

    def _write_by_axis(self, metrics: GlobalMetrics, axis: str, figures: dict[str, float]) -> None:
        count = metrics.latest_with_steps().get(axis)
        if count is not None and math.isfinite(count):
            self._board.scalars({f"by_{axis}/{name}": v for name, v in figures.items() if name != axis}, round(count))
        metrics.check.require("TensorBoardStats", axis)
