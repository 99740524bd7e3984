"""A tensor that is still in its files."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Unread:
    shape: torch.Size
    dtype: torch.dtype
    fill: Callable[[torch.Tensor], None]
    """Reads it into a tensor of its shape. Of a sharded one, only this rank's part is read."""

    def whole(self) -> torch.Tensor:
        self.fill(tensor := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return tensor
