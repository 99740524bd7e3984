"""A digest of a tensor that is the same on every device, and is nearly all worked out there. See docs/format.md."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_WORDS = 1021
"""The 64-bit words per row of the table that is summed both ways. A prime, so rows do not align with a weight's."""
Known = dict[tuple[object, ...], str]
"""Digests by the place of their tensor in memory."""


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in its memory as they are."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def has_plain_memory(value: Any) -> bool:
    """Whether this is a dense tensor, of any class that wraps no others."""
    is_tensor = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_tensor and not nn.parameter.is_lazy(value) and is_dense(value)


def has_digest(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_dense(value)


def dtype_of(digest: str) -> torch.dtype | None:
    dtype = getattr(torch, digest.partition(":")[0], None)
    return dtype if isinstance(dtype, torch.dtype) else None


def place_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def digests(
    tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None, known: Known | None = None
) -> dict[str, str]:
    """With `dtype`, floating-point tensors are cast first. `known` is a cache, which this reads and fills."""
    known = {} if known is None else known
    places = {name: place_of(tensor) for name, tensor in tensors.items()}
    new = {places[name]: tensor for name, tensor in tensors.items() if places[name] not in known}
    marks = {place: _mark(tensor.detach(), dtype) for place, tensor in new.items()}  # All queued, then all read.
    for place, (own_dtype, mark) in marks.items():
        hashed = hashlib.sha256(repr(list(new[place].shape)).encode() + mark.cpu().numpy().tobytes())
        known[place] = f"{str(own_dtype).removeprefix('torch.')}:{hashed.hexdigest()[:32]}"
    return {name: known[place] for name, place in places.items()}


def _mark(tensor: Tensor, dtype: torch.dtype | None) -> tuple[torch.dtype, Tensor]:
    flat = (tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor).reshape(-1)
    if flat.stride() != (1,) or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    whole = len(data) - len(data) % (8 * _WORDS)
    if not whole:
        return flat.dtype, data
    table = data[:whole].view(torch.int64).view(-1, _WORDS)
    return flat.dtype, torch.cat([table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8), data[whole:]])
