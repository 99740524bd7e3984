"""Load the tensors and plain data of a `torch.save` file, whatever classes it names, and import or run none of them."""

import pickle
import types
from typing import IO, Any

import torch

from lightning_ckpt_hooks.formats.skim import Inert, Skimmer, stand_in

_REBUILDERS = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
_PARAMETERS = "_rebuild_parameter", "_rebuild_parameter_with_state"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets a wrapper and never torch's own function.
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: vars(torch._utils)[name](*arguments)
        if module == "torch._utils" and name in _PARAMETERS:
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # A tensor with attributes.
            return lambda rebuild, _, arguments, state: rebuild(*arguments)
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return stand_in(module, name)

    def load(self) -> Any:
        load_storage = self.persistent_load  # torch has set it. In a legacy file it would also inspect classes.
        self.persistent_load = lambda each: load_storage(each) if each[0] == "storage" else Inert  # type: ignore[method-assign,assignment]
        return super().load()


def load(stream: IO[bytes]) -> Any:
    """Other objects become `Inert`. Do not pass a TorchScript archive: torch would hand it to `torch.jit`."""
    module = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda each, **_: Skimmer(each).load())
    return torch.load(stream, map_location="cpu", pickle_module=module, weights_only=False)


def has_stand_in(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_stand_in, value.items()))
    if isinstance(value, list | tuple):
        return any(map(has_stand_in, value))
    return value is Inert or isinstance(value, Inert)


def is_pickled_model(value: Any) -> bool:
    """Whether this stands in for a module that has weights."""
    state = value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}
    has_weights = any(map(torch.is_tensor, state.get("_parameters", {}).values()))
    return has_weights or any(map(is_pickled_model, state.get("_modules", {}).values()))
