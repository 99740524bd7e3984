"""Pickle tensors of any type. torch pickles those of float8 or uint16 in a form that it cannot read back."""

import io
import pickle
from operator import methodcaller
from typing import Any

import torch

_READABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.dtype in _READABLE or value.is_quantized:
            return NotImplemented
        return methodcaller("view", value.dtype), (value.detach().view(_INTEGERS[value.element_size()]),)


def dumps(value: Any) -> bytes:
    """For `pickle.loads`."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
