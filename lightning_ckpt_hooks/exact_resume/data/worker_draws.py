"""Whether DataLoader workers draw random numbers, which a resumed run cannot repeat."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.loader_parts import with_fields
from lightning_ckpt_hooks.torch_state.random_state import RandomState

_WATCHED_BATCHES = 64


class WorkerDraws:
    """Finds out whether workers draw random numbers, from the first batches that each loads anyway."""

    def __init__(self) -> None:
        self._seen: torch.Tensor | None = None
        self._before, self._batches = "", 0
        self._init: Callable[[int], None] | None = None

    @property
    def seen(self) -> bool:
        return self._seen is not None and bool(self._seen)

    @contextmanager
    def watching(self, loader: Any, matters: bool) -> Iterator[None]:
        fields = {}
        if matters and isinstance(loader, DataLoader) and loader.num_workers:
            self._seen = torch.zeros((), device="cpu").share_memory_()
            self._init, self._collate = loader.worker_init_fn, loader.collate_fn
            fields = {"worker_init_fn": self.start_worker, "collate_fn": self.collate}
        with with_fields(loader, fields):
            yield

    def start_worker(self, worker_id: int) -> None:
        if self._init:
            self._init(worker_id)
        self._before = _worker_state()

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        self._batches += 1
        if self._batches <= _WATCHED_BATCHES and self._seen is not None and self._before != _worker_state():
            self._seen.fill_(1)
        return batch


def _worker_state() -> str:
    info = get_worker_info()
    return random_state.encode(RandomState(torch.device("cpu"), [info.dataset] if info else []).get())
