"""Our signal handlers. They only take note: a collective in a handler hangs unless all ranks are in theirs at once."""

import _thread
import signal
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge import signals as lightning_signals
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.signals import Handler, Handlers
from lightning_ckpt_hooks.preemption.second_signal import SecondSignal
from lightning_ckpt_hooks.preemption.worker_shield import WorkerShield
from lightning_ckpt_hooks.run.run import Run


class Signals:
    """What this rank has received."""

    def __init__(self, run: Run, stop_remote_retries: Callable[[], None]) -> None:
        """`stop_remote_retries` is called, on a thread of its own, at a signal that will end the run."""
        self._run, self._trainer, self._stop_remote_retries = run, run.trainer, stop_remote_retries
        self.wanted: set[signal.Signals] = set()
        self.under_submitit = False
        self._received = self._requeue_received = 0
        self._requeue_handler: Handler | None = None

    def watch(self, numbers: Collection[signal.Signals]) -> None:
        if numbers and not self.wanted:
            self._shield_workers()
        self.wanted.update(numbers)

    def install(self) -> None:
        """On all ranks. Lightning has just set its own handlers, and its teardown restores the earlier ones."""
        found = {number: lightning_signals.handlers_of(self._trainer, number) for number in signal.valid_signals()}
        self.under_submitit = self._run.ranks.any(any(each.resubmit for each in found.values()))
        if self.under_submitit:
            self._run.use(SecondSignal).spare(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.SIGTERM in self.wanted:
            # Lightning would exit before the save. Its broadcast also waits for the device at every step.
            self._run.on(Event.SIGTERM_CHECK, partial(lightning_signals.without_exit, self._trainer))
            self._run.on(Event.SIGTERM_BROADCAST, lambda broadcast: None)
        for number, handlers in found.items():
            self._requeue_handler = handlers.requeue or handlers.resubmit or self._requeue_handler
            if handlers.requeue or handlers.resubmit or number in self.wanted:
                signal.signal(number, partial(self._handle, handlers))

    def received(self) -> int:
        """One of the wanted signals, or 0. Other code may set the Trainer's flag, as from a handler of its own."""
        is_flagged = signal.SIGTERM in self.wanted and self._trainer.received_sigterm and not self.under_submitit
        return self._received or (int(signal.SIGTERM) if is_flagged else 0)

    def requeue_received(self) -> int:
        """The signal on which Lightning or submitit would requeue the job, or 0."""
        return self._requeue_received

    def ends_run(self, number: int) -> bool:
        """submitit ignores SIGTERM, and waits for its own signal to requeue the job."""
        return not (self.under_submitit and number == signal.SIGTERM)

    def tell_trainer(self, number: int) -> None:
        if number == signal.SIGTERM and self.ends_run(number):
            lightning_signals.note_sigterm(self._trainer)

    def forget(self) -> None:
        """The run goes on after this signal."""
        self._received = 0

    def requeue(self, number: int) -> None:
        """Call the handler that ours has put off. All ranks do so together."""
        self._requeue_received = 0
        if number and self._requeue_handler:
            self._requeue_handler(number, None)

    def _handle(self, handlers: Handlers, number: int, frame: Any) -> None:
        if handlers.requeue or handlers.resubmit:
            self._requeue_received = number
        if number in self.wanted:
            self._received = number
            self.tell_trainer(number)
            if self.ends_run(number):  # We may be waiting for a write. A handler must take no lock.
                _thread.start_new_thread(self._stop_remote_retries, ())
        for handler in handlers.users:
            handler(number, frame)

    def _shield_workers(self) -> None:
        run, shield = self._run, WorkerShield(self.wanted)
        run.on(Event.BEFORE_TRAIN_ITERATOR, lambda: shield.cover(run.loaders.train))
        run.on(Event.BEFORE_VAL_ITERATOR, lambda: shield.cover(run.loaders.evaluation))
        run.on(Event.BEFORE_WORKERS, shield.cover)
        run.on_close(shield.close)
