"""Small agreements between ranks, over a CPU group of our own so that no device waits."""

import os
import pickle
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_ckpt_hooks.distributed.pickling import dumps

T = TypeVar("T")
_BROADCAST_BYTES = 64 << 20

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather_rows(row: torch.Tensor) -> torch.Tensor:
    """Every rank's `row`, stacked on the CPU. One collective on the default group."""
    row = row.to(collective_device())
    rows = row.new_empty((dist.get_world_size(), *row.shape))
    dist.all_gather(list(rows), row)
    return rows.cpu()


def collective_device() -> torch.device:
    """Where the default group needs its tensors."""
    # `get_backend` says "undefined" where torch chose the backend itself. This gives "cpu:gloo,cuda:gloo".
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())


def side_group(purpose: str, timeout: timedelta | None) -> Any:
    """A gloo group of all ranks, made once for each purpose."""
    groups = _side_groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = _new_side_group(timeout)
    return groups[purpose]


def _new_side_group(timeout: timedelta | None) -> Any:
    try:
        group = dist.new_group(backend="gloo", timeout=timeout or dist.constants.default_pg_timeout)
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)  # gloo may connect only now.
    except RuntimeError as error:
        raise RuntimeError(
            "The ranks could not connect over gloo, which lightning-ckpt-hooks uses beside the training group. "
            "Set GLOO_SOCKET_IFNAME to a network interface on which they reach each other, such as eth0. "
            f"It is {os.environ.get('GLOO_SOCKET_IFNAME', 'not set')}, and gloo said: {error}"
        ) from error
    return group


class Ranks:
    """All ranks must make this, and call its methods, in the same order. One process needs no group."""

    def __init__(self, size: int, timeout: timedelta | None = None) -> None:
        self.size = size
        self.rank = dist.get_rank() if size > 1 else 0
        self.is_global_zero = self.rank == 0
        if size > 1:
            self._group = side_group("agreements", timeout)

    def propose(self, flags: Sequence[int]) -> Callable[[], list[int]]:
        """Start `highest` in the background. The function that this returns waits for the result."""
        if self.size == 1:
            return lambda: list(flags)
        tensor = torch.tensor(flags, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    def highest(self, flags: Sequence[int]) -> list[int]:
        return self.propose(flags)()

    def any(self, flag: bool) -> bool:
        return bool(self.highest([flag])[0])

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, dumps(value), group=self._group)
        return list(map(pickle.loads, values))

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Like `gather`, for large values: rank 0's own is not copied, and the other ranks get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_global_zero else []
        dist.gather_object(None if values else dumps(value), values or None, dst=0, group=self._group)
        return [value, *map(pickle.loads, values[1:])] if values else []

    def broadcast(self, value: T) -> T:
        if self.size == 1:
            return value
        box = [dumps(value) if self.is_global_zero else b""]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return value if self.is_global_zero else pickle.loads(box[0])

    def broadcast_into(self, memory: memoryview) -> None:
        """Rank 0's bytes, into memory of the same size on the others."""
        for start in range(0, len(memory), _BROADCAST_BYTES):
            part = torch.frombuffer(memory[start : start + _BROADCAST_BYTES], dtype=torch.uint8)
            dist.broadcast(part, src=0, group=self._group)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result, or raises its error."""
        return self._share(work if self.is_global_zero else None, lambda own: [self.broadcast(own)])[0]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on all ranks. Every rank gets all results, or raises if any failed."""
        return self._share(work, self.gather)

    def _share(self, work: Callable[[], T] | None, send: Callable[[Any], list[Any]]) -> list[T]:
        try:
            result = work() if work else None
        except Exception as error:
            send((None, portable(error)))
            raise
        outcomes = send((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]


def portable(error: Exception) -> Exception:
    """A copy that can be sent to another rank."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Another rank failed with {type(error).__name__}: {error}")
    return copy
