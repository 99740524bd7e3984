"""Large blocks of host memory, outside the heap, so that they go back to the system when they are freed."""

import mmap
import sys
from contextlib import suppress

_MADV_WIPEONFORK = 18  # Linux has it, and Python has no name for it.


def map_memory(size: int) -> mmap.mmap:
    """Pages are allocated on first write, and do not become copy-on-write when DataLoader workers fork."""
    if sys.platform == "linux":
        with suppress(OSError):
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory.madvise(_MADV_WIPEONFORK)
            memory.madvise(mmap.MADV_HUGEPAGE)  # Far fewer page faults. A shared mapping seldom gets huge pages.
            return memory
    try:
        return mmap.mmap(-1, size)
    except OSError as error:
        raise MemoryError(f"There is no room for {size:,} bytes in host memory: {error}") from error
