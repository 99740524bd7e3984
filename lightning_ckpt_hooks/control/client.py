"""`ckpt-hooks save` and `stop`: make a request in the folder of a live run, and wait for its answer."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lightning_ckpt_hooks.control import liveness, status_file
from lightning_ckpt_hooks.control.status_file import Status
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.messages import warn


def save(store: Store) -> None:
    _request(store, "save")


def stop(store: Store) -> None:
    _wait(store, _request(store, "stop"), lambda status: False)


def _request(store: Store, word: str) -> Status:
    """Returns once the save is committed."""
    status = liveness.look(store)
    if status is None or not status.running:
        raise ValueError(f"No run is live in {store.url}.")
    if not status.obeys:
        raise RuntimeError(
            f"The run in {store.url} has no IntervalCheckpoint to do that. "
            "`IntervalCheckpoint(every_n_epochs=0)` saves only when it is told to, and at the end."
        )
    earlier = status.taken
    while status.running and status.taken == earlier:  # Someone else's Ctrl-C may withdraw the same request.
        status = _submit(store, status, word)
    number = status.taken
    if number > earlier:
        status = _wait(store, status, lambda each: each.answered >= number)
    if number == earlier or status.answered < number:
        raise ValueError(f"The run in {store.url} has ended, or fallen silent, before it could {word}.")
    if status.error:
        raise RuntimeError(status.error)
    print(*status.paths, sep="\n", flush=True)
    if not status.resumable:
        warn("No run can go on from that file: it has diverged, or lacks the optimizer state.")
    return status


def _submit(store: Store, status: Status, word: str) -> Status:
    """Create the request file and wait until the run takes it or ends. Returns the status after that."""
    name, is_gone = status_file.request_name(status.launch, word), False
    try:
        with _unwinding_on_sigterm():
            status_file.ask(store, status.launch, word, status_file.LOOK)
            is_gone = _wait(store, status, lambda _: store.stat(name) is None).running
    finally:
        if not is_gone:
            status_file.withdraw(store, status.launch, word, status_file.LOOK)
    return _wait(store, status, lambda _: is_gone)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that a command killed by `timeout` still withdraws its request."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


def _wait(store: Store, last: Status, holds: Callable[[Status], bool]) -> Status:
    """Wait without a timeout while the launch lives, since a step may take any time. Returns its last status."""
    launch, has_said_so = last.launch, False
    while True:
        status = liveness.wait_for(store, lambda each: each.launch != launch or not each.running or holds(each), 3)
        if status is None and (status := liveness.look(store)) and status.running and status.launch == launch:
            last = status
            if not has_said_so:
                errors = "".join(f" Its mirror fails: {each['error']}" for each in status.mirrors if each["error"])
                warn(f"Waiting for the run, which is at step {status.step}.{errors}")
            has_said_so = True
        else:
            return status if status and status.launch == launch else replace(last, running=False)
