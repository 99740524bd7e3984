"""Host memory for snapshots: a few large blocks, made once and used again and again."""

import threading
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lightning_ckpt_hooks.messages import as_size, warn
from lightning_ckpt_hooks.staging.blocks import Block, Buffer, Key, aligned

_SLACK = 0.02
"""The fraction of the snapshot's size added to a new block, so that slight growth needs no further block."""
_LEAST_SLACK = 1 << 20
_WASTE = 0.08
"""With more than this in gaps, the blocks are replaced by one."""


class Place(NamedTuple):
    """Where a tensor has been copied to."""

    block: Block
    start: int
    end: int
    key: Key
    buffer: Buffer
    view: torch.Tensor


class Pool:
    """Holds little more than the largest snapshot so far, so that a smaller one in between frees nothing."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.lacking = 0
        """The bytes that `lend` has refused since `rewind`."""
        self.places: dict[Any, Place] = {}
        """What earlier snapshots have learnt, by a tensor's address and layout."""
        self._largest = 0
        self._kept: list[int] = []
        self._warming: threading.Thread | None = None
        self._stop, self._pin_warning = threading.Event(), _PinWarning()

    @property
    def _size(self) -> int:
        return sum(block.size for block in self.blocks)

    def warm_up(self, size: int, gpu: torch.device | None) -> None:
        """In the background, get ready for a snapshot of this size."""
        if size <= self._size or (self._warming and self._warming.is_alive()):
            return
        with suppress(MemoryError, RuntimeError):  # The save itself will say so, if there is still no memory by then.
            block, self._stop = self._add(size - self._size, size), threading.Event()
            thread = threading.Thread(target=_warm, args=(block, gpu, self._stop), name="ckpt-hooks-buffers")
            thread.start()
            self._warming = thread

    def stop_warming(self) -> None:
        self._stop.set()
        if self._warming:
            self._warming.join()
            self._warming = None

    def begin(self, *, take_back: bool) -> None:
        """Start a new snapshot, or without `take_back`, add to the last one."""
        self.stop_warming()
        if take_back and len(self.places) > 4 * sum(block.most_buffers for block in self.blocks):
            self.places.clear()  # Addresses keep changing.
        self._kept = [] if take_back else [block.used for block in self.blocks]

    def rewind(self) -> None:
        """Take back what was lent since `begin`."""
        self.lacking = 0
        for number, block in enumerate(self.blocks):
            block.take_back(keep=self._kept[number] if number < len(self._kept) else 0)

    def lend(self, size: int) -> Buffer | None:
        if not size:
            return Buffer(torch.empty(0, dtype=torch.uint8, device="cpu"))
        for block in self.blocks:
            if block.used + size <= block.size:
                self._lender = block
                return block.carve(size)
        self.lacking += aligned(size)
        return None

    def remember(self, signature: Any, key: Key, buffer: Buffer, view: torch.Tensor) -> None:
        """For the buffer that was lent last."""
        block = self._lender
        self.places[signature] = Place(block, block.used - aligned(key[1]), block.used, key, buffer, view)

    def grow(self) -> None:
        """Make room for what was refused. All that was lent since `begin` must be asked for again."""
        self.places.clear()
        vars(self).pop("_lender", None)
        needed = self.lacking + sum(block.used for block in self.blocks)
        self._largest = max(self._largest, needed)
        if self._size + self.lacking <= self._largest * (1 + _WASTE) + _LEAST_SLACK:
            self._add(self.lacking, needed)
            return
        self.blocks = [block for block, kept in zip(self.blocks, self._kept, strict=False) if kept]
        self._kept = [kept for kept in self._kept if kept]
        self._add(needed - sum(self._kept), needed)

    def _add(self, size: int, whole: int) -> Block:
        self.blocks.append(Block(aligned(size + max(int(whole * _SLACK), _LEAST_SLACK)), self._pin_warning))
        return self.blocks[-1]


class _PinWarning:
    def __init__(self) -> None:
        self._is_given = False

    def __call__(self, size: int) -> None:
        if not self._is_given:
            self._is_given = True
            warn(
                f"CUDA could not pin {as_size(size)} of host memory. Checkpoints are saved as usual, but each save "
                "stops training for longer. Give the job more memory, or raise its `ulimit -l`."
            )


def _warm(block: Block, gpu: torch.device | None, stop: threading.Event) -> None:
    block.touch(stop)  # First, since pinning would take the faults under a lock that kernel launches need.
    if gpu and not stop.is_set():
        block.pin(gpu)
