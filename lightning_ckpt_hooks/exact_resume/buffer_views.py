"""Which memory a buffer views. Training may change that, and a new launch builds the buffer as it first was."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ckpt_hooks.torch_state.digests import has_digest
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name

View = dict[str, Any]
"""The `base` whose storage a buffer has, and the layouts of both. Empty for one with memory of its own."""


def views_of(buffers: Mapping[str, Tensor | None], root: nn.Module) -> dict[str, View]:
    """The base is a tensor of the state dict if there is one, and otherwise the first of these buffers."""
    dense = {key: each for key, each in buffers.items() if each is not None and has_digest(each)}
    others = {key: each for key, each in _tensors_of(root).items() if key not in dense} if dense else {}
    holders = defaultdict(list)
    for key, each in (others | dense).items():
        holders[each.untyped_storage()._cdata].append((key, each))
    views: dict[str, View] = {key: {} for key in buffers}
    for key, each in dense.items():
        (name, base), *more = holders[each.untyped_storage()._cdata]
        if more or 0 in each.stride():
            views[key] = {"base": name, "base_layout": _layout(base), "layout": _layout(each)}
    return views


def make_views(views: Mapping[str, View], root: nn.Module, device: torch.device) -> None:
    """Lay these buffers out anew. Those that training has changed need their values afterwards."""
    tensors, modules = _tensors_of(root), by_uncompiled_name(root.named_modules())
    for key, view in views.items():
        path, _, name = key.rpartition(".")
        old, base = tensors.get(key), tensors.get(view.get("base", ""))
        if view and (view["base"] == key or (base is not None and _layout(base) == view["base_layout"])):
            dtype, size, *place = view["layout"]
            if base is None or view["base"] == key:
                base = torch.zeros(size, dtype=torch.uint8, device=device if old is None else old.device)
                if old is not None and _layout(old) == view["layout"]:  # A constant table gets no values afterwards.
                    base.untyped_storage().copy_(old.untyped_storage())
            tensors[key] = base.new_empty(0, dtype=getattr(torch, dtype)).set_(base.untyped_storage(), *place)
        elif old is not None:
            tensors[key] = old.clone(memory_format=torch.contiguous_format)
        if key in tensors:
            modules[path].register_buffer(name, tensors[key], persistent=False)


def _tensors_of(root: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": each
        for path, module in by_uncompiled_name(root.named_modules()).items()
        for name, each in (*module._parameters.items(), *module._buffers.items())
        if has_digest(each)
    }


def _layout(tensor: Tensor) -> list[Any]:
    dtype, size = str(tensor.dtype).removeprefix("torch."), tensor.untyped_storage().nbytes()
    return [dtype, size, tensor.storage_offset(), list(tensor.shape), list(tensor.stride())]
