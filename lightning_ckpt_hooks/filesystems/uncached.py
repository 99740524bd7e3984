"""Keep large files out of the page cache.

Going through it takes several times the CPU time, and that and its use of memory slow training and its loaders. So a
Linux disk gets direct I/O. A network file system does not: it is fast only with many writes under way.
"""

import os
import sys
from contextlib import suppress
from typing import IO

import numpy as np

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.memory import map_memory

if sys.platform != "win32":
    import fcntl

BLOCK = 8 << 20
"""Large enough to fill a disk's queue, and small enough to stay in the processor's cache."""
_FICLONE = 0x40049409  # Python has this name from 3.12 on.


class UncachedWriter:
    """Wraps a new raw file, and its `write` may be partial too. The first block and the last go through the cache."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.name, self.fileno, self._stream = stream.name, stream.fileno, stream
        self._block: memoryview | None = None
        """Aligned memory that collects each block, while the I/O is direct."""
        self._filled, self._is_first = 0, True

    def write(self, data: memoryview) -> int:
        data = data[: BLOCK - self._filled]
        if self._block is None:
            size = self._stream.write(data)
        else:
            size = len(data)
            np.asarray(self._block)[self._filled : self._filled + size] = data  # NumPy lets go of the GIL.
        self._filled += size
        if self._filled == BLOCK:
            self._end_block()
            self._filled = 0
        return size

    def finish(self, sent: int = 0) -> None:
        """End direct I/O, and write what has been collected, from `sent` on."""
        block, self._block = self._block, None
        if block is not None:
            _set_direct(self.fileno(), False)
            while sent < self._filled:
                sent += self._stream.write(block[sent : self._filled])

    def _end_block(self) -> None:
        if self._block is not None:
            sent = 0
            with suppress(OSError):  # A true fault shows again in `finish`.
                sent = self._stream.write(self._block)
            if sent < BLOCK:
                self.finish(sent)
            return
        is_first, self._is_first = self._is_first, False
        with suppress(OSError, AttributeError):
            # Start writeback now, so that the final `fsync` is short, and free the pages that are on disk already.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if is_first and _is_on_disk(self.fileno()):
            with suppress(OSError, MemoryError):
                block = memoryview(map_memory(BLOCK))
                _set_direct(self.fileno(), True)
                self._block = block


def copy_blocks(source: int, target: int) -> int:
    """Start a copy between two disks, by descriptor. Returns how far it has come, which is where `target` stands."""
    if os.fstat(source).st_size < BLOCK or not (_is_on_disk(source) and _is_on_disk(target)):
        return 0
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)  # A reflink, where the file system has them.
        return os.lseek(target, 0, os.SEEK_END)
    done = 0
    with suppress(OSError, MemoryError):  # A true fault shows again in the rest of the copy.
        block = map_memory(BLOCK)
        _set_direct(source, True)
        _set_direct(target, True)
        while os.preadv(source, [block], done) == BLOCK:
            done += os.pwrite(target, block, done)
            pulse.beat()
    _set_direct(source, False)
    _set_direct(target, False)
    return os.lseek(target, done, os.SEEK_SET)


def _is_on_disk(descriptor: int) -> bool:
    device = os.fstat(descriptor).st_dev
    return sys.platform == "linux" and os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def _set_direct(descriptor: int, is_direct: bool) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if is_direct else flags & ~os.O_DIRECT)
