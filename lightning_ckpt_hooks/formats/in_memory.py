"""A file in memory, so that one read serves to verify it, to load it, and to send it to other ranks."""

import hashlib
import io
import mmap
import os
from bisect import bisect_left
from typing import IO, Any, cast

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats.examine import check, require_intact
from lightning_ckpt_hooks.formats.integrity import reading
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.memory import map_memory

_READ_BYTES = 8 << 20
_TENSOR_BYTES = 128 << 10
"""torch reads this much at once only for a whole record, and reads no record twice."""
_END_BYTES = 64 << 10


def signature_of(stream: IO[bytes]) -> tuple[int, str]:
    """A file's size and a hash of its end, which holds our checksum or the zip's, and so identifies it."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(size - _END_BYTES, 0))
    return size, hashlib.sha256(stream.read()).hexdigest()


class InMemoryFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._memory = map_memory(max(size, 1))
        self.view = memoryview(self._memory)[:size]
        self._position = 0
        self._freed: list[tuple[int, int]] | None = None

    @classmethod
    def verified(cls, store: Store, entry: FileMetadata) -> "InMemoryFile":
        """Raises Damaged unless the checksums hold. Any other error says that the file could not be read."""
        with reading(store, entry.name) as stream:
            size = stream.seek(0, os.SEEK_END)
            file = cls(size)
            file._fill_from(stream)
            check(file.stream(), entry)
        return file

    @classmethod
    def named(cls, store: Store, name: str) -> "InMemoryFile":
        """A file that was asked for by name."""
        return require_intact(store, name, cls.verified)

    def _fill_from(self, stream: IO[bytes]) -> None:
        stream.seek(0)
        for start in range(0, len(self.view), _READ_BYTES):
            self.view[start : start + _READ_BYTES] = stream.read(_READ_BYTES)

    def stream(self, *, last_use: bool = False) -> IO[bytes]:
        """With `last_use`, pages are freed as tensors are read, so that a load does not need twice the file's size."""
        self._position, self._freed = 0, [] if last_use and hasattr(mmap, "MADV_DONTNEED") else None
        return cast(IO[bytes], self)

    def take_bytes(self) -> bytes:
        """The whole content. This frees the memory, so the file cannot be read again."""
        return io.BufferedReader(self.stream(last_use=True)).read(len(self.view))  # type: ignore[type-var]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self.view))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        return self._take(len(self.view) if size is None or size < 0 else size).tobytes()

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, source = self._position, self._take(len(target))
        for offset in range(0, len(source), _READ_BYTES):
            end = min(offset + _READ_BYTES, len(source))
            target[offset:end] = source[offset:end]
            if self._freed is not None and len(source) >= _TENSOR_BYTES:
                self._free(self._freed, start + offset, start + end)
        return len(source)

    def _take(self, size: int) -> memoryview:
        start, source = self._position, self.view[self._position : self._position + size]
        self._position += len(source)
        if (
            self._freed
            and (after := bisect_left(self._freed, (self._position, 0)))
            and self._freed[after - 1][1] > start
        ):
            raise RuntimeError(f"torch has read a part of the checkpoint twice, at byte {start}.")
        return source

    def _free(self, freed: list[tuple[int, int]], start: int, end: int) -> None:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
            freed.insert(bisect_left(freed, (start, end)), (start, end))
