"""Write shards with `torch.distributed.checkpoint`, step by step, so that the caller controls all communication.

torch's `save` runs collectives, and keeps neither checksums nor the error of a failed write.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from lightning_ckpt_hooks.filesystems.durable import creating
from lightning_ckpt_hooks.formats.archive import NO_COMMENT, write_archive
from lightning_ckpt_hooks.formats.footer import ChecksumWriter
from lightning_ckpt_hooks.formats.shards import Checksums
from lightning_ckpt_hooks.staging.collector import without_collections

Written = tuple[list[int], Checksums]
"""Where each item ends in a rank's file, and that file's checksum."""


@dataclass(frozen=True)
class Share:
    """What one rank holds of a checkpoint."""

    items: list[WriteItem]
    values: list[Any]
    """For each item, a local tensor or a plain value."""
    paths: dict[str, tuple[Any, ...]]
    """For each flat name, the keys that lead to it."""

    def local_values(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """This rank's values, each with its path in the checkpoint."""
        return zip((self.paths[item.index.fqn] for item in self.items), self.values, strict=True)

    def without(self, is_left_out: Callable[[tuple[Any, ...]], bool]) -> "Share":
        paths = {name: path for name, path in self.paths.items() if not is_left_out(path)}
        kept = [place for place, item in enumerate(self.items) if item.index.fqn in paths]
        return Share([self.items[place] for place in kept], [self.values[place] for place in kept], paths)

    @without_collections()
    def plan(self) -> bytes:
        """Pickled, so that rank 0 can see at little cost that it is the last one again."""
        return pickle.dumps(SavePlan(self.items, planner_data=self.paths))

    def write(self, path: str, places: list[int]) -> Written:
        """Write the items at these places. As in torch, the file is a `torch.save` of each, one after the other."""
        files, ends = _Files(), []
        with files.create_stream(path, "wb") as stream:
            for place in places:
                value, is_tensor = self.values[place], self.items[place].type != WriteItemType.BYTE_IO
                write_archive(_alone(value) if is_tensor else value, stream)
                stream.write(NO_COMMENT)
                ends.append(stream.tell())
        return ends, files.checksums


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, and without the rest of its storage, which a padded shard has."""
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class Shares:
    """Makes a rank's share of each checkpoint. Working out a plan takes longer than copying its tensors."""

    def __init__(self) -> None:
        self._layout: list[Any] | None = None
        self._items: list[WriteItem] = []
        self._paths: dict[str, tuple[Any, ...]] = {}

    def of(self, state: dict[str, Any]) -> Share:
        planner = DefaultSavePlanner()
        planner.set_up_planner(state, is_coordinator=False)
        layout = [(planner.mappings[name], *_layout(value)) for name, value in planner.state_dict.items()]
        if layout != self._layout:
            self._layout, self._items, self._paths = layout, planner.create_local_plan().items, planner.mappings
        with torch.no_grad():
            values = [planner.lookup_object(item.index) for item in self._items]
        return Share(self._items, values, self._paths)


def _layout(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, torch.Tensor):
        return ()
    if type(value) is torch.Tensor:
        return value.shape, value.dtype
    if hasattr(value, "placements"):  # A DTensor.
        return value.shape, value.dtype, value.placements, value.device_mesh  # type: ignore[attr-defined]
    return (object(),)  # Never equal, so the plan is not reused.


class GlobalPlan:
    """On rank 0: who writes what. It serves for as long as the ranks' plans stay the same."""

    def __init__(self, pickled: list[bytes]) -> None:
        self.made_from = pickled
        own: list[SavePlan] = [pickle.loads(each) for each in pickled]
        places = [{item.index: place for place, item in enumerate(plan.items)} for plan in own]
        # As under DDP, a buffer that differs between the ranks is saved as rank 0 has it.
        first = {item.index for item in own[0].items if item.type != WriteItemType.SHARD}
        others = [replace(plan, items=[i for i in plan.items if i.index not in first]) for plan in own[1:]]
        plans, self._metadata = DefaultSavePlanner().create_global_plan([own[0], *others])
        self._indices = {f"__{rank}_0.distcp": [item.index for item in plan.items] for rank, plan in enumerate(plans)}
        self._places = [[places[rank][item.index] for item in plan.items] for rank, plan in enumerate(plans)]

    def tasks(self, folder: str) -> list[tuple[str, list[int]]]:
        """For each rank, the arguments of its `write`."""
        return [(os.path.join(folder, name), places) for name, places in zip(self._indices, self._places, strict=True)]

    def finish(self, folder: str, written: list[Written]) -> Checksums:
        """From what each rank's `write` has returned, write the index. Returns the checksums of all files."""
        results = [
            WriteResult(index, end - start, _StorageInfo(name, start, end - start))
            for (name, indices), (ends, _) in zip(self._indices.items(), written, strict=True)
            for index, (start, end) in zip(indices, pairwise([0, *ends]), strict=True)
        ]
        writer = FileSystemWriter(folder, sync_files=False)
        writer.fs = files = _Files()
        writer.finish(replace(self._metadata), [results])
        return {name: each for _, own in written for name, each in own.items()} | files.checksums


class _Files(FileSystem):
    """Syncs each file, and notes its checksum. The whole folder is unpublished, so no file needs a temporary name."""

    def __init__(self) -> None:
        self.checksums: Checksums = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        path = os.fspath(path).removesuffix(".tmp")
        with creating(path) as file:
            yield (stream := ChecksumWriter(file))
            stream.send_pending()
            self.checksums[os.path.basename(path)] = [stream.tell(), stream.crc]

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        """Nothing to do: `create_stream` has dropped the ".tmp" suffix."""
