"""Find out whether a folder's run is live, and reach it."""

import time
from collections.abc import Callable
from dataclasses import replace

from lightning_ckpt_hooks.control import status_file
from lightning_ckpt_hooks.control.status_file import Status
from lightning_ckpt_hooks.directory import process
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import is_local
from lightning_ckpt_hooks.filesystems.retry import retrying

ANSWER_SECONDS = 10.0
_SILENT_SECONDS = 3 * status_file.HEARTBEAT_SECONDS
_LONG_GONE_SECONDS = 900.0
"""Longer than any likely clock skew between two machines."""


def read(store: Store) -> Status | None:
    return retrying(store, lambda: status_file.read(store))


def look(store: Store) -> Status | None:
    """The run's latest status. A killed run's file still says `running`, which this corrects."""
    status = read(store)
    if status is None or not status.running:
        return status
    is_alive = process.lives(status.pid_space, status.pid, status.started)
    if is_alive is False or (is_alive is None and time.time() - status.posted > _LONG_GONE_SECONDS):
        return replace(status, running=False)
    try:
        status_file.ask(store, status.launch, status_file.LOOK)
        if answer := wait_for(store, lambda each: each.posted != status.posted, ANSWER_SECONDS):
            return answer
        status_file.withdraw(store, status.launch, status_file.LOOK)
    except OSError:  # The folder is read-only for us.
        is_alive = is_alive or time.time() - status.posted < _SILENT_SECONDS
    return replace(status, running=bool(is_alive))


def wait_for(store: Store, holds: Callable[[Status], bool], seconds: float) -> Status | None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if (status := read(store)) and holds(status):
            return status
        time.sleep(0.05 if is_local(store.url) else 0.5)
    return None
