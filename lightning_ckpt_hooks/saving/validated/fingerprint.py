"""Whether weights have changed, without a copy of them.

A save reuses a copy of the weights on its word, so it must see any changed bit of any type, and values that have only
traded places. On the CPU it is a CRC-32. A GPU has none, and sums the products of the words with random factors.
The stored digest of frozen weights would not do: it is slower on the CPU, and blind to some exchanges of values.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from zlib_ng.zlib_ng import crc32

from lightning_ckpt_hooks.torch_state.digests import is_dense
from lightning_ckpt_hooks.torch_state.shards import local

Mark = tuple[object, ...]
"""One tensor's type, shape, strides and checksum."""
_ROW = 2048
_ROWS_AT_ONCE = 2048
"""Their products take 32 MB on the device."""


class Fingerprint:
    """It covers dense tensors. Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        self._layouts: dict[int, Mark] = {}
        self._checksums: dict[int, int] = defaultdict(int)
        groups: dict[torch.device, list[tuple[int, Tensor]]] = defaultdict(list)
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            for place, each in enumerate(map(local, weights)):
                if (count := _span(each)) is None:
                    continue
                self._layouts[place] = each.dtype, each.shape, each.stride()
                if count and each.is_cpu:
                    self._checksums[place] = _crc_of(each, count)
                elif count:
                    groups[each.device] += [(place, part) for part in _condensed(each, count)]
            # One transfer for each device, once a comparison needs it.
            self._on_devices = [
                ([(place, len(part)) for place, part in group], torch.cat([part for _, part in group]))
                for group in groups.values()
            ]

    @cached_property
    def _marks(self) -> dict[int, Mark]:
        for sizes, parts in self._on_devices:
            data, start = parts.cpu().numpy().data, 0
            for place, size in sizes:
                self._checksums[place] = crc32(data[start : (start := start + size)], self._checksums[place])
        self._on_devices = []
        return {place: (*layout, self._checksums[place]) for place, layout in self._layouts.items()}

    def by_name(self, names: Sequence[str]) -> dict[str, Mark]:
        """Each tensor's own fingerprint. `names` are those of the weights that were given, in their order."""
        return {names[place]: mark for place, mark in self._marks.items() if place < len(names)}

    def has(self, places: Iterable[int], other: "Fingerprint") -> bool:
        """Whether the weights at these places, one after the other, are those of `other`."""
        return [self._marks[place] for place in places if place in self._marks] == list(other._marks.values())

    def matches(self, other: "Fingerprint") -> bool:
        return self.has(self._marks, other)


def _span(value: Any) -> int | None:
    """How many elements lie from a tensor's first to its last. None where there is no such memory to read."""
    if not isinstance(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if nn.parameter.is_lazy(value) or not is_dense(value):
        return None
    count = value.numel()
    if count and not value.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    end = (value.storage_offset() + count) * value.element_size()
    return count if end <= value.untyped_storage().nbytes() else None  # FSDP frees the storages of live tensors.


def _crc_of(tensor: Tensor, count: int) -> int:
    """One core reads memory nearly as fast as several."""
    return crc32((ctypes.c_char * (count * tensor.element_size())).from_address(tensor.data_ptr()))


def _condensed(tensor: Tensor, count: int) -> Iterator[Tensor]:
    """Bytes that differ if those of these elements do: eight for each row of words, and the rest as it is."""
    data = tensor.as_strided((count,), (1,)).resolve_conj().resolve_neg().view(torch.uint8)
    word = torch.uint8 if data.storage_offset() % 4 else torch.int32
    if end := len(data) - len(data) % (_ROW * word.itemsize):
        rows = data[:end].view(word).view(-1, _ROW)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield (rows[start : start + _ROWS_AT_ONCE] * _factors(data.device)).sum(1).view(torch.uint8)
    if end < len(data):
        yield data[end:] if end else data


@cache
def _factors(device: torch.device) -> Tensor:
    odd = np.random.default_rng(0).integers(-(2**63), 2**63, _ROW) | 1
    return torch.from_numpy(odd).to(device, non_blocking=True)
