"""Write shards with `torch.distributed.checkpoint`, step by step, so that the caller controls all communication.

torch's `save` runs collectives, and keeps neither checksums nor the error of a failed write.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItemType

from lightning_ckpt_hooks.filesystems.durable import creating
from lightning_ckpt_hooks.formats.footer import ChecksumWriter
from lightning_ckpt_hooks.formats.shards import Checksums


@dataclass(frozen=True)
class Share:
    """What one rank holds of a checkpoint."""

    plan: SavePlan
    values: list[Any]
    """For each item of the plan, a local tensor or a plain value."""
    paths: dict[str, tuple[Any, ...]]
    """For each flat name, the keys that lead to it."""

    def local_values(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """This rank's values, each with its path in the checkpoint."""
        return zip((self.paths[item.index.fqn] for item in self.plan.items), self.values, strict=True)

    def plan_without(self, is_left_out: Callable[[tuple[Any, ...]], bool]) -> SavePlan:
        paths = {name: path for name, path in self.paths.items() if not is_left_out(path)}
        return SavePlan([item for item in self.plan.items if item.index.fqn in paths], planner_data=paths)

    def write(self, folder: str, plan: SavePlan) -> tuple[list[Any], Checksums]:
        """`plan` is this rank's part of the global plan."""
        planner = _Planner({item.index: value for item, value in zip(self.plan.items, self.values, strict=True)})
        writer, files = _writer(folder)
        with files.own_error_first():
            return writer.write_data(plan, planner).wait(), files.checksums


class Shares:
    """Makes a rank's share of each checkpoint. Working out a plan takes longer than copying its tensors."""

    def __init__(self) -> None:
        self._known: tuple[list[Any], SavePlan] | None = None

    def of(self, state: dict[str, Any]) -> Share:
        planner = DefaultSavePlanner()
        planner.set_up_planner(state, is_coordinator=False)
        layout = [(name, *_layout(value)) for name, value in planner.state_dict.items()]
        if self._known is None or self._known[0] != layout:
            self._known = layout, planner.create_local_plan()
        plan = self._known[1]
        with torch.no_grad():
            values = [planner.lookup_object(item.index) for item in plan.items]
        return Share(plan, values, planner.mappings)


def _layout(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, torch.Tensor):
        return ()
    if type(value) is torch.Tensor:
        return value.shape, value.dtype
    if hasattr(value, "placements"):  # A DTensor.
        return value.shape, value.dtype, value.placements, value.device_mesh  # type: ignore[attr-defined]
    return (object(),)  # Never equal, so the plan is not reused.


class GlobalPlan:
    """On rank 0: who writes what."""

    def __init__(self, local_plans: list[SavePlan]) -> None:
        # As under DDP, a buffer that differs between the ranks is saved as rank 0 has it.
        first = {item.index for item in local_plans[0].items if item.type != WriteItemType.SHARD}
        others = [replace(plan, items=[i for i in plan.items if i.index not in first]) for plan in local_plans[1:]]
        plans, self._metadata = DefaultSavePlanner().create_global_plan([local_plans[0], *others])
        self.plans = _writer("")[0].prepare_global_plan([replace(plan, planner_data=None) for plan in plans])

    def finish(self, folder: str, written: list[tuple[list[Any], Checksums]]) -> Checksums:
        """From what each rank's `write` has returned, write the index. Returns the checksums of all files."""
        writer, files = _writer(folder)
        writer.finish(self._metadata, [results for results, _ in written])
        return {name: each for _, own in written for name, each in own.items()} | files.checksums


class _Planner(DefaultSavePlanner):
    def __init__(self, values: dict[Any, Any]) -> None:
        super().__init__()
        self._values = values

    def lookup_object(self, index: Any) -> Any:
        value = self._values[index]
        if type(value) is not torch.Tensor or not (value.is_cpu and value.is_contiguous() and value.numel()):
            return value
        # The writer would keep a copy of each tensor whose storage is larger, as that of a padded shard is.
        start = int(value.storage_offset()) * value.element_size()
        storage = value.untyped_storage()[start : start + value.nbytes]
        return value.new_empty(0).set_(storage, 0, value.shape, value.stride())


def _writer(folder: str) -> tuple[FileSystemWriter, "_Files"]:
    # Copying ahead would start a stream on GPU 0, whichever this rank's is.
    writer, files = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0), _Files()
    writer.fs = files
    return writer, files


class _Files(FileSystem):
    """Syncs each file, and notes its checksum. The whole folder is unpublished, so no file needs a temporary name."""

    def __init__(self) -> None:
        self.checksums: Checksums = {}
        self._streams: list[_Stream] = []

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        path = os.fspath(path).removesuffix(".tmp")
        with creating(path) as file:
            self._streams.append(stream := _Stream(file))
            yield stream
            stream.send_pending()
            self.checksums[os.path.basename(path)] = [stream.tell(), stream.crc]

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        """Nothing to do: `create_stream` has dropped the ".tmp" suffix."""

    @contextmanager
    def own_error_first(self) -> Iterator[None]:
        try:
            yield
        finally:
            if error := next((each.error for each in self._streams if each.error), None):
                raise error from None


class _Stream(ChecksumWriter):
    """For torch's own zip writer, which also writes when it is collected: after an error, or in a forked worker."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._process = os.getpid()
        self.error: Exception | None = None
        """The file's own error, which that writer hides behind one of its own."""

    def _send(self, data: bytearray | memoryview) -> None:
        if self.error is None and os.getpid() == self._process:
            try:
                super()._send(data)
            except Exception as error:
                self.error = error
                raise

    def flush(self) -> None:
        """torch asks for this method."""

    def close(self) -> None:
        """`_Files.create_stream` closes the file."""
