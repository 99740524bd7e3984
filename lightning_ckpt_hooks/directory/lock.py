"""One live run for each local folder.

This is a plain `flock`, which the kernel frees when its process dies. The filelock package is not
used: all but its newest releases leave the lock with forked DataLoader workers, which outlive a killed
run, and asking for a new one would upgrade the user's environment.
"""

import os
import sys
from contextlib import suppress

from lightning_ckpt_hooks.filesystems.local import LocalStore

LOCK = ".ckpt-hooks.lock"
_held: set[int] = set()


def _close_inherited() -> None:
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_inherited)


class Lock:
    def __init__(self, disk: LocalStore) -> None:
        self._path = disk.path(LOCK)
        self._descriptor = -1
        while sys.platform != "win32" and not self._holds_the_file():
            self._close()
            try:
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            except OSError:  # It is someone else's. A folder that we cannot write to shows at the next step.
                return
            _held.add(self._descriptor)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._close()
                raise RuntimeError(
                    f"Another live run is saving to {disk.url} and holds its lock. "
                    "Stop that run, or give this one another `dirpath`."
                ) from None
            except OSError:  # This file system has no locks.
                return

    def _holds_the_file(self) -> bool:
        """False if the last holder removed the file between our open and our lock."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError:
            return False

    def release(self) -> None:
        if self._descriptor in _held and self._holds_the_file():
            with suppress(OSError):
                os.unlink(self._path)
        self._close()

    def _close(self) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = -1
