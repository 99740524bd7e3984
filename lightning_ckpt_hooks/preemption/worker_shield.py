"""SLURM signals every process of a job, and a dead DataLoader worker would crash its rank before the save."""

import os
import signal
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader


class WorkerShield:
    """Workers that start from now on ignore some signals, until this is closed."""

    def __init__(self, numbers: set[signal.Signals]) -> None:
        self._numbers = numbers
        self._fitting = torch.ones((), device="cpu")
        self._loaders: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    def cover(self, loaders: Iterable[Any]) -> None:
        for loader in loaders:
            if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, _Shield):
                loader.worker_init_fn = _Shield(self._numbers, self._fitting.share_memory_(), loader.worker_init_fn)
                self._loaders.add(loader)

    def close(self) -> None:
        self._fitting.data.fill_(0)
        for loader in self._loaders:
            if isinstance(loader.worker_init_fn, _Shield):
                loader.worker_init_fn = loader.worker_init_fn.inner


class _Shield:
    """A `worker_init_fn` after which the worker ignores these signals, while `fitting` is set and its rank lives."""

    def __init__(
        self, numbers: set[signal.Signals], fitting: torch.Tensor, inner: Callable[[int], None] | None
    ) -> None:
        self.numbers, self.fitting, self.inner = numbers, fitting, inner

    def __call__(self, worker_id: int) -> None:
        self._parent = os.getppid()
        for number in self.numbers:
            signal.signal(number, self._handle)
        if self.inner:
            self.inner(worker_id)

    def _handle(self, number: int, frame: Any) -> None:
        # Python ends its leftover workers this way, and waits for them.
        if not self.fitting or os.getppid() != self._parent:
            os._exit(0)
