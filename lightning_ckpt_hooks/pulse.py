"""Signs that this process is getting somewhere, for whoever must tell slow work from a hang."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_WRITE_SECONDS = 600.0
"""A write may go this long without a sign, as in `fsync` or in a plugin."""
_latest = time.monotonic()
_writes: list[object] = []


def beat() -> None:
    """Any thread may call this, and often."""
    global _latest
    _latest = time.monotonic()


@contextmanager
def writing() -> Iterator[None]:
    beat()
    _writes.append(token := object())
    try:
        yield
    finally:
        beat()
        _writes.remove(token)


def silence() -> float:
    """The seconds since the last sign."""
    seconds = time.monotonic() - _latest
    return max(seconds - LONGEST_WRITE_SECONDS, 0) if _writes else seconds
