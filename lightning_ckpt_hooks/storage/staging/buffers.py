"""Host memory for snapshots, made once and used again and again."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

_OWN_MAPPING_BYTES = 64 << 10


class Buffer:
    """Host memory for one storage. For one that comes from a GPU, it is pinned where that can be done."""

    __slots__ = ("__weakref__", "_layout", "_storage", "_to_pin", "_view", "from_gpu", "is_new", "size")

    def __init__(self, size: int, from_gpu: bool) -> None:
        self.size, self.from_gpu, self.is_new = size, from_gpu, True
        self._layout: tuple[object, ...] = ()
        self._to_pin: Tensor | None = None
        if size >= _OWN_MAPPING_BYTES:
            # Unlike the heap, a shared mapping goes back to the system when it is freed, and does not
            # turn copy-on-write each time that DataLoader workers fork.
            memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            self._to_pin = memory if from_gpu else None
        else:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            with suppress(RuntimeError):
                memory = memory.pin_memory() if from_gpu else memory
        self._storage, self._view = memory.untyped_storage(), memory

    @property
    def key(self) -> int:
        return int(self._storage._cdata)

    def as_tensor(self, like: Tensor) -> Tensor:
        layout = (like.dtype, like.storage_offset(), like.shape, like.stride())
        if layout != self._layout:
            self._view = torch.empty(0, dtype=like.dtype, device="cpu").set_(self._storage, *layout[1:])  # type: ignore[call-overload]
            self._layout = layout
        return self._view

    def fill(self, source: torch.UntypedStorage) -> None:
        """From a GPU this only starts the copy, on the training stream: so before the weights next change."""
        if self._to_pin is not None and _pin(self._to_pin):
            weakref.finalize(self, _unpin, self._to_pin).atexit = False
        self._to_pin, self.is_new = None, False
        self._storage.copy_(source, self.from_gpu)


def _pin(memory: Tensor) -> bool:
    """Pin in place: torch's pinned allocator rounds up to a power of two and keeps what it is given back."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0)) == 0:  # type: ignore[no-untyped-call]
        return True
    with suppress(RuntimeError):  # CUDA reports the failure again at the next launch. Take it here.
        torch.zeros(1, device="cuda")
    return False


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())  # type: ignore[no-untyped-call]


class Pool:
    """Holds no more than the largest snapshot so far, so that a smaller one in between frees nothing."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._spare: dict[tuple[int, bool], list[Buffer]] = defaultdict(list)
        self._largest = self._lent = 0

    @contextmanager
    def lending(self, *, take_back: bool = True) -> Iterator[None]:
        """One snapshot, or more of the last. The same sizes in the same order get the same buffers and views."""
        while len(self._buffers) > (0 if take_back else self._lent):
            self._take_back(self._buffers.pop())
        try:
            yield
        finally:
            self._lent, lent = len(self._buffers), sum([each.size for each in self._buffers])
            self._largest = max(self._largest, lent)
            room = self._largest - lent
            for spare in (each for alike in self._spare.values() for each in reversed(alike)):
                if spare.size <= room:
                    room -= spare.size
                    self._buffers.append(spare)
            self._spare.clear()

    def _take_back(self, buffer: Buffer) -> None:
        self._spare[buffer.size, buffer.from_gpu].append(buffer)

    def lend(self, size: int, from_gpu: bool) -> Buffer:
        alike = self._spare.get((size, from_gpu))
        self._buffers.append(buffer := alike.pop() if alike else Buffer(size, from_gpu))
        return buffer
