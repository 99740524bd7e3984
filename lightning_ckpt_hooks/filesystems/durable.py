"""Write files durably, with `fsync`."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from lightning_ckpt_hooks.filesystems.base import Fill

UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS
CANNOT_RENAME = *UNSUPPORTED, errno.EPERM, errno.EXDEV


def write_new(fill: Fill, path: str) -> None:
    with creating(path) as stream:
        fill(stream)


@contextmanager
def creating(path: str) -> Iterator[IO[bytes]]:
    """A new file, which is synced at the end of the block."""
    # Unbuffered, because a DataLoader worker that forks now would inherit the buffer.
    with open(path, "xb", buffering=0) as stream:
        yield FullWriter(stream)  # type: ignore[misc]
        sync(stream.fileno())


class FullWriter:
    """Wraps a raw file, whose `write` may be partial, and writes all of the data."""

    _FLUSH_BYTES = 8 << 20

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._written = self._flushed = 0

    def write(self, data: bytes) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[self._stream.write(rest) :]
        self._written += size
        if self._written - self._flushed >= self._FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # Start writeback now, so that the final `fsync` is short, and free
            # the cache pages that are already on disk.
            with suppress(OSError):
                os.posix_fadvise(self._stream.fileno(), 0, self._written, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written
        return size


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        import fcntl

        with suppress(OSError):  # Network file systems lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EBADF):
            raise


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder.
        return
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
