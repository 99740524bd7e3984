"""Read weights from the files that people have."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import left_out, pretrained, shards, tensors_only
from lightning_ckpt_hooks.formats.examine import (
    NeedsUnpickling,
    read_description,
    require_intact,
    verify,
)
from lightning_ckpt_hooks.formats.in_memory import InMemoryFile
from lightning_ckpt_hooks.formats.inert_types import allowing_inert_types, refusal_in
from lightning_ckpt_hooks.formats.kinds import Kind, kind_in, kind_of
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.formats.unread import Unread
from lightning_ckpt_hooks.messages import listed


def load(path: str | os.PathLike[str], *, unpickle: bool = False) -> Any:
    """Verify a file or a folder, and load it onto the CPU. Only with `unpickle` can that run code.

    Of a sharded folder, this leaves the optimizers out.
    """
    if is_sharded_folder(path):
        require_intact(*split(path), verify)
        return _read_whole(open_sharded(path, unpickle=unpickle))
    store, name = _existing(path)
    return _with_shards(_load_file(store, name, unpickle), store.path(name), unpickle)


def load_tensors(path: str) -> Any:
    """For what `load` has refused with NeedsUnpickling. An `Inert` stands for each object of another class."""
    if not is_sharded_folder(path):
        return tensors_only.load(read_into_memory(path).stream(last_use=True))
    store, name = split(path)
    head = tensors_only.load(InMemoryFile.named(store.inner(name), shards.HEAD).stream())
    return _read_whole({**head, "state_dict": _unread_weights(path, unpickle=False)})


def is_read_in_place(path: str) -> bool:
    """Whether `load` does better than `load_from_memory`: for a folder, and for a local file that can be mapped."""
    store, name = split(path)
    return retrying(store, lambda: shards.is_folder(store, name)) or _is_mapped(store, name)


def is_sharded_folder(path: str | os.PathLike[str]) -> bool:
    store, name = split(path)
    head = retrying(store, lambda: shards.is_folder(store, name) and shards.head_of(store.inner(name)))
    if head and head not in (shards.HEAD, shards.EXPORT_HEAD):
        raise ValueError(f"{path} is a DeepSpeed checkpoint. Get its weights out with the zero_to_fp32.py in it.")
    return head == shards.HEAD


def open_sharded(path: str | os.PathLike[str], *, unpickle: bool) -> dict[str, Any]:
    """A verified folder's head, and under "state_dict" its weights, whose tensors are yet to be read."""
    store, name = split(path)
    head = load_from_memory(InMemoryFile.named(store.inner(name), shards.HEAD), path, unpickle=unpickle)
    return {**head, "state_dict": _unread_weights(path, unpickle=unpickle)}


def _unread_weights(path: str | os.PathLike[str], *, unpickle: bool) -> dict[str, Any]:
    from lightning_ckpt_hooks.formats.dcp_read import ShardReader  # Not every build of torch has it.

    store, name = split(path)
    with _naming_refusal(path):
        return ShardReader(store.inner(name), unpickle=unpickle).weights()


def _read_whole(checkpoint: dict[str, Any]) -> dict[str, Any]:
    weights = checkpoint["state_dict"].items()
    return {**checkpoint, "state_dict": {k: v.whole() if isinstance(v, Unread) else v for k, v in weights}}


def load_mapped(path: str, *, unpickle: bool) -> Any:
    """A verified local file, of which only what is used is read."""
    with _naming_refusal(path), allowing_inert_types():
        return torch.load(path, map_location="cpu", weights_only=not unpickle, mmap=True)


def read_into_memory(path: str | os.PathLike[str]) -> InMemoryFile:
    return InMemoryFile.named(*_existing(path))


def load_from_memory(file: InMemoryFile, path: str | os.PathLike[str], *, unpickle: bool) -> Any:
    return _with_shards(_parse(file, path, unpickle), path, unpickle)


class _Index(NamedTuple):
    names: dict[str, str]


def _with_shards(content: Any, path: str | os.PathLike[str], unpickle: bool) -> Any:
    if not isinstance(content, _Index):
        return content
    store = split(path)[0]
    weights: dict[str, Any] = {}
    for name in pretrained.shards_beside(os.fspath(path), store, content.names):
        weights |= find_weights(_load_file(store, name, unpickle), store.path(name)).weights
    if missing := [key for key in content.names if key not in weights]:
        raise ValueError(f"{path} lists weights that its shards lack: {listed(missing, limit=3)}.")
    return weights


def _is_mapped(store: Store, name: str) -> bool:
    return isinstance(store, LocalStore) and store.is_file(name) and kind_in(store, name) is Kind.SAFETENSORS


def _load_file(store: Store, name: str, unpickle: bool) -> Any:
    if not _is_mapped(store, name):
        return _parse(InMemoryFile.named(store, name), store.path(name), unpickle)
    require_intact(store, name, verify)
    with store.open(name) as stream:
        return _with_note(stream, lambda: safetensors.torch.load_file(store.path(name)))


def _parse(file: InMemoryFile, path: str | os.PathLike[str], unpickle: bool) -> Any:
    kind = kind_of(file.stream())
    if kind is Kind.INDEX:
        return _Index(pretrained.weight_map(file.stream()))
    if kind is Kind.SAFETENSORS:
        return _with_note(file.stream(), lambda: safetensors.torch.load(file.take_bytes()))
    with _naming_refusal(path), allowing_inert_types():
        return torch.load(file.stream(last_use=True), map_location="cpu", weights_only=not unpickle)


def _with_note(stream: IO[bytes], read_safetensors: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    note = (read_description(stream) or {}).get(left_out.NOTE, {})
    return left_out.weights_without(read_safetensors(), note)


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
    if not stat.is_folder:
        return store, name
    if inner := retrying(store, lambda: pretrained.weights_file(store.inner(name))):
        return split(inner)
    raise IsADirectoryError(
        f"{path} is a folder, and neither a sharded checkpoint nor a Hugging Face model's. Name a file in it."
    )
