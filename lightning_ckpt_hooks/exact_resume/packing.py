"""Small plain data as one string, which passes `weights_only=True` and costs a snapshot nothing."""

import base64
import io
import pickle
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from lightning_ckpt_hooks.torch_state.digests import has_digest

_MOST_BYTES, _MOST_ARRAYS = 1 << 20, 1024
_CONTAINERS = deque, defaultdict, OrderedDict, list, int, float, range


class _Refused(Exception):
    pass


class _Packer(pickle.Pickler):
    def __init__(self) -> None:
        self.data, self._arrays = bytearray(), 0
        super().__init__(self, 4)
        self.fast = True  # Without a memo, equal values give equal bytes.

    def write(self, data: Any) -> None:
        self.data += data
        if len(self.data) > _MOST_BYTES:
            raise _Refused

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _CONTAINERS or any(value is each for each in _CALLABLES):
            return NotImplemented
        is_array = type(value) is np.ndarray or isinstance(value, np.generic)
        self._arrays += not isinstance(value, np.generic)
        if not (has_digest(value) or (is_array and value.dtype.kind in "biuf")):
            raise _Refused
        if value.nbytes > _MOST_BYTES or self._arrays > _MOST_ARRAYS:
            raise _Refused
        if is_array:
            return _array, (value.tobytes(), value.dtype.str, value.shape, type(value) is np.ndarray)
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach()).view(-1)
        dtype = str(value.dtype).removeprefix("torch.")
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), dtype, tuple(value.shape), value.is_cpu)


def _array(data: bytes, dtype: str, shape: tuple[int, ...], is_array: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if is_array else array[()]


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...], is_cpu: bool, device: Any = "cpu") -> torch.Tensor:
    raw = torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
    return raw.view(vars(torch)[dtype]).view(shape).to("cpu" if is_cpu else device)


_CALLABLES = *_CONTAINERS, _array, _tensor


def pack(value: Any) -> str | None:
    """None unless it is made of numbers, texts, arrays, tensors and Python's containers, and has at most 1 MiB."""
    packer = _Packer()
    try:
        packer.dump(value)
    except (_Refused, ValueError, RecursionError):  # The last two are for a container that holds itself.
        return None
    return base64.b64encode(packer.data).decode()


def unpack(text: str, device: torch.device | str = "cpu") -> Any:
    """Tensors that were on a GPU go to `device`. Pickled names resolve by name alone, ignoring their module."""
    known: dict[str, Any] = {each.__name__: each for each in _CALLABLES}
    known["_tensor"] = lambda *stored: _tensor(*stored[:4], device)  # type: ignore[call-arg]
    # Plain functions, since a pickle can set attributes on what it is given.
    known["_array"] = lambda *stored: _array(*stored)

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return known[name]

    return Unpacker(io.BytesIO(base64.b64decode(text))).load()


def is_plain(value: Any) -> bool:
    """Whether it can stand in a checkpoint as it is, and pass `weights_only=True`."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, torch.dtype, torch.Tensor, torch.nn.Parameter)
