"""Whether weights have changed, without a copy of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.shards import local

_TAIL = 1024


class Fingerprint:
    """Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        groups: dict[Any, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        with torch.no_grad():
            for place, each in enumerate(map(local, weights)):
                dense = type(each) in (torch.Tensor, nn.Parameter) and each.layout == torch.strided
                if dense and each.is_floating_point() and each.element_size() > 1 and not each.is_meta:
                    for part, mark in enumerate(_marks(each)):
                        groups[part, mark.dtype, mark.device].append((place, mark))
            # One kernel for each group, and later one transfer. A weight's first mark comes before its second.
            self._groups = [
                ([(place, mark.nbytes) for place, mark in group], torch.cat([mark for _, mark in group]))
                for _, group in sorted(groups.items(), key=lambda item: item[0][0])
            ]

    @cached_property
    def _by_place(self) -> dict[int, bytes]:
        found: dict[int, bytes] = defaultdict(bytes)
        for sizes, marks in self._groups:
            data, start = marks.cpu().view(torch.uint8).numpy().tobytes(), 0
            for place, size in sizes:
                found[place] += data[start : (start := start + size)]
        return dict(sorted(found.items()))

    def by_name(self, names: Sequence[str]) -> dict[str, bytes]:
        """Each tensor's own fingerprint. `names` are those of the weights that were given, in their order."""
        return {names[place]: marks for place, marks in self._by_place.items() if place < len(names)}

    def has(self, places: Iterable[int], other: "Fingerprint") -> bool:
        """Whether the weights at these places, one after the other, are those of `other`."""
        own = self._by_place
        return [own[place] for place in places if place in own] == list(other._by_place.values())

    def matches(self, other: "Fingerprint") -> bool:
        return self.has(self._by_place, other)


def _marks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """One or two short vectors, which differ if the tensor does."""
    if (count := tensor.numel()) <= _TAIL:
        return (tensor.flatten(),)
    if not tensor.is_contiguous() or tensor.storage_offset() * tensor.element_size() % 8:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.sum(dtype=wide).view(1), torch.linalg.vector_norm(tensor, dtype=wide).view(1)
    # One exact pass over the bits. Flipped signs can cancel in it, and then show in the last values.
    flat = tensor.flatten()
    words = (flat[: count // 4 * 4] if count % 4 else flat).view(torch.int64)
    return words.sum(0, keepdim=True), flat[-_TAIL:]
