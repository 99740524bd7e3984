"""Find out whether a folder's run is live, and reach it."""

import time
from collections.abc import Callable

from lightning_ckpt_hooks.control import status_file
from lightning_ckpt_hooks.control.status_file import Status
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import is_local
from lightning_ckpt_hooks.filesystems.retry import retrying

ANSWER_SECONDS = 10.0
_SILENT_SECONDS = 3 * status_file.HEARTBEAT_SECONDS
_LONG_GONE_SECONDS = 900.0
"""More than two machines' clocks differ by."""


def read(store: Store) -> Status | None:
    return retrying(store, lambda: status_file.read(store))


def look(store: Store) -> Status | None:
    """The run's notice, as fresh as can be had. A killed run's says that it runs, which this corrects."""
    notice = read(store)
    if notice is None or not notice.running:
        return notice
    is_alive = process_lives(notice)
    if is_alive is False or (is_alive is None and time.time() - notice.posted > _LONG_GONE_SECONDS):
        notice.running = False
        return notice
    try:
        status_file.ask(store, notice.launch, status_file.BELL)
        if answer := wait_for(store, lambda each: each.posted != notice.posted, ANSWER_SECONDS):
            return answer
        status_file.withdraw(store, notice.launch, status_file.BELL)
    except OSError:  # We may only read here.
        is_alive = is_alive or time.time() - notice.posted < _SILENT_SECONDS
    notice.running = bool(is_alive)
    return notice


def process_lives(notice: Status) -> bool | None:
    """None if it is on another machine."""
    if notice.pid_space is None or notice.pid_space != status_file.pid_space():
        return None
    if started := status_file.start_of(notice.pid):
        return started == notice.started
    return (
        False if status_file.start_of(1) else None
    )  # Where /proc hides other users' processes, it hides the first too.


def wait_for(store: Store, holds: Callable[[Status], bool], seconds: float) -> Status | None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if (notice := read(store)) and holds(notice):
            return notice
        time.sleep(0.05 if is_local(store.url) else 0.5)
    return None
