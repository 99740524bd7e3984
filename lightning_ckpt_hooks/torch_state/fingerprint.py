"""Whether weights have changed, without a copy of them.

A save reuses a copy of the weights on its word, so it must see any changed bit of any type, and values that have only
traded places. On the CPU it is a CRC-32. A GPU has none, and sums the products of the words with random factors.
The stored digest of frozen weights would not do: it is slower on the CPU, and blind to some exchanges of values.
"""

import ctypes
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from lightning_ckpt_hooks.threads import helped_by
from lightning_ckpt_hooks.torch_state.digests import has_plain_memory
from lightning_ckpt_hooks.torch_state.shards import local

Mark = tuple[object, ...]
"""One weight's form, such as its type and shape, and its checksums."""
_WORTH_A_THREAD = 1 << 20
_THREADS = min(os.cpu_count() or 1, 4)
_ROW = 2048
_ROWS_AT_ONCE = 2048
"""Their products take 32 MB on the device."""


class Fingerprint:
    """It covers all that a file would hold of the weights. Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        self._found: list[list[object]] = []
        on_host: list[tuple[int, Tensor, int]] = []
        groups: dict[torch.device, list[tuple[int, Tensor]]] = defaultdict(list)
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            for place, weight in enumerate(map(local, weights)):
                form, tensors = _taken_apart(weight)
                self._found.append([*form])
                for each, count in tensors:
                    if count and each.is_cpu:
                        on_host.append((place, each, count))
                    elif count:
                        groups[each.device] += [(place, part) for part in _condensed(each, count)]
            # One transfer for each device, once a comparison needs it.
            self._on_devices = [
                ([(place, len(part)) for place, part in group], torch.cat([part for _, part in group]))
                for group in groups.values()
            ]
            checksums = _checksums([_memory_of(each, count) for _, each, count in on_host])
        for (place, _, _), checksum in zip(on_host, checksums, strict=True):
            self._found[place].append(checksum)

    @cached_property
    def _marks(self) -> list[Mark]:
        for sizes, parts in self._on_devices:
            data, start = parts.cpu().numpy().data, 0
            for place, size in sizes:
                self._found[place].append(crc32(data[start : (start := start + size)]))
        self._on_devices = []
        return list(map(tuple, self._found))

    def by_name(self, names: Sequence[str]) -> dict[str, Mark]:
        """Each tensor's own fingerprint. `names` are those of the weights that were given, in their order."""
        return dict(zip(names, self._marks, strict=False))

    def has(self, places: Iterable[int], other: "Fingerprint") -> bool:
        """Whether the weights at these places, one after the other, are those of `other`."""
        return [self._marks[place] for place in places] == other._marks

    def matches(self, other: "Fingerprint") -> bool:
        return self._marks == other._marks


def marks_of(weights: Mapping[str, Any]) -> dict[str, Mark]:
    return Fingerprint(weights.values()).by_name(list(weights))


def _taken_apart(weight: Any) -> tuple[Mark, list[tuple[Tensor, int]]]:
    """Its form, and its dense tensors with their spans."""
    if has_plain_memory(weight):
        form = weight.dtype, weight.shape, weight.stride(), weight.is_conj()
        return form, [(weight, _span(weight))]
    for with_memo in False, True:  # With a memo, equal values may give other bytes. Only a cycle needs one.
        parts = _Parts(with_memo=with_memo)
        with suppress(Exception):  # The write will report what cannot be pickled.
            parts.dump(weight.detach() if isinstance(weight, Tensor) else weight)
            break
    return (parts.crc,), parts.tensors


class _Parts(pickle.Pickler):
    """For extra state, and for sparse, quantized and wrapper tensors: the checksum of a pickle without its tensors."""

    def __init__(self, *, with_memo: bool) -> None:
        self.crc, self.tensors = 0, list[tuple[Tensor, int]]()
        super().__init__(self)
        self.fast = not with_memo

    def write(self, data: Any) -> None:
        self.crc = crc32(data, self.crc)

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.TypedStorage):  # A quantized tensor's.
            value = torch.empty(0, dtype=torch.uint8, device=value._untyped_storage.device).set_(value._untyped_storage)
        if not has_plain_memory(value):
            return None
        form, tensors = _taken_apart(value)
        self.tensors += tensors
        return repr(form)


def _span(value: Tensor) -> int:
    """How many elements lie from a tensor's first to its last, if there is such memory to read."""
    count = value.numel()
    if count and not value.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    end = (value.storage_offset() + count) * value.element_size()
    return count if end <= value.untyped_storage().nbytes() else 0  # FSDP frees the storages of live tensors.


def _memory_of(tensor: Tensor, count: int) -> Any:
    """Without a copy, so the tensor must outlive it."""
    return (ctypes.c_char * (count * tensor.element_size())).from_address(tensor.data_ptr())


def _checksums(memories: list[Any]) -> list[int]:
    """Threads share the large ones: on some processors, one core computes a CRC at half the speed of memory."""
    large, found = [place for place, each in enumerate(memories) if len(each) >= _WORTH_A_THREAD], {}
    left = iter(large)

    def take_large() -> None:
        for place in left:
            found[place] = crc32(memories[place])

    with helped_by(take_large, min(_THREADS, len(large)) - 1):
        found.update({place: crc32(each) for place, each in enumerate(memories) if len(each) < _WORTH_A_THREAD})
        take_large()
    return [found[place] for place in range(len(memories))]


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
