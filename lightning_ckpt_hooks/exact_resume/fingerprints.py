"""Tell one batch, or one value, from another by a small part of it."""

import itertools
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_ckpt_hooks.torch_state.attributes import fields_of, is_closed
from lightning_ckpt_hooks.torch_state.digests import has_digest

_ARRAYS, _NODES, _ITEMS, _ELEMENTS, _CHARACTERS = 4, 64, 12, 512, 256


def sample(value: Any) -> list[Any]:
    """A copy that training cannot change. Tensors stay on their device, so this never waits for one."""
    arrays: list[Any] = []
    numbers: list[Any] = []
    texts: list[Any] = []
    nodes = [value]
    for node in itertools.islice(nodes, _NODES):
        kind = type(node)
        if kind in (int, float, bool) or issubclass(kind, np.number):
            numbers.append(node)
        elif kind in (str, bytes):
            texts.append(node[:_CHARACTERS])
        elif issubclass(kind, torch.Tensor | np.ndarray):
            arrays += _elements_of(node)
            if len(arrays) == _ARRAYS:
                break
        elif issubclass(kind, list | tuple | deque | dict):
            items: Any = dict.values(node) if issubclass(kind, dict) else node
            numbers.append(len(items))
            nodes += itertools.islice(items, _ITEMS)
            nodes += itertools.islice(reversed(items), min(max(len(items) - _ITEMS, 0), _ITEMS // 3))
        elif kind is range:
            numbers += node.start, node.stop, node.step
        elif issubclass(kind, set):
            numbers.append(len(node))
        elif node is not None and not is_closed(node):
            nodes += itertools.islice(fields_of(node).values(), _ITEMS)
    # Beside arrays, a text is often a path or an id, which may differ from launch to launch.
    return [*arrays, numbers if arrays else numbers + texts]


def _elements_of(array: Any) -> list[Any]:
    if isinstance(array, np.ndarray):
        return [] if array.dtype.hasobject else [np.asarray(array).flat[:: array.size // _ELEMENTS | 1].tobytes()]
    if not has_digest(array):
        return []
    tensor, stride = array.detach(), array.numel() // _ELEMENTS | 1
    if tensor.is_contiguous():
        return [tensor.view(-1)[::stride].clone(memory_format=torch.contiguous_format)]
    places = torch.arange(0, tensor.numel(), stride, device=tensor.device)
    return [tensor[torch.unravel_index(places, tensor.shape)]]


def digest(sampled: list[Any]) -> int:
    crc = 0
    for each in sampled:
        if torch.is_tensor(each):  # Fewer than two elements may have any stride, and no view as bytes.
            each = torch.cat([each.cpu(), each.new_zeros(2, device="cpu")]).view(torch.uint8).numpy().tobytes()
        crc = zlib.crc32(each if isinstance(each, bytes) else ascii(list(map(str, each))).encode(), crc)
    return crc


def fingerprint(value: Any) -> int:
    return digest(sample(value))
