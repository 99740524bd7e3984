"""Whether weights have changed, without a copy of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.distributed.fused import floats
from lightning_ckpt_hooks.torch_state.shards import local

_TAIL = 1024


class Fingerprint:
    """Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        self._marks: list[torch.Tensor] = []
        self._places: list[int] = []
        with torch.no_grad():
            for place, each in enumerate(map(local, weights)):
                dense = type(each) in (torch.Tensor, nn.Parameter) and each.layout == torch.strided
                if dense and each.is_floating_point() and each.element_size() > 1 and not each.is_meta:
                    self._marks += _marks(each)
                    self._places.append(place)

    def by_name(self, names: Sequence[str]) -> dict[str, str]:
        """Each tensor's own fingerprint. `names` are those of the weights that were given, in their order."""
        values = floats(self._marks)
        places = ((index, place) for index, place in enumerate(self._places) if place < len(names))
        return {names[place]: repr(values[2 * index : 2 * index + 2]) for index, place in places}

    def has(self, places: Iterable[int], other: "Fingerprint") -> bool:
        """Whether the weights at these places, one after the other, are those of `other`."""
        starts = {place: 2 * index for index, place in enumerate(self._places)}
        own = [each for at in places if at in starts for each in self._marks[starts[at] : starts[at] + 2]]
        return repr(floats(own)) == repr(floats(other._marks))  # As text, NaN equals NaN.

    def matches(self, other: "Fingerprint") -> bool:
        return self.has(self._places, other)


def _marks(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide, size = torch.promote_types(tensor.dtype, torch.float32), tensor.element_size()
    in_words = tensor.is_contiguous() and tensor.storage_offset() * size % 8 == 0
    if (count := tensor.numel()) <= _TAIL or not in_words:
        return tensor.sum(dtype=wide), torch.linalg.vector_norm(tensor, dtype=wide)
    # One exact pass over the bits. Flipped signs can cancel in it, and then show in the sum of the last values.
    flat = tensor.view(-1)
    words = (flat[: count // 4 * 4] if count % 4 else flat).view(torch.int64)
    return words.sum(), flat[-_TAIL:].sum(dtype=wide)
