"""A pickler for `torch.save` that holds the GIL for less time, since training needs it too."""

import pickle
import time
from collections import OrderedDict
from itertools import count
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_ckpt_hooks.staging.collector import without_collections

_NO_STORAGES = frozenset(
    {type(None), bool, int, float, str, tuple, list, dict, OrderedDict, Tensor, type, FunctionType}
)
_TENSORS_BETWEEN_PAUSES = 64
"""About a millisecond of work."""


class _Pickler(pickle.Pickler):
    """torch works out anew how to rebuild each tensor. This asks it once for each layout, and swaps the storage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._recipes: dict[tuple[Any, ...], Any] = {}
        self._tensors = count(1)

    def __init_subclass__(cls) -> None:
        """torch adds a method that looks at every object to find the storages. Spare it the plain ones."""
        if find := vars(cls).get("persistent_id"):
            cls.persistent_id = lambda self, each: None if type(each) in _NO_STORAGES else find(self, each)  # type: ignore[method-assign,assignment,misc]

    @without_collections()
    def dump(self, content: Any) -> None:
        super().dump(content)
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OrderedDict and not value and not vars(value):
            return OrderedDict, ()
        if isinstance(value, Tensor) and not next(self._tensors) % _TENSORS_BETWEEN_PAUSES:
            # torch lets go of the GIL for instants. They are too short for training to take it, and each restarts the
            # timer after which Python would hand it over.
            time.sleep(1e-5)
        if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            return NotImplemented
        if value.requires_grad or value.__dict__ or value.is_conj() or value.is_neg():
            return NotImplemented
        layout = value.dtype, value.shape, value.stride(), value.storage_offset()
        if (recipe := self._recipes.get(layout)) is None:
            recipe = self._recipes[layout] = value.__reduce_ex__(2)
        rebuild, arguments = recipe[:2]
        if rebuild is not torch._utils._rebuild_tensor_v2 or len(arguments) != 6:
            return NotImplemented
        storage = object.__new__(torch.storage.TypedStorage)  # Its constructor is slow.
        vars(storage).update(vars(arguments[0]), _untyped_storage=value.untyped_storage())
        return rebuild, (storage, *arguments[1:5], OrderedDict())


quick_pickle = SimpleNamespace(Pickler=_Pickler, __name__="pickle")
