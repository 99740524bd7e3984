"""Run rank 0's write of one save, on the training thread or beside it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from lightning_ckpt_hooks.directory.commit import Commit
from lightning_ckpt_hooks.messages import warn

T = TypeVar("T")
SLOW_WRITE_SECONDS = 120.0


class Write(NamedTuple):
    """What a backend has staged."""

    commit: Commit
    run: Callable[[], None]
    cancel: Callable[[], None] | None = None
    """Called instead of `run` if the write never starts."""


def start(work: Callable[[], T], path: str, *, background: bool, cancel: Callable[[], None] | None) -> "Future[T]":
    future: Future[T] = Future()

    def watched() -> None:
        if not future.set_running_or_notify_cancel():
            return
        message = f"The write of {path} has not returned after {SLOW_WRITE_SECONDS:g} s. The next save waits for it."
        watchdog = threading.Timer(SLOW_WRITE_SECONDS, lambda: warn(message))
        watchdog.daemon = True
        try:
            watchdog.start()
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        finally:
            watchdog.cancel()

    if not background:
        watched()
        return future
    try:
        start_thread(watched)
    except BaseException:  # After Ctrl-C here, nobody else would wait for the write.
        if not future.cancel():
            future.exception()
        elif cancel:
            cancel()
        raise
    return future


def start_thread(work: Callable[[], None]) -> threading.Thread:
    # Not a daemon: the interpreter must not exit under a write.
    thread = threading.Thread(target=work, name="ckpt-hooks-writer", daemon=False)
    thread.start()
    return thread
