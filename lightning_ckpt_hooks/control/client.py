"""`save` and `stop`, which steer a live run through its folder."""

import argparse
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lightning_ckpt_hooks.cli.sources import folder_at
from lightning_ckpt_hooks.control import liveness, status_file
from lightning_ckpt_hooks.control.status_file import Status
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.messages import warn


def run_save(options: argparse.Namespace) -> int:
    _order(folder_at(options.source), "save")
    return 0


def run_stop(options: argparse.Namespace) -> int:
    store = folder_at(options.source)
    _wait(store, _order(store, "stop"), lambda notice: False)
    return 0


def _order(store: Store, word: str) -> Status:
    """Returns once the save is committed."""
    notice = liveness.look(store)
    if notice is None or not notice.running:
        raise ValueError(f"No run is live in {store.url}.")
    if not notice.obeys:
        raise RuntimeError(
            f"The run in {store.url} has no IntervalCheckpoint to do that. "
            "`IntervalCheckpoint(every_n_epochs=0)` saves only when it is told to, and at the end."
        )
    earlier = notice.taken
    while notice.running and notice.taken == earlier:  # Someone else's Ctrl-C may withdraw the same order.
        notice = _hand_over(store, notice, word)
    number = notice.taken
    if number > earlier:
        notice = _wait(store, notice, lambda each: each.answered >= number)
    if number == earlier or notice.answered < number:
        raise ValueError(f"The run in {store.url} has ended, or fallen silent, before it could {word}.")
    if notice.error:
        raise RuntimeError(notice.error)
    print(*notice.paths, sep="\n", flush=True)
    if not notice.resumable:
        warn("No run can go on from that file: it has diverged, or lacks the optimizer state.")
    return notice


def _hand_over(store: Store, notice: Status, word: str) -> Status:
    """Returns a notice from after the order's file has gone, or the run has."""
    name, is_gone = status_file.request_name(notice.launch, word), False
    try:
        with _unwinding_on_sigterm():
            status_file.ask(store, notice.launch, word, status_file.BELL)
            is_gone = _wait(store, notice, lambda _: store.stat(name) is None).running
    finally:
        if not is_gone:
            status_file.withdraw(store, notice.launch, word, status_file.BELL)
    return _wait(store, notice, lambda _: is_gone)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that `timeout` too withdraws an order."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


def _wait(store: Store, last: Status, holds: Callable[[Status], bool]) -> Status:
    """For as long as that launch lives, since a step or a write may take any time. Returns its last notice."""
    launch, has_said_so = last.launch, False
    while True:
        notice = liveness.wait_for(store, lambda each: each.launch != launch or not each.running or holds(each), 3)
        if notice is None and (notice := liveness.look(store)) and notice.running and notice.launch == launch:
            last = notice
            if not has_said_so:
                errors = "".join(f" Its mirror fails: {each['error']}" for each in notice.mirrors if each["error"])
                warn(f"Waiting for the run, which is at step {notice.step}.{errors}")
            has_said_so = True
        else:
            return notice if notice and notice.launch == launch else replace(last, running=False)
