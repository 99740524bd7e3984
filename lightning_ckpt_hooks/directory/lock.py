"""One live run for each folder: by the kernel's lock on a disk, which dies with its process, and else by a lease."""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import filelock

from lightning_ckpt_hooks.directory import lease
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.retry import retrying

LOCK = ".ckpt-hooks.lock"
_STARTING_SECONDS, _CLOSING_SECONDS = 1.0, 5.0


class Lock:
    def __init__(self, store: Store) -> None:
        """Raises if another run is live there."""
        self._store, self._lease, self._file = store, lease.Lease(), _LockFile(store)
        self._renewed, self._is_held, self._was_lost = time.monotonic(), False, False
        self._renewing, self._released, self._is_late = threading.Lock(), threading.Event(), threading.Event()
        try:
            self._take(store)
        except BaseException:
            self._lease.give_up()
            self._file.release()
            raise
        self._thread = threading.Thread(target=self._keep, name="ckpt-hooks-lock", daemon=True)
        self._thread.start()

    def hold(self) -> bool:
        """Call this before the folder is changed. Raises if another run has taken it over.

        Returns whether the lock had to be taken again since the last call, as after the folder was deleted.
        """
        if self._file.is_lost or not self._is_held or time.monotonic() - self._renewed > 2 * lease.BEAT_SECONDS:
            self._renew(self._store)
        was_lost, self._was_lost = self._was_lost, False
        return was_lost

    @property
    def is_in_doubt(self) -> bool:
        """Whether `hold` would say that the lock was lost. This asks no server."""
        return self._was_lost or self._file.is_lost

    def release(self) -> None:
        """A server that does not answer must not hold up the exit."""
        self._released.set()
        self._thread.join(_CLOSING_SECONDS)
        self._is_late.set()
        self._lease.give_up()
        self._file.release()

    def _take(self, store: Store) -> None:
        store.create()
        for breaks in False, True:
            if self._file.acquire() is not False:
                break
            self._lease.outwait(store, is_locked=True)
            if not breaks:
                time.sleep(_STARTING_SECONDS)  # A run that has just got the lock has yet to write its lease.
            elif self._file.acquire(anew=True) is False:  # On NFS, a lock can outlive the machine that held it.
                raise lease.refusal(store, {})
        if self._file.is_locked:
            self._lease.overwrite(store)
        else:
            self._lease.take(store)
        self._is_held = True

    def _renew(self, store: Store) -> None:
        with self._renewing:
            if self._file.is_locked and not self._file.is_lost:
                self._lease.overwrite(store)
            elif self._file.is_lost or not self._is_held or not self._lease.renew(store):
                self._is_held, self._was_lost = False, True
                self._take(store)
            self._renewed = time.monotonic()

    def _keep(self) -> None:
        while not self._released.wait(lease.BEAT_SECONDS):
            store = None
            try:
                store = store_at(self._store.url)  # On this thread, so that an SFTP connection is its own.
                if self._is_held:
                    self._renew(store)
            except Exception:  # Faults are for the saves to report.
                with suppress(Exception):
                    if store:
                        store.reconnect()
        with suppress(Exception):
            store = store_at(self._store.url)
            retrying(store, partial(self._lease.remove, store), self._is_late)


class _LockFile:
    """The kernel's lock. It does nothing for a folder that is not on a disk."""

    def __init__(self, store: Store) -> None:
        self._path = Path(store.path(LOCK)) if isinstance(store, LocalStore) else None
        self._lock: filelock.BaseFileLock | None = None
        self._stat: os.stat_result | None = None

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    @property
    def is_lost(self) -> bool:
        """Whether the name now leads to another file than the one that we have made or locked, or to none."""
        try:
            return bool(self._path and self._stat and not os.path.samestat(self._stat, self._path.stat()))
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def acquire(self, *, anew: bool = False) -> bool | None:
        """False if it is held. None if there are no locks here, or if the file is someone else's."""
        self.release()
        if self._path is None:
            return None
        # A soft lock would outlive a killed run. And another thread may release this one.
        lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        try:
            if anew:
                self._path.unlink(missing_ok=True)
            # filelock mistakes some failures to create the file for a held lock.
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o666))
            try:
                lock.acquire(blocking=False)
            finally:
                self._stat = self._path.stat()
        except filelock.Timeout:
            self._stat = None
            return False
        except OSError:
            return None
        self._lock = lock
        return True

    def release(self) -> None:
        with suppress(OSError):
            if self._path and self._stat and not self.is_lost:
                self._path.unlink()
        if self._lock:
            self._lock.release()
        self._lock = self._stat = None
