"""A tensor that is still in its files."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Unread:
    shape: torch.Size
    dtype: torch.dtype
    fill: Callable[[torch.Tensor], None]
    """Reads the data into a tensor of this shape. For a sharded target, only this rank's part is read."""

    def whole(self) -> torch.Tensor:
        self.fill(tensor := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return tensor
