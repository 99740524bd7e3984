"""Copies of nested tensors."""

from typing import Any

import torch


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Detached, and without its subclass, which `weights_only=True` would refuse."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def copied_to(value: Any, device: torch.device | str) -> Any:
    """A copy, with its tensors on `device`."""
    if isinstance(value, torch.Tensor):
        fits = value.dtype != torch.float64 or torch.device(device).type != "mps"  # MPS has no float64.
        return value.detach().to(device if fits else "cpu", copy=True)
    if isinstance(value, dict):
        return {key: copied_to(each, device) for key, each in value.items()}
    return [copied_to(each, device) for each in value] if isinstance(value, list) else value
