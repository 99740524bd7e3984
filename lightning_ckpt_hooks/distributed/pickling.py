"""Pickle tensors of any type. torch pickles those of float8 or uint16 in a form that it cannot read back."""

import io
import pickle
from operator import methodcaller
from typing import Any

import torch

_LATER_TYPES = torch.storage._new_dtypes()  # type: ignore[no-untyped-call]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.dtype not in _LATER_TYPES:
            return NotImplemented
        return methodcaller("view", value.dtype), (value.detach().view(_INTEGERS[value.element_size()]),)


def dumps(value: Any) -> bytes:
    """For `pickle.loads`."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
