"""Read weights from the files that people have, and average them."""

import os
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors.torch
import torch

from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.storage.formats.examine import NeedsUnpickling, is_safetensors, require_intact
from lightning_ckpt_hooks.storage.formats.inert_types import allowing_inert_types, refusal_in
from lightning_ckpt_hooks.storage.metadata import KEY
from lightning_ckpt_hooks.storage.stores.base import Store
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from lightning_ckpt_hooks.storage.stores.locate import split
from lightning_ckpt_hooks.storage.stores.retry import retrying


def load(path: str | os.PathLike[str], *, unpickle: bool = False) -> Any:
    """Verify a file and load it onto the CPU. Only with `unpickle` can that run code."""
    store, name = split(path)
    stat = retrying(store, lambda: store.stat(name))
    if stat is None:
        raise FileNotFoundError(f"There is no file {path}.")
    if stat.is_folder:
        raise IsADirectoryError(f"{path} is a folder, not a file of weights.")
    require_intact(store, name)
    try:
        return retrying(store, lambda: _read(store, name, unpickle))
    except pickle.UnpicklingError as error:
        raise NeedsUnpickling(f"{path} cannot be loaded with `weights_only=True`. {refusal_in(error)}") from error


def _read(store: Store, name: str, unpickle: bool) -> Any:
    if is_safetensors(name) and isinstance(store, LocalStore):
        return safetensors.torch.load_file(store.path(name))
    with store.open(name) as stream, allowing_inert_types():
        if is_safetensors(name):
            return safetensors.torch.load(stream.read())
        return torch.load(stream, map_location="cpu", weights_only=not unpickle)


def state_dict_in(content: Any, source: str) -> dict[str, Any]:
    if isinstance(content, Mapping):
        for key in "state_dict", "model":
            if isinstance(content.get(key), Mapping):
                return dict(content[key])
        if any(torch.is_tensor(value) for value in content.values()):
            return dict(content)
    found = f"the keys {listed(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise ValueError(f"{source} holds {found}. Expected a state dict, alone or under 'state_dict' or 'model'.")


def without_compile(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(p for p in str(key).split(".") if p != "_orig_mod"): value for key, value in weights.items()}


def under(weights: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {key[len(path) + 1 :]: value for key, value in weights.items() if key.startswith(f"{path}.")}


def average(paths: Iterable[str], *, unpickle: bool) -> dict[str, Any]:
    """The last checkpoint, without its training state and with the mean of all the floating-point weights."""
    sums: dict[str, torch.Tensor] = {}
    checkpoint: dict[str, Any] = {}
    layout, count = None, 0
    for path in paths:
        checkpoint.clear()  # One input at a time.
        checkpoint = load(path, unpickle=unpickle)
        checkpoint["state_dict"] = state_dict_in(checkpoint, path)
        shapes = {key: getattr(value, "shape", None) for key, value in checkpoint["state_dict"].items()}
        layout, count = layout or shapes, count + 1
        if shapes != layout:
            odd = sorted({key for key, _ in shapes.items() ^ layout.items()})
            raise ValueError(f"{path} has other weights than the files before it: {listed(odd)}.")
        _add(sums, checkpoint["state_dict"])
    weights = checkpoint["state_dict"]
    for key in list(sums):
        weights[key] = (sums.pop(key) / count).to(weights[key].dtype)
    dropped = "optimizer_states", "lr_schedulers", "callbacks", "current_model_state", "averaging_state", KEY
    return {key: value for key, value in checkpoint.items() if key not in dropped}


def _add(sums: dict[str, torch.Tensor], weights: dict[str, Any]) -> None:
    for key, value in weights.items():
        if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
            wide = value.to(torch.complex128 if value.is_complex() else torch.float64, copy=True)
            sums[key] = sums[key].add_(wide) if key in sums else wide
