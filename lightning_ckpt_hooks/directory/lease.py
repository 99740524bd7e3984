"""A file that a live run keeps writing. It serves as a lock where the kernel has none, or keeps one for too long."""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.directory import process
from lightning_ckpt_hooks.filesystems.base import Stat, Store, temporary_name
from lightning_ckpt_hooks.filesystems.retry import is_transient
from lightning_ckpt_hooks.messages import log

LEASE, STATUS = ".ckpt-hooks.lease", ".ckpt-hooks.status"
BEAT_SECONDS = 10.0
SILENT_SECONDS = 35.0
"""After this long without a sign of life, the holder is taken for dead."""
_held_here: set[str] = set()


class _Seen(NamedTuple):
    stat: Stat | None
    holder: dict[str, Any]


class InUse(RuntimeError):
    pass


def refusal(store: Store, holder: dict[str, Any]) -> InUse:
    who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
    return InUse(
        f"Another live run is saving to {store.url} and holds its lock{who}. "
        "Stop that run, or give this one a folder of its own."
    )


class Lease:
    """Each call is given the store, since a connection may serve only one thread."""

    def __init__(self) -> None:
        self._token, self._beats = uuid.uuid4().hex, 0

    def take(self, store: Store) -> None:
        """Raises if a live run has it."""
        seen = _read(store)
        while True:
            if seen.stat and seen.holder.get("token") != self._token:
                self.outwait(store, is_locked=False)
            if self.write(store, seen.stat):
                return
            earlier, seen = seen, _read(store)
            if seen == earlier:  # Nobody came first: this service refuses the condition itself.
                return store.write(LEASE, lambda stream: stream.write(self._content(store)))

    def renew(self, store: Store) -> bool:
        """False if it is gone, or another run's."""
        seen = _read(store)
        is_ours = seen.holder.get("token") == self._token
        if is_ours and not self.write(store, seen.stat):
            self.take(store)
        return is_ours

    def write(self, store: Store, seen: Stat | None = None) -> bool:
        _held_here.add(self._token)
        return store.swap(LEASE, self._content(store), seen)

    def overwrite(self, store: Store) -> None:
        """For a run that has the kernel's lock. A full or unwritable folder is for its saves to report."""
        try:
            self.write(store)
        except OSError as error:
            if is_transient(error):
                raise
            with suppress(OSError):
                store.remove(LEASE)  # It may name a dead process, and so invite another run to break the lock.

    def give_up(self) -> None:
        _held_here.discard(self._token)

    def remove(self, store: Store) -> None:
        if _read(store).holder.get("token") == self._token:
            store.remove(LEASE)

    def outwait(self, store: Store, *, is_locked: bool) -> None:
        """Return once the holder is known to be dead, and raise if it lives. `is_locked` is the kernel's word."""
        holder = _read(store).holder
        lives = process.lives(holder["pid_space"], holder["pid"], holder["started"]) if holder else None
        if lives and holder["folder"] != _name_of(store):  # It may have been copied here with the checkpoints.
            lives = None
        if lives and holder["pid"] == os.getpid():
            lives = holder["token"] in _held_here
        if lives is False:
            return
        if lives and is_locked:
            raise refusal(store, holder)
        signs = _signs(store)
        end = time.monotonic() + SILENT_SECONDS - self._silence(store, signs)
        if time.monotonic() < end and not lives:
            log.info(
                f"{store.url} is locked. Waiting up to {end - time.monotonic():.0f} s to see whether its run is live."
            )
        while time.monotonic() < end:
            now = _signs(store)
            if holder and not now[0].stat:  # Its run has just ended.
                return
            if lives or now != signs:
                raise refusal(store, holder)
            time.sleep(BEAT_SECONDS / 20)

    def _silence(self, store: Store, signs: tuple[_Seen, Stat | None]) -> float:
        """How long there has been no sign of life, by the storage's own clock. 0 if that cannot be told."""
        times, probe = [each.modified for each in (signs[0].stat, signs[1]) if each], temporary_name(self._token)
        store.write(probe, lambda stream: None)
        now = store.stat(probe)
        store.remove(probe)
        return max(now.modified - max(times), 0) if now and any(times) else 0

    def _content(self, store: Store) -> bytes:
        self._beats, pid = self._beats + 1, os.getpid()
        own = {"host": socket.gethostname(), "pid": pid, "pid_space": process.pid_space(), "folder": _name_of(store)}
        return json.dumps({"token": self._token, "beat": self._beats, "started": process.start_of(pid), **own}).encode()


def _name_of(store: Store) -> str:
    return without_secrets(store.identity)


def _read(store: Store) -> _Seen:
    stat, holder = store.stat(LEASE), {}
    try:
        with suppress(FileNotFoundError, PermissionError, ValueError, TypeError, KeyError):
            if stat:
                with store.open(LEASE) as stream:
                    stored = json.loads(stream.read(4096))
                holder = {
                    key: stored[key] for key in ("token", "beat", "host", "pid", "pid_space", "started", "folder")
                }
    except OSError:
        if store.stat(LEASE) == stat:
            raise
        return _read(store)  # Object storage answers with an error if a file is replaced while it is read.
    return _Seen(stat, holder)


def _signs(store: Store) -> tuple[_Seen, Stat | None]:
    """A run of 0.2 has no lease, but keeps its status file current."""
    seen = _read(store)
    return seen, None if seen.holder else store.stat(STATUS)
