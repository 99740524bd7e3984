"""Whether weights have turned non-finite, as opposed to holding such values on purpose."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.metric_objects import metric_objects
from lightning_ckpt_hooks.torch_state.shards import local
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, uncompiled


class DivergenceCheck:
    """Make this before the first step: what is not finite by then is meant to be, except NaN in a trained weight.

    A buffer may become infinite at any time, as a mask or a running extreme does.
    """

    def __init__(self, module: nn.Module, known: str | None = None) -> None:
        """`known` had diverged in the file that the module was loaded from."""
        parameters = by_uncompiled_name(module.named_parameters(remove_duplicate=False))
        tensors = {**parameters, **by_uncompiled_name(module.named_buffers(remove_duplicate=False))}
        tensors = {name: local(each) for name, each in tensors.items()}
        at_start = {name for name in _not_finite(tensors) if not (known and _is_among(name, [uncompiled(known)]))}
        self._trained = {name for name, each in parameters.items() if each.requires_grad}
        metrics = metric_objects(module).items()
        self._may_hold_nan = {
            uncompiled(f"{name}.{state}") for name, metric in metrics for state in metric.state_dict()
        }
        self.on_purpose: set[str] = set()
        self._parameters = set(parameters)
        self.excuse(at_start)

    def excuse(self, names: set[str]) -> None:
        """These were not finite before the first step."""
        self.on_purpose |= names
        self._may_hold_nan |= names - self._trained

    def first_in(self, weights: Mapping[str, Any]) -> str | None:
        """The key of a tensor that has diverged. Any thread may call this."""
        for key in _not_finite(weights):
            name = uncompiled(str(key))
            if _is_among(name, self._may_hold_nan):
                continue
            must_be_finite = _is_among(name, self._parameters) and not _is_among(name, self.on_purpose)
            if must_be_finite or weights[key].isnan().any():
                return str(key)
        return None


def _is_among(key: str, names: Collection[str]) -> bool:
    """An export lacks the start of its names, and a hook may have added one."""
    return key in names or any(name.endswith(f".{key}") or key.endswith(f".{name}") for name in names)


def _not_finite(weights: Mapping[str, Any]) -> list[str]:
    groups: dict[object, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, value in weights.items():
        if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta:
            is_float = (value.is_floating_point() and value.element_size() > 1) or value.is_complex()
            if is_float and value.numel() and not value.is_nested:
                groups[value.device, value.dtype][key] = value.detach()
    found = set()
    for group in groups.values():
        # One call, since each would have to win the GIL back. A norm may overflow, so it only names suspects.
        finite = torch.stack(torch._foreach_norm(list(group.values()))).isfinite().tolist()
        suspects = (key for key, is_finite in zip(group, finite, strict=True) if not is_finite)
        found |= {key for key in suspects if not group[key].isfinite().all()}
    return [key for key in weights if key in found]
