"""A TensorBoard writer for rank 0: the Trainer's own, or one for a folder."""

from importlib.util import find_spec
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.run.run import Run


class TensorBoardWriter(Transient):
    def __init__(self, run: Run, log_dir: str | None) -> None:
        self._log_dir = log_dir
        classes = lightning_classes("loggers.TensorBoardLogger")
        self._logger: Any = next((each for each in run.trainer.loggers if isinstance(each, classes)), None)
        self._active = run.is_global_zero and run.writes
        self._opened: Any = None
        run.ranks.on_rank_zero(self._check)
        run.on_close(self._close)

    def _check(self) -> None:
        if self._active and self._log_dir is None and self._logger is None:
            raise ValueError("TensorBoardStats needs a TensorBoardLogger in the Trainer, or a `log_dir`.")
        if self._log_dir is not None and find_spec("tensorboard") is None:
            raise ModuleNotFoundError("TensorBoardStats needs the tensorboard package: pip install tensorboard")

    def _writer(self) -> Any:
        if self._opened is None:
            if self._log_dir is None:
                self._opened = self._logger.experiment
            else:
                from torch.utils.tensorboard import SummaryWriter  # An extra.

                self._opened = SummaryWriter(self._log_dir)
        return self._opened

    def scalars(self, values: dict[str, float], step: int) -> None:
        if self._active:
            for name, value in values.items():
                self._writer().add_scalar(name, value, step)

    def histogram(self, name: str, values: torch.Tensor, step: int) -> None:
        if self._active:
            values = values.detach().cpu().float().flatten()
            values = values[values.isfinite()]  # TensorBoard refuses NaN, and so would end the run.
            if len(values):
                self._writer().add_histogram(name, values, step)

    def _close(self) -> None:
        if self._opened is not None:
            (self._opened.flush if self._log_dir is None else self._opened.close)()
