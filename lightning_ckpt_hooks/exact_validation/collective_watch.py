"""See the collectives that any code starts, and turn ranks that disagree on one into an error and not a hang."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt_hooks.distributed.ranks import side_group

_COMPARED_ARGUMENT = {
    **dict.fromkeys(("allreduce", "reduce", "broadcast", "allgather", "all_gather_single", "_allgather_base"), 0),
    **dict.fromkeys(("gather", "reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), 1),
    **dict.fromkeys(("barrier", "scatter", "alltoall", "alltoall_base", "all_to_all_single"), None),
}
"""The methods of a process group in any torch version, and which argument has one size on all ranks."""
_NAMES = "no further collective", *_COMPARED_ARGUMENT


class RanksDisagree(RuntimeError):
    pass


class CollectiveWatch:
    """All ranks must make this, and enter `watching`, together."""

    def __init__(self, timeout: timedelta | None, on_seen: Callable[[str, int], None]) -> None:
        """`on_seen` gets the name of the process group's method, and the size of this rank's part."""
        self._on_seen = on_seen
        self.compares = False
        self._group = side_group("watch", timeout)

    def compare(self, is_on: bool) -> None:
        """All ranks call this together. While on, each watched collective costs one small extra collective."""
        self.compares = is_on

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The class is patched, because callers hold references of their own to the functions of `dist`."""
        own = vars(dist.ProcessGroup)
        originals = {name: own[name] for name in _COMPARED_ARGUMENT if name in own}
        for name, original in originals.items():
            setattr(dist.ProcessGroup, name, self._watched(name, original, threading.get_ident()))
        try:
            yield
        finally:
            for name, original in originals.items():
                setattr(dist.ProcessGroup, name, original)
        if self.compares:
            self._compare(_NAMES[0], 0)

    def _watched(self, name: str, original: Any, thread: int) -> Callable[..., Any]:
        place = _COMPARED_ARGUMENT[name]

        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group is not self._group and threading.get_ident() == thread:
                size = _size(args[place]) if place is not None and place < len(args) else 0
                self._on_seen(name, size)
                if self.compares and group.size() == dist.get_world_size():
                    self._compare(name, size)
            return original.__get__(group)(*args, **kwargs)

        return method

    def _compare(self, name: str, size: int) -> None:
        rows = torch.empty(dist.get_world_size(), 2, dtype=torch.int64, device="cpu")
        dist.all_gather(list(rows), rows.new_tensor([_NAMES.index(name), size]), group=self._group)
        calls = [_NAMES[index] + f" of {size} values" * bool(size) for index, size in rows.tolist()]
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise RanksDisagree(f"rank 0 starts {calls[0]}, and rank {rank} {call}")


def _size(tensors: Any) -> int:
    return sum(map(_size, tensors)) if isinstance(tensors, list | tuple) else int(tensors.numel())
