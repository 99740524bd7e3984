"""A stream that distinguishes an I/O error from corrupt content."""

import errno
import io
import os
from typing import IO, Any


class Reader(io.RawIOBase):
    """Records the stream's error in `failure`, since parsers replace it with their own."""

    def __init__(self, stream: IO[bytes]) -> None:
        stream.seek(0, os.SEEK_END)  # paramiko's returns nothing.
        self._stream, self._size, self._wanted = stream, stream.tell(), 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._wanted, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset lies before the start of the file")
        self._wanted = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._wanted, 0)
        size = left if size is None or size < 0 else min(size, left)
        try:
            data = self._fetch(size) if size else b""
        except Exception as error:
            self.failure = self.failure or error
            raise
        self._wanted += size
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def _fetch(self, size: int) -> bytes:
        if self._stream.tell() != self._wanted:
            self._stream.seek(self._wanted)
        data = self._stream.read(size)
        while len(data) < size:
            if not (more := self._stream.read(size - len(data))):
                raise OSError(errno.EIO, "the file ended before its stated size")
            data += more
        return data
