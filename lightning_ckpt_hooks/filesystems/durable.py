"""Write files durably, with `fsync`."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.filesystems.base import COPY_BYTES, Fill
from lightning_ckpt_hooks.filesystems.uncached import UncachedWriter, copy_blocks

UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS
CANNOT_RENAME = *UNSUPPORTED, errno.EPERM, errno.EXDEV
_RANGE_BYTES = 1 << 30


def write_new(fill: Fill, path: str, like: os.stat_result | None = None) -> None:
    """`like` is the file that this one will replace."""
    with creating(path) as stream:
        give_access(path, like)
        fill(stream)


@contextmanager
def creating(path: str) -> Iterator[IO[bytes]]:
    """A new file, which is synced at the end of the block."""
    # Unbuffered, because a DataLoader worker that forks now would inherit the buffer.
    with open(path, "xb", buffering=0) as stream:
        uncached = UncachedWriter(stream)
        yield FullWriter(uncached)  # type: ignore[misc]
        uncached.finish()
        sync(stream.fileno())


def give_access(path: str, like: os.stat_result | None) -> None:
    """Give a new file or folder the mode and group of the one that it replaces, where the file system allows."""
    if like:
        with suppress(OSError, AttributeError):
            os.chown(path, -1, like.st_gid)
        with suppress(OSError):
            os.chmod(path, stat.S_IMODE(like.st_mode))


def copy_stream(source: IO[bytes], target: IO[bytes]) -> None:
    """Into a new file. Between two files on Linux the kernel or the server copies, or makes a reflink."""
    done = 0
    with suppress(OSError, AttributeError):  # A true fault shows again below.
        done = copy_blocks(source.fileno(), target.fileno())
        while size := os.copy_file_range(source.fileno(), target.fileno(), _RANGE_BYTES, done):
            done += size
            pulse.beat()
    source.seek(done)
    shutil.copyfileobj(source, target, COPY_BYTES)


class FullWriter:
    """Wraps a raw file, whose `write` may be partial, and writes all of the data."""

    def __init__(self, stream: IO[bytes] | UncachedWriter) -> None:
        self._stream = stream

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, data: bytes) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[self._stream.write(rest) :]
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
