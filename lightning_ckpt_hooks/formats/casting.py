"""The floating tensors of a state dict in another dtype."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_ckpt_hooks.torch_state.digests import place_of


def cast(weights: Mapping[str, Any], dtype: str | None) -> Any:
    """Tied tensors stay tied. 8-bit floats stay as they are, since they go with scales."""
    if dtype is None:
        return weights
    done: dict[object, torch.Tensor] = {}
    result = copy.copy(weights)
    for key, value in weights.items():
        if torch.is_tensor(value) and not is_lazy(value) and value.is_floating_point() and value.element_size() > 1:
            place = place_of(value) if value.layout == torch.strided else id(value)
            if place not in done:
                done[place] = _cast(key, value.detach(), dtype)
            result[key] = done[place]  # type: ignore[index]
    return result


def _cast(key: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    result = tensor.to(getattr(torch, dtype))
    before, after = (each if each.layout == torch.strided else each.to_dense() for each in (tensor, result))
    if result is not tensor and (lost := before.isfinite() & after.isinf()).any():
        raise ValueError(
            f"{key!r} holds {before[lost].flatten()[0].item():g}, which is too large for {dtype}. "
            "Choose a dtype with a wider range, such as bfloat16 for float16."
        )
    return result
