"""The copies that fill one snapshot: some at once, and the others beside the training that goes on.

On a GPU, "at once" is the training stream and "beside" is a side stream. On the CPU they are the training thread
and the writer.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_ckpt_hooks.storage.staging.blocks import Block

Pair = tuple[Tensor, Tensor]
"""A target on the host, and its source."""
_PARALLEL_ELEMENTS = 32768
"""torch copies a smaller tensor on one core."""


class Copies:
    """It holds each source by one reference, until its copy is done. It also keeps the blocks pinned that long."""

    def __init__(self, pairs: list[Pair], blocks: list[Block]) -> None:
        self._pairs, self._blocks = pairs, blocks
        self._deferred_on_cpu: list[Pair] = []
        self._in_flight: list[Pair] = []
        self._events: dict[torch.device, tuple[Any, Any]] = {}
        """For each GPU, its training stream, and an event that follows all its copies."""
        self._lock, self._process = threading.RLock(), os.getpid()

    def start(self, deferred: Container[int] = ()) -> bool:
        """Call `fence` before the sources with the `deferred` ids change. Returns whether there are any."""
        groups: dict[torch.device, tuple[list[Pair], list[Pair]]] = defaultdict(lambda: ([], []))
        for pair in self._pairs:
            groups[pair[1].device][id(pair[1]) in deferred].append(pair)
        self._pairs = []
        with torch.inference_mode(False), torch.no_grad():
            for device, (now, later) in groups.items():
                if device.type == "cpu":
                    _copy_on_all_cores(now)
                    self._deferred_on_cpu = later
                else:
                    self._start_on_gpu(device, now, later)
        return any(later for _, later in groups.values())

    def fence(self) -> None:
        """What the calling thread does next comes after the copies. The host waits for no GPU."""
        if os.getpid() != self._process:  # A forked worker has sources of its own, and no writer.
            return
        self._copy_deferred_on_cpu()
        for gpu, (training, event) in self._events.items():
            for stream in {training, torch.cuda.current_stream(gpu)}:
                stream.wait_event(event)

    def wait(self) -> None:
        """Call this before the snapshot's tensors are read."""
        self._copy_deferred_on_cpu()
        for gpu, (_, event) in self._events.items():
            with torch.cuda.device(gpu):  # A new thread is on GPU 0, and would open a context there.
                event.synchronize()
        self._in_flight, self._blocks = [], []

    def _copy_deferred_on_cpu(self) -> None:
        """By whichever thread comes first."""
        with self._lock:
            _copy(self._deferred_on_cpu)
            self._deferred_on_cpu = []

    def _start_on_gpu(self, gpu: torch.device, now: list[Pair], later: list[Pair]) -> None:
        for block in self._blocks:
            block.pin(gpu)
        training = last = torch.cuda.current_stream(gpu)
        _copy(now)  # Their memory can be reused only by later work on the same stream.
        if later:
            last = _side_stream(gpu)
            last.wait_stream(training)
            self._in_flight += later
            with torch.cuda.stream(last):
                _copy(later)
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(last)
        self._events[gpu] = training, event


@cache
def _side_stream(gpu: torch.device) -> Any:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def _copy(pairs: list[Pair]) -> None:
    """A list at a time, which lets go of the GIL once and not once for each tensor."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources, non_blocking=True)


def _copy_on_all_cores(pairs: list[Pair]) -> None:
    small = [pair for pair in pairs if pair[1].numel() < _PARALLEL_ELEMENTS]
    threads = min(torch.get_num_threads(), 1 + len(small) // 512, 8)
    if threads == 1:
        return _copy(pairs)
    _copy([pair for pair in pairs if pair[1].numel() >= _PARALLEL_ELEMENTS])
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_copy, (small[share::threads] for share in range(threads))))
    return None
