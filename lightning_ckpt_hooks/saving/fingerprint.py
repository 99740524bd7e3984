"""Whether weights have changed, without a copy of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.distributed.fused import floats


class Fingerprint:
    """Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        plain = [each for each in weights if type(each) in (torch.Tensor, nn.Parameter)]
        dense = [each for each in plain if each.layout == torch.strided and each.is_floating_point()]
        self._marks: list[torch.Tensor] = []
        with torch.no_grad():
            for each in dense:
                if each.element_size() > 1 and not each.is_meta:
                    wide = torch.promote_types(each.dtype, torch.float32)
                    self._marks += each.sum(dtype=wide), torch.linalg.vector_norm(each, dtype=wide)

    @classmethod
    def joined(cls, parts: Iterable["Fingerprint"]) -> "Fingerprint":
        whole = cls(())
        whole._marks = [mark for part in parts for mark in part._marks]
        return whole

    def matches(self, other: "Fingerprint") -> bool:
        return repr(floats(self._marks)) == repr(floats(other._marks))  # As text, NaN equals NaN.
