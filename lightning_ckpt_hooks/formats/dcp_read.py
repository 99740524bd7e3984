"""Read weights from a sharded folder with `torch.distributed.checkpoint`, in one process and running no code."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict  # The inverse of what its planner does.
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.reader import Reader
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.inert_types import allowing_inert_types
from lightning_ckpt_hooks.formats.shards import INDEX
from lightning_ckpt_hooks.formats.skim import Inert
from lightning_ckpt_hooks.formats.unread import Unread

_SECTIONS = "state_dict", "model"
"""Where ModelParallelStrategy and FSDPStrategy keep the weights."""
_INDEX_TYPES = {
    "torch.distributed.checkpoint.metadata": """
        Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata
        TensorProperties _MEM_FORMAT_ENCODING
    """,
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


class ShardReader:
    def __init__(self, folder: Store, *, unpickle: bool) -> None:
        self._folder, self._unpickle = folder, unpickle
        self._index = retrying(folder, self._read_index)

    def weights(self) -> dict[str, Any]:
        """The state dict, with an `Unread` for each of its tensors."""
        paths = {name: path[1:] for name, path in self._index.planner_data.items() if path[0] in _SECTIONS}
        flat: dict[str, Any] = dict.fromkeys(paths)
        for name, path in paths.items():
            if isinstance(stored := self._index.state_dict_metadata[name], TensorStorageMetadata):
                tensor = Unread(stored.size, stored.properties.dtype, partial(self._fill, name))
                flat[name] = tensor if len(path) == 1 else tensor.whole()  # A layer's extra state may be nested.
        flat |= self._read({name: None for name, value in flat.items() if value is None})
        return unflatten_state_dict(flat, paths)

    def _fill(self, name: str, target: torch.Tensor) -> None:
        self._read({name: target})

    def _read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors, and replaces the other values."""
        planner, reader = _Planner(self._unpickle), FileSystemReader("")
        reader.fs = _Files(self._folder)
        reader.set_up_storage_reader(self._index, True)
        planner.set_up_planner(targets, self._index, True)
        with torch.no_grad():
            retrying(self._folder, lambda: reader.read_data(planner.create_local_plan(), planner).wait())
        return planner.state_dict

    def _read_index(self) -> Any:
        with self._folder.open(INDEX) as stream:
            return _IndexUnpickler(io.BytesIO(stream.read())).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_known = is_dtype or name in _INDEX_TYPES.get(module, "").split()
        return super().find_class(module, name) if is_known else Inert


class _Planner(DefaultLoadPlanner):
    def __init__(self, unpickle: bool) -> None:
        super().__init__(flatten_state_dict=False)
        self._unpickle = unpickle

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        with allowing_inert_types():
            self.state_dict[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=not self._unpickle)


class _Files(FileSystem):
    def __init__(self, folder: Store) -> None:
        self._folder = folder

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        with self._folder.open(os.path.basename(path)) as stream:
            yield Reader(stream)
