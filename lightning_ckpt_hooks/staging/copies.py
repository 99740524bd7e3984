"""The copies that fill the buffers of a snapshot. From a GPU they are only started, and the host goes on."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_ckpt_hooks.staging.blocks import Block
from lightning_ckpt_hooks.threads import helped_by

Pair = tuple[Tensor, Tensor]
"""A target on the host, and its source."""
_PARALLEL_ELEMENTS = 32768
"""torch copies a smaller tensor on one core."""
_WORTH_A_THREAD = 4 << 20
Events = dict[torch.device, Any]
"""For each GPU, an event on its training stream."""


class Copies:
    """Holds the blocks until `wait` returns, so that they stay pinned."""

    def __init__(self, pairs: list[Pair], blocks: list[Block]) -> None:
        self._pairs, self._blocks = pairs, blocks
        self._on_side_streams: list[Pair] = []
        """Keeps the sources alive: torch would reuse their memory on the training stream while they are copied."""
        self.events: Events = {}
        """For each GPU, an event that follows its copies."""

    @property
    def sources(self) -> list[Tensor]:
        """Until `start`."""
        return [source for _, source in self._pairs]

    def start(self, after: Events | None = None) -> None:
        """Start the copies on the current streams, or with `after`, on side streams that wait for those events."""
        groups: dict[torch.device, list[Pair]] = defaultdict(list)
        for pair in self._pairs:
            groups[pair[1].device].append(pair)
        self._pairs = []
        with torch.inference_mode(False), torch.no_grad():
            for device, pairs in groups.items():
                if device.type != "cpu":
                    self._start_on_gpu(device, pairs, after[device] if after else None)
                elif after is None:
                    _copy_on_all_cores(pairs)
                else:
                    _copy(pairs)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """`start`, beside a block that changes no source. A GPU copies by itself, and for the CPU a thread does."""
        sizes = accumulate(source.nbytes for _, source in self._pairs)
        if torch.cuda.is_initialized() or not any(size > _WORTH_A_THREAD for size in sizes):
            self.start()
            yield
            return
        has_begun, pairs, self._pairs = threading.Event(), self._pairs, []
        quarter = len(pairs) // 4
        # Few, since the thread has to win the GIL back after each. This one helps with what is left after the block.
        batches = iter([pairs[2 * quarter :], pairs[quarter : 2 * quarter], pairs[:quarter]])

        def copy() -> None:
            with torch.inference_mode(False), torch.no_grad():
                has_begun.set()
                for batch in batches:
                    _copy_on_all_cores(batch)

        with helped_by(copy, 1):
            has_begun.wait()  # Or the block would keep the GIL from it.
            yield
            copy()

    def wait(self) -> None:
        """Call this before the snapshot's tensors are read."""
        for gpu, event in self.events.items():
            with torch.cuda.device(gpu):  # A new thread is on GPU 0, and would open a context there.
                event.synchronize()
        self._on_side_streams, self._blocks = [], []

    def _start_on_gpu(self, gpu: torch.device, pairs: list[Pair], after: Any) -> None:
        for block in self._blocks:
            block.pin(gpu)
        with torch.cuda.device(gpu):
            stream = torch.cuda.current_stream(gpu) if after is None else _side_stream(gpu)
            if after is not None:
                stream.wait_event(after)
                self._on_side_streams += pairs
            with torch.cuda.stream(stream):
                _copy(pairs)
            self.events[gpu] = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            self.events[gpu].record(stream)


@cache
def _side_stream(gpu: torch.device) -> Any:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def _copy(pairs: list[Pair]) -> None:
    """A list at a time, which lets go of the GIL once and not once for each tensor."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources, non_blocking=True)


def _copy_on_all_cores(pairs: list[Pair]) -> None:
    small = [pair for pair in pairs if pair[1].numel() < _PARALLEL_ELEMENTS] if torch.get_num_threads() > 1 else []
    threads = min(torch.get_num_threads(), 1 + len(small) // 512, 8)
    if threads == 1:
        return _copy(pairs)
    _copy([pair for pair in pairs if pair[1].numel() >= _PARALLEL_ELEMENTS])
    shares = [small[share::threads] for share in range(threads)]
    with helped_by(torch.no_grad()(lambda: _copy(shares.pop())), threads - 1):
        return _copy(shares.pop())
