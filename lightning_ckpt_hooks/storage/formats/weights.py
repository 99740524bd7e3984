"""Read weights from the files that people have, and average them."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch

from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.storage.formats import left_out, shards
from lightning_ckpt_hooks.storage.formats.examine import (
    NeedsUnpickling,
    is_safetensors,
    read_description,
    require_intact,
    verify_any,
)
from lightning_ckpt_hooks.storage.formats.inert_types import allowing_inert_types, refusal_in
from lightning_ckpt_hooks.storage.formats.unread import Unread
from lightning_ckpt_hooks.storage.metadata import KEY
from lightning_ckpt_hooks.storage.spool import Spool
from lightning_ckpt_hooks.storage.stores.base import Store
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from lightning_ckpt_hooks.storage.stores.locate import split
from lightning_ckpt_hooks.storage.stores.retry import retrying


def load(path: str | os.PathLike[str], *, unpickle: bool = False) -> Any:
    """Verify a file or a sharded folder, and load it onto the CPU. Only with `unpickle` can that run code.

    Of a folder, this leaves the optimizers out.
    """
    if is_sharded_folder(path):
        require_intact(*split(path), verify_any)
        checkpoint = open_sharded(path, unpickle=unpickle)
        weights = checkpoint["state_dict"].items()
        return {**checkpoint, "state_dict": {k: v.whole() if isinstance(v, Unread) else v for k, v in weights}}
    if not is_safetensors(os.fspath(path)):
        return load_spooled(spool_of(path), path, unpickle=unpickle)
    store, name = _existing(path)
    require_intact(store, name, verify_any)
    return retrying(store, lambda: _read_safetensors(store, name))


def is_sharded_folder(path: str | os.PathLike[str]) -> bool:
    store, name = split(path)
    head = retrying(store, lambda: shards.is_folder(store, name) and shards.head_of(store.inner(name)))
    if head and head != shards.HEAD:
        raise ValueError(f"{path} is a DeepSpeed checkpoint. Get its weights out with the zero_to_fp32.py in it.")
    return bool(head)


def open_sharded(path: str | os.PathLike[str], *, unpickle: bool) -> dict[str, Any]:
    """A verified folder's head, and under "state_dict" its weights, whose tensors are yet to be read."""
    from lightning_ckpt_hooks.storage.formats.dcp_read import ShardReader  # Not every build of torch has it.

    store, name = split(path)
    head = load_spooled(Spool.named(store.inner(name), shards.HEAD), path, unpickle=unpickle)
    with _naming_refusal(path):
        return {**head, "state_dict": ShardReader(store.inner(name), unpickle=unpickle).weights()}


def load_mapped(path: str, *, unpickle: bool) -> Any:
    """A verified local file, of which only what is used is read."""
    with _naming_refusal(path), allowing_inert_types():
        return torch.load(path, map_location="cpu", weights_only=not unpickle, mmap=True)


def spool_of(path: str | os.PathLike[str]) -> Spool:
    return Spool.named(*_existing(path))


def load_spooled(spool: Spool, path: str | os.PathLike[str], *, unpickle: bool) -> Any:
    with _naming_refusal(path), allowing_inert_types():
        return torch.load(spool.stream(last_use=True), map_location="cpu", weights_only=not unpickle)


@contextmanager
def _naming_refusal(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise NeedsUnpickling(f"{path} cannot be loaded with `weights_only=True`. {refusal_in(error)}") from error


def _existing(path: str | os.PathLike[str]) -> tuple[Store, str]:
    store, name = split(path)
    stat = retrying(store, lambda: store.stat(name))
    if stat is None:
        raise FileNotFoundError(f"There is no file {path}.")
    if stat.is_folder:
        raise IsADirectoryError(f"{path} is a folder, not a file of weights.")
    return store, name


def _read_safetensors(store: Store, name: str) -> Any:
    with store.open(name) as stream:
        note = (read_description(stream, name) or {}).get(left_out.NOTE, {})
        stream.seek(0)
        is_local = isinstance(store, LocalStore)
        weights = safetensors.torch.load_file(store.path(name)) if is_local else safetensors.torch.load(stream.read())
    return left_out.weights_without(weights, note)


def state_dict_in(content: Any, source: str) -> dict[str, Any]:
    """With a `LeftOut` for each frozen parameter that the file lacks."""
    if isinstance(content, Mapping):
        lacking = {key: left_out.LeftOut(digest) for key, digest in left_out.note_in(content).items()}
        for key in "state_dict", "model":
            if isinstance(content.get(key), Mapping):
                return {**lacking, **content[key]}
        if lacking or any(torch.is_tensor(value) for value in content.values()):
            return {**lacking, **content}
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
