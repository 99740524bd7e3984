import math
import os
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.boards import Board
from lightning_ckpt_hooks.bridge.run import Fit, Run
from lightning_ckpt_hooks.bridge.weights import plain_key, refuse_sharded
from lightning_ckpt_hooks.bridge.window import WithWindow, learning_rates
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every, Moment


class TensorBoardStats(WithWindow):
    """Write the global means of training values, learning rates and histograms to TensorBoard.

    >>> stats = TensorBoardStats(every_n_train_steps=100, axis="env_steps")

    Args:
        every_n_train_steps: How often to write the means since the last time, as `mean/<name>`.
        axis: A logged counter. The same figures are also written against it, as `by_<axis>/<name>`.
        histograms: Also write a histogram of each weight, as `weights/<name>`.
        log_dir: Where to write. The default is the Trainer's TensorBoard logger.
    """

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
        self._board: Board | None = None

    def add_histogram(self, name: str, values: Any) -> None:
        """Write a histogram of `values` at the current step. Other ranks than 0 may call it, and write nothing."""
        if self._run is None or self._board is None:
            raise RuntimeError("`add_histogram` works only while the Trainer that has this callback is fitting.")
        self._board.histogram(name, torch.as_tensor(values), self._run.trainer.global_step)

    def _join(self, run: Run) -> None:
        if isinstance(run, Fit):
            if self._histograms:
                refuse_sharded(run.trainer, "TensorBoardStats(histograms=True)")
            self._board = Board(run.trainer, self._log_dir, run.ranks)

    def _on(self, fit: Fit, moment: Moment) -> None:
        if moment.kind != "batch" or not self._every.due(moment):
            return
        assert self._board is not None
        means, rates = self._take_means(), learning_rates(fit.trainer)
        self._board.scalars({**{f"mean/{name}": mean for name, mean in means.items()}, **rates}, moment.step)
        if self._axis:
            place = fit.latest_values().get(self._axis)
            if place is not None and math.isfinite(place):
                figures = {name: value for name, value in {**means, **rates}.items() if name != self._axis}
                self._board.scalars({f"by_{self._axis}/{name}": v for name, v in figures.items()}, round(place))
            fit.spelling.check("TensorBoardStats", self._axis)
        if self._histograms:
            module = fit.trainer.lightning_module
            for name, weight in module.named_parameters():
                self._board.histogram(f"weights/{plain_key(module, name)}", weight, moment.step)

    def _leave(self) -> None:
        if self._board:
            self._board.close()
        self._board = None
        super()._leave()
