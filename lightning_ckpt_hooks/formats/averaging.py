"""The mean of several checkpoints' weights."""

from collections.abc import Iterable
from typing import Any

import torch

from lightning_ckpt_hooks.formats import left_out
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.formats.weights import load
from lightning_ckpt_hooks.messages import listed


def average(paths: Iterable[str], *, unpickle: bool) -> dict[str, Any]:
    """The last checkpoint, without its training state and with the mean of all the floating-point weights."""
    sums: dict[str, torch.Tensor] = {}
    checkpoint: dict[str, Any] = {}
    layout, count = None, 0
    for path in paths:
        checkpoint.clear()  # One input at a time.
        checkpoint = load(path, unpickle=unpickle)
        checkpoint["state_dict"] = find_weights(checkpoint, path).weights
        shapes = {key: getattr(value, "shape", None) for key, value in checkpoint["state_dict"].items()}
        shapes |= left_out.stand_ins(checkpoint["state_dict"])
        layout, count = layout or shapes, count + 1
        if shapes != layout:
            odd = sorted({key for key, _ in shapes.items() ^ layout.items()})
            raise ValueError(f"{path} has other weights than the files before it: {listed(odd)}.")
        _add(sums, checkpoint["state_dict"])
    weights = checkpoint["state_dict"]
    for key in list(sums):
        weights[key] = (sums.pop(key) / count).to(weights[key].dtype)
    dropped = "optimizer_states", "lr_schedulers", "callbacks", "current_model_state", "averaging_state", KEY
    mean = {key: value for key, value in checkpoint.items() if key not in dropped}
    return left_out.checkpoint_without(mean, left_out.stand_ins(weights))


def _add(sums: dict[str, torch.Tensor], weights: dict[str, Any]) -> None:
    for key, value in weights.items():
        if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
            wide = value.to(torch.complex128 if value.is_complex() else torch.float64, copy=True)
            sums[key] = sums[key].add_(wide) if key in sums else wide
