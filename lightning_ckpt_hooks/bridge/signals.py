"""Lightning's own handling of signals, which has no public way to be put off."""

import importlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.compat import package_of, require
from lightning_ckpt_hooks.bridge.patches import Patches

Handler = Callable[[int, Any], Any]


class Handlers(NamedTuple):
    requeue: Handler | None
    """Lightning's handler that saves and requeues a SLURM job."""
    resubmit: Handler | None
    """submitit's handler that requeues a job and exits."""
    users: list[Handler]


def handlers_of(trainer: Trainer, number: int) -> Handlers:
    """What runs on a signal, apart from Lightning's handlers for SIGTERM."""
    require(trainer, "_signal_connector")
    connector = trainer._signal_connector
    require(connector, "_slurm_sigusr_handler_fn received_sigterm")
    handler = signal.getsignal(number)
    chain = getattr(handler, "signal_handlers", [handler])
    users = [each for each in chain if callable(each) and getattr(each, "__self__", None) is not connector]
    requeue = connector._slurm_sigusr_handler_fn
    resubmit = next((each for each in users if getattr(each, "__name__", "") == "checkpoint_and_try_requeue"), None)
    others = [each for each in users if each not in (signal.default_int_handler, resubmit)]
    return Handlers(requeue if requeue in chain else None, resubmit, others)


def note_sigterm(trainer: Trainer) -> None:
    """`trainer.received_sigterm` has no setter."""
    trainer._signal_connector.received_sigterm = True


def without_exit(trainer: Trainer, call: Callable[[], None]) -> None:
    """Call a method of the loops, whose last statement raises if `received_sigterm` is set, and go on."""
    try:
        call()
    except package_of(trainer).utilities.exceptions.SIGTERMException as stop:
        *_, (frame, _) = traceback.walk_tb(stop.__traceback__)
        if not frame.f_globals["__name__"].startswith(f"{package_of(trainer).__name__}.loops."):
            raise  # It is the user's, or ours.


def exit_exception(trainer: Trainer, status: int) -> SystemExit:
    """Lightning's exception for a signal. In some versions it takes no status."""
    stop: SystemExit = package_of(trainer).utilities.exceptions.SIGTERMException()
    stop.code, stop.args = status, (status,)
    return stop


def _observers() -> Iterator[Any]:
    """Rank 0 of a `ddp` script kills itself when it sees another rank exit with an error status."""
    for fabric in "lightning.fabric", "lightning_fabric":
        launchers = importlib.import_module(f"{fabric}.strategies.launchers.subprocess_script")
        require(launchers, "_ChildProcessObserver")
        for thread in threading.enumerate():
            if isinstance(thread, launchers._ChildProcessObserver):
                require(thread, "_child_processes _terminate_all")
                yield thread


def stop_watching_ranks() -> None:
    for observer in _observers():
        observer._child_processes = []


def delay_kill(wait: Callable[[], None]) -> Callable[[], None]:
    """Have rank 0 call `wait` before it kills itself. Returns a function that undoes this."""

    def kill_later(kill: Callable[[], None]) -> None:
        wait()
        kill()

    patches = Patches()
    for observer in _observers():
        patches.set(observer, "_terminate_all", partial(kill_later, observer._terminate_all))
    return patches.undo
