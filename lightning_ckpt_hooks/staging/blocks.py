"""One large mapping of host memory, and the buffers that are carved from it."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lightning_ckpt_hooks.memory import map_memory

_ALIGNMENT = 64
_TOUCH_BYTES = 16 << 20
Key = tuple[int, int]
"""A storage's address and size. The host and all GPUs share one address space."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Buffer:
    """Host memory for one storage."""

    __slots__ = ("_layout", "_view", "storage")

    def __init__(self, memory: Tensor) -> None:
        self.storage, self._view = memory.untyped_storage(), memory
        self._layout: tuple[object, ...] = ()

    @property
    def key(self) -> Key:
        return self.storage.data_ptr(), self.storage.nbytes()

    def as_tensor(self, like: Tensor) -> Tensor:
        layout = (like.dtype, like.storage_offset(), like.shape, like.stride())
        if layout != self._layout:
            self._view = torch.empty(0, dtype=like.dtype, device="cpu").set_(self.storage, *layout[1:])  # type: ignore[call-overload]
            self._layout = layout
        return self._view


class Block:
    def __init__(self, size: int, on_unpinned: Callable[[int], None]) -> None:
        self.size, self.used, self._on_unpinned = size, 0, on_unpinned
        self._memory = map_memory(size)
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._buffers: dict[tuple[int, int], Buffer] = {}
        self._count = self._most = 0
        self._pin_tried = False

    @property
    def most_buffers(self) -> int:
        return max(self._most, self._count)

    def take_back(self, *, keep: int) -> None:
        self._most = self.most_buffers
        if len(self._buffers) > 4 * self._most:  # Sizes keep changing.
            self._buffers.clear()
        self.used, self._count = keep, 0

    def carve(self, size: int) -> Buffer:
        """The same offset and size give the same `Buffer`, so its tensors need not be rebuilt."""
        place = self.used, size
        if (buffer := self._buffers.get(place)) is None:
            memory = torch.frombuffer(self._memory, dtype=torch.uint8, offset=self.used, count=size)
            buffer = self._buffers[place] = Buffer(memory)
        self.used += aligned(size)
        self._count += 1
        return buffer

    def carve_again(self, start: int, end: int) -> bool:
        """Whether this range is the next one, which is then taken."""
        if self.used != start:
            return False
        self.used = end
        self._count += 1
        return True

    def touch(self, stop: threading.Event) -> None:
        """Take the page faults now. This overwrites the content."""
        for part in self._bytes.split(_TOUCH_BYTES):
            if not stop.is_set():
                part[::4096].zero_()  # So few elements that torch takes no second core.

    def pin(self, gpu: torch.device) -> None:
        """Pin the memory if CUDA allows it. Otherwise copies from a GPU are slower, and block the host."""
        if not self._pin_tried:
            self._pin_tried = True
            if _pin(self._bytes, gpu):
                weakref.finalize(self, _unpin, self._bytes, gpu).atexit = False
            else:
                self._on_unpinned(self.size)


def _pin(memory: Tensor, gpu: torch.device) -> bool:
    """Pin in place: torch's pinned allocator rounds up to a power of two and keeps what it is given back."""
    with torch.cuda.device(gpu):  # A new thread is on GPU 0, and would open a context there.
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0)) == 0:  # type: ignore[no-untyped-call]
            return True
        # CUDA reports the failure again at this thread's next kernel launch. Take it here. `zeros` may launch none.
        with suppress(RuntimeError):
            torch.ones(1, device=gpu)
    return False


def _unpin(memory: Tensor, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())  # type: ignore[no-untyped-call]
