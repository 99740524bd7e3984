"""A TensorBoard writer for rank 0: the Trainer's own, or one for a folder."""

from importlib.util import find_spec
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.distributed.ranks import Ranks


class Board(Transient):
    def __init__(self, trainer: Any, log_dir: str | None, ranks: Ranks) -> None:
        self._log_dir = log_dir
        self._logger = next(
            (e for e in trainer.loggers if isinstance(e, lightning_classes("loggers.TensorBoardLogger"))), None
        )
        self._active = ranks.is_global_zero and not trainer.fast_dev_run
        self._opened: Any = None
        ranks.on_rank_zero(self._check)

    def _check(self) -> None:
        if self._active and self._log_dir is None and self._logger is None:
            raise ValueError("TensorBoardStats needs a TensorBoardLogger in the Trainer, or a `log_dir`.")
        if self._log_dir is not None and find_spec("tensorboard") is None:
            raise ModuleNotFoundError("TensorBoardStats needs the tensorboard package: pip install tensorboard")

    def _writer(self) -> Any:
        if self._opened is None:
            if self._log_dir is None:
                self._opened = self._logger.experiment  # type: ignore[union-attr]
            else:
                from torch.utils.tensorboard import SummaryWriter  # An extra.

                self._opened = SummaryWriter(self._log_dir)
        return self._opened

    def scalars(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items() if self._active else ():
            self._writer().add_scalar(name, value, step)

    def histogram(self, name: str, values: torch.Tensor, step: int) -> None:
        if self._active:
            values = values.detach().cpu().float().flatten()
            values = values[values.isfinite()]  # TensorBoard refuses NaN, and so would end the run.
            if len(values):
                self._writer().add_histogram(name, values, step)

    def close(self) -> None:
        if self._opened is not None:
            (self._opened.flush if self._log_dir is None else self._opened.close)()
