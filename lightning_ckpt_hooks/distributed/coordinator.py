"""Tasks that rank 0 sends to all ranks. They use their own process group, so any thread may run them."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt_hooks.distributed.ranks import portable, side_group

Job = Callable[[Any], Any]
"""Runs on one rank, with the task that rank 0 sent."""
Each = Callable[[list[Any]], list[Any]]
"""Takes one task per rank and returns the results. If one fails, raises after all ranks have finished."""


class Workers:
    """Rank 0 coordinates while the others serve, one such round at a time.

    Messages are point-to-point: in a collective, the death of one rank would leave others waiting.
    """

    def __init__(self, size: int, purpose: str, timeout: timedelta | None) -> None:
        """All ranks make this at the same point."""
        self.size = size
        if size > 1:
            self._group = side_group(purpose, timeout)

    def serve(self, job: Job) -> None:
        """Run rank 0's tasks until it dismisses this rank or dies."""
        with suppress(RankLost):
            while message := self._receive(0):
                try:
                    outcome: tuple[Any, Exception | None] = job(*message), None
                except Exception as error:
                    outcome = None, portable(error)
                self._send(0, outcome)

    @contextmanager
    def coordinating(self, job: Job) -> Iterator[Each]:
        try:
            yield lambda tasks: self._each(job, tasks)
        finally:
            self.dismiss()

    def dismiss(self) -> None:
        for rank in range(1, self.size):
            with suppress(RankLost):
                self._send(rank, ())

    def _each(self, job: Job, tasks: list[Any]) -> list[Any]:
        outcomes: dict[int, tuple[Any, BaseException | None]] = {}
        for rank in range(1, self.size):
            try:
                self._send(rank, (tasks[rank],))
            except RankLost as error:
                outcomes[rank] = None, error
        try:
            outcomes[0] = job(tasks[0]), None
        except BaseException as error:
            outcomes[0] = None, error
        for rank in sorted(set(range(self.size)) - outcomes.keys()):
            try:
                outcomes[rank] = self._receive(rank)
            except RankLost as error:
                outcomes[rank] = None, error
        for rank, (_, failure) in sorted(outcomes.items()):
            if failure is not None:
                if isinstance(failure, OSError) and failure.strerror:
                    failure.strerror += f" (on rank {rank})"
                raise failure
        return [outcomes[rank][0] for rank in range(self.size)]

    def _send(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with _talking_to(rank):
            dist.send(torch.tensor([len(data)], device="cpu"), rank, self._group)
            dist.send(data, rank, self._group)

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        with _talking_to(rank):
            dist.recv(size, rank, self._group)
            data = bytearray(int(size))
            dist.recv(torch.frombuffer(data, dtype=torch.uint8), rank, self._group)
        return pickle.loads(data)


class RankLost(RuntimeError):
    pass


@contextmanager
def _talking_to(rank: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # ValueError: the process groups have been destroyed.
        raise RankLost(f"rank {rank} is gone, or does not answer ({error})") from None
