"""One live run for each local folder. The kernel frees the lock when its process dies."""

import os
from contextlib import suppress
from pathlib import Path

import filelock

from lightning_ckpt_hooks.filesystems.local import LocalStore

LOCK = ".ckpt-hooks.lock"


class Lock:
    def __init__(self, disk: LocalStore) -> None:
        self._path, self._file = Path(disk.path(LOCK)), None
        # A soft lock would outlive a killed run. And the mirror's lock is released by another thread.
        self._lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        try:
            # filelock mistakes some failures to create the file for a held lock.
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o666))
            try:
                self._lock.acquire(blocking=False)
            finally:
                self._file = self._path.stat()
        except filelock.Timeout:
            raise RuntimeError(
                f"Another live run is saving to {disk.url} and holds its lock. "
                "Stop that run, or give this one another `dirpath`."
            ) from None
        except OSError:
            pass  # The file is someone else's, or there are no locks here. An unwritable folder shows at the next step.

    def release(self) -> None:
        with suppress(OSError):  # If the folder was deleted meanwhile, the file may be another run's.
            if self._file and os.path.samestat(self._file, self._path.stat()):
                self._path.unlink()
        self._lock.release()
