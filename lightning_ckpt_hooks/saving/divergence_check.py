"""Whether training has turned non-finite, as opposed to a model that holds such values and is healthy."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.shards import local
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, uncompiled

K = TypeVar("K")


class DivergenceCheck:
    """It heeds what training rests on: trained parameters, the tensors of torch's own layers, and optimizer state.

    Any other buffer or frozen parameter may be a statistic, with 0/0 for a class that has not been seen.
    Make this before the first step: what is not finite by then is meant to be, except NaN in a trained weight.
    """

    def __init__(self, module: nn.Module, known: str | None = None) -> None:
        """`known` had diverged in the file that the module was loaded from."""
        self._parameters = by_uncompiled_name(module.named_parameters(remove_duplicate=False))
        tensors = {**self._parameters, **by_uncompiled_name(module.named_buffers(remove_duplicate=False))}
        self._names, self._of_layers = set(tensors), set(_tensors_of_layers(module))
        at_start = _not_finite({name: local(each) for name, each in tensors.items()})
        self.on_purpose = {name for name in at_start if not (known and _is_among(name, [uncompiled(known)]))}

    def excuse(self, names: set[str]) -> None:
        """These were not finite before the first step."""
        self.on_purpose |= names

    def first_in(self, weights: Mapping[str, Any]) -> str | None:
        """The key of a tensor that has diverged. Any thread may call this."""
        for key in _not_finite(weights):
            name, has_nan = uncompiled(str(key)), bool(weights[key].isnan().any())
            # An export lacks the start of its names, and a hook may have changed them.
            meant = [name] if name in self._names else [each for each in self._names if _is_among(name, [each])]
            if meant and all(self._has_diverged(each, has_nan=has_nan) for each in meant):
                return str(key)
            if not meant and has_nan and name.endswith(("weight", "bias")):
                return str(key)
        return None

    def _has_diverged(self, name: str, *, has_nan: bool) -> bool:
        is_trained = name in self._parameters and self._parameters[name].requires_grad
        if name in self.on_purpose:
            return is_trained and has_nan
        return is_trained or (name in self._of_layers and (has_nan or name in self._parameters))


def first_nan_in(optimizer_state: Mapping[tuple[Any, ...], Any]) -> str | None:
    """The keys are paths. An infinite second moment only freezes its element, so infinities do not count."""
    paths = (path for path in _not_finite(optimizer_state) if optimizer_state[path].isnan().any())
    return next((".".join(map(str, path)) for path in paths), None)


def _tensors_of_layers(module: nn.Module) -> Iterator[str]:
    for path, each in module.named_modules(remove_duplicate=False):
        if any(
            kind.__module__.startswith("torch.nn.") and "reset_parameters" in vars(kind) for kind in type(each).mro()
        ):
            yield from (uncompiled(f"{path}.{name}") for name in ("weight", "bias", "running_mean", "running_var"))


def _is_among(key: str, names: Collection[str]) -> bool:
    return key in names or any(name.endswith(f".{key}") or key.endswith(f".{name}") for name in names)


_KIND = attrgetter("dtype", "device", "layout", "is_nested")


def _not_finite(weights: Mapping[K, Any]) -> list[K]:
    groups: dict[Any, dict[K, torch.Tensor]] = defaultdict(dict)
    for key, value in weights.items():
        if type(value) is torch.Tensor or type(value) is nn.Parameter:
            groups[_KIND(value)][key] = value
    found = set()
    for (dtype, device, layout, is_nested), group in groups.items():
        is_float = (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex
        if is_float and layout == torch.strided and device.type != "meta" and not is_nested:
            with torch.no_grad():
                # One call, since each would have to win the GIL back. A norm may overflow, so it only names suspects.
                finite = torch.stack(torch._foreach_norm(list(group.values()))).isfinite().tolist()
            suspects = (key for key, is_finite in zip(group, finite, strict=True) if not is_finite)
            found |= {key for key in suspects if not group[key].isfinite().all()}
    return [key for key in weights if key in found] if found else []
