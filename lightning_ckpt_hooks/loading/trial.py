"""Ask a module whether it takes a state dict, and leave it as it was. Its load hooks may rename and resize."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from lightning_ckpt_hooks.formats.state_dicts import with_values

_LOADING = "load_state_dict", "_load_from_state_dict", "set_extra_state"


class Faults(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]


class Backup:
    """Modules as they are now, with a copy of their tensors on the host."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        own = list(modules)
        self._modules = [(each, type(each), dict(vars(each))) for each in own]
        self._dicts = [(each, dict(each)) for *_, fields in self._modules for each in fields.values() if _is_dict(each)]
        self._extras = [(each, copy.deepcopy(each.get_extra_state())) for each in own if _has(each, "get_extra_state")]
        tensors = {id(t): t for each in own for t in (*each._parameters.values(), *each._buffers.values())}
        present = (each for each in tensors.values() if each is not None and not each.is_meta)
        self._tensors = [(each, type(each), each.data, each.data.to("cpu", copy=True)) for each in present]

    def restore(self) -> None:
        for module, kind, _ in self._modules:
            object.__setattr__(module, "__class__", kind)
        for own, items in *self._dicts, *((vars(module), fields) for module, _, fields in self._modules):
            own.clear()
            own.update(items)
        for tensor, own_kind, data, values in self._tensors:
            tensor.data, tensor.__class__ = data.copy_(values).data, own_kind
        for module, state in self._extras:
            if _has(module, "set_extra_state"):
                module.set_extra_state(copy.deepcopy(state))


def faults_of(module: nn.Module, weights: dict[str, Any], own: dict[str, Any], apparent: Faults) -> Faults:
    """What remains of the `apparent` faults once the module's hooks have run. `own` is its state dict."""
    special = [(f"{name}.".lstrip("."), each) for name, each in module.named_modules() if _loads_in_its_own_way(each)]
    if not special:
        return apparent
    # The other layers get their own tensors, so that they need no backup.
    prefixes, reshaped = tuple(prefix for prefix, _ in special), set(apparent.reshaped)
    plain = {key: own[key] for key in weights if key in own and key not in reshaped and not key.startswith(prefixes)}
    backup = Backup({id(each): each for _, top in special for each in top.modules()}.values())
    try:
        try:
            module.load_state_dict(with_values(weights, {**weights, **plain}), strict=True)
            return Faults([], [], [])
        except Exception as refusal:
            reshaped = {key for key in reshaped if f"size mismatch for {key}:" in str(refusal)}
            backup.restore()
        with suppress(Exception):
            rest = {key: plain.get(key, each) for key, each in weights.items() if key not in reshaped}
            missing, unexpected = module.load_state_dict(with_values(weights, rest), strict=False)
            found = Faults([key for key in missing if key not in reshaped], unexpected, sorted(reshaped))
            return found if any(found) else apparent
        return apparent
    finally:
        backup.restore()


def _loads_in_its_own_way(module: nn.Module) -> bool:
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or any(_has(module, name) for name in _LOADING)


def _has(module: nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(nn.Module, method)


def _is_dict(value: Any) -> bool:
    return type(value) in (dict, OrderedDict)
