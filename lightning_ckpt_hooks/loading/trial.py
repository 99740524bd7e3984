"""Ask a module whether it takes a state dict, and leave it as it was. Its load hooks may rename and resize."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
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
        values = (each for *_, fields in self._modules for each in fields.values())
        self._containers = [(each, each.copy()) for each in values if type(each) in (dict, OrderedDict, list, set)]
        self._extras = [(each, copy.deepcopy(each.get_extra_state())) for each in own if _has(each, "get_extra_state")]
        tensors = {id(t): t for each in own for t in (*each._parameters.values(), *each._buffers.values())}
        present = (each for each in tensors.values() if each is not None and not each.is_meta)
        self._tensors = [(each, type(each), each.data, each.data.to("cpu", copy=True)) for each in present]

    def restore(self) -> None:
        for module, kind, _ in self._modules:
            object.__setattr__(module, "__class__", kind)
        for own, items in *self._containers, *((vars(module), fields) for module, _, fields in self._modules):
            own.clear()
            (own.extend if isinstance(own, list) else own.update)(items)
        for tensor, own_kind, data, values in self._tensors:
            with suppress(RuntimeError):  # An expanded tensor cannot be written to, by a load either.
                data.copy_(values)
            tensor.data, tensor.__class__ = data, own_kind
        for module, state in self._extras:
            if _has(module, "set_extra_state"):
                module.set_extra_state(copy.deepcopy(state))


def faults_of(module: nn.Module, weights: dict[str, Any], own: dict[str, Any], apparent: Faults) -> Faults:
    """What remains of the `apparent` faults once the module's hooks have run. `own` is its state dict.

    Raises what the module raises, if no key or shape explains that.
    """
    special = [(f"{name}.".lstrip("."), each) for name, each in module.named_modules() if _loads_in_its_own_way(each)]
    if not special and any(apparent):
        return apparent
    prefixes, reshaped = tuple(prefix for prefix, _ in special), set(apparent.reshaped)

    def for_trial(left_out: set[str]) -> dict[str, Any]:
        """Plain layers get their own tensors, so that they need no backup. Hooks get copies, which they may edit."""
        values = {key: each for key, each in weights.items() if key not in left_out}
        for key, each in values.items():
            if key.startswith(prefixes):
                values[key] = each if each is own.get(key) else copy.deepcopy(each)
            elif key in own and key not in apparent.reshaped and torch.is_tensor(each):
                values[key] = own[key]
        return with_values(weights, values)

    backup = Backup({id(each): each for _, top in special for each in top.modules()}.values())
    try:
        module.load_state_dict(for_trial(set()), strict=True)
        return Faults([], [], [])
    except Exception as refusal:
        if not any(apparent):
            raise
        reshaped = {key for key in reshaped if f"size mismatch for {key}:" in str(refusal)}
        backup.restore()
        with suppress(Exception):
            missing, unexpected = module.load_state_dict(for_trial(reshaped), strict=False)
            found = Faults([key for key in missing if key not in reshaped], unexpected, sorted(reshaped))
            return found if any(found) else apparent
        return apparent
    finally:
        backup.restore()


def _loads_in_its_own_way(module: nn.Module) -> bool:
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or any(_has(module, name) for name in _LOADING)


def _has(module: nn.Module, method: str) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # It overrides methods only to refuse them.
        return False
    return method in vars(module) or getattr(type(module), method) is not getattr(nn.Module, method)
