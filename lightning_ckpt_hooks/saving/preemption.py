"""On a signal to any rank, all ranks save one step and exit. The handler only sets a flag."""

import signal
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge import signals as lightning_signals
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.signals import Handler, Handlers
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.rounds import EvalRounds
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.checkpointer import Checkpointer
from lightning_ckpt_hooks.saving.fingerprint import Fingerprint, ParametersBeforeValidation
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.save_points import SavePoints
from lightning_ckpt_hooks.torch_state.worker_shield import WorkerShield


class Preemption:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        self._points, self._checkpointer = run.use(SavePoints), run.use(Checkpointer)
        self._position, self._flags, self._rounds = run.use(Position), run.use(BatchFlags), run.use(EvalRounds)
        self._parameters = run.use(ParametersBeforeValidation)
        self._wanted: set[signal.Signals] = set()
        self._received = self._requeue_received = self._requeue_agreed = 0
        self._requeue_handler: Handler | None = None
        self._before_validation: Fingerprint | None = None
        self._flags.add(lambda: self._received, self._agree_on_signal)
        self._flags.add(lambda: self._requeue_received, self._agree_on_requeue)
        shield = WorkerShield(self._wanted)
        run.on(Event.BEFORE_TRAIN_ITERATOR, lambda: shield.cover(run.loaders.train))
        run.on(Event.BEFORE_VAL_ITERATOR, lambda: shield.cover(run.loaders.evaluation))
        run.on(Event.BEFORE_WORKERS, shield.cover)
        run.on_close(shield.close)
        run.on(Event.RESTORED, self._install_handlers, Order.TRACK)
        run.on(Event.BEFORE_VALIDATION, self._watch_validation, Order.EXIT)
        run.on(Event.VALIDATION_END, self._stop_watching, Order.TRACK)
        run.on(Event.SAVE_POINT, self._after_save_point, Order.EXIT)
        run.on(Event.TRAIN_DONE, self._obey, Order.EXIT)

    def watch(self, numbers: Iterable[signal.Signals]) -> None:
        self._wanted.update(numbers)

    def _install_handlers(self) -> None:
        """Lightning has just set its own, and its teardown restores the earlier ones."""
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.SIGTERM in self._wanted:
            # Lightning would exit before the save. Its broadcast also waits for the device at every step.
            self._run.on(Event.SIGTERM_CHECK, partial(lightning_signals.without_exit, self._trainer))
            self._run.on(Event.SIGTERM_BROADCAST, lambda broadcast: None)
        for number in signal.valid_signals():
            # Lightning's own handlers run collectives, which hang unless all ranks are in them at once.
            handlers = lightning_signals.handlers_of(self._trainer, number)
            if handlers.requeue:
                self._requeue_handler = handlers.requeue
            if handlers.requeue or number in self._wanted:
                signal.signal(number, partial(self._handle, handlers))

    def _handle(self, handlers: Handlers, number: int, frame: Any) -> None:
        if handlers.requeue:
            self._requeue_received = number
        if number in self._wanted:
            self._received = number
            self._tell_trainer(number)
        for handler in handlers.users:
            handler(number, frame)

    def _tell_trainer(self, number: int) -> None:
        if number == signal.SIGTERM:
            lightning_signals.note_sigterm(self._trainer)

    def _agree_on_signal(self, number: int) -> None:
        self._points.signal = number
        self._tell_trainer(number)

    def _agree_on_requeue(self, number: int) -> None:
        self._requeue_agreed = number

    def _watch_validation(self) -> None:
        if self._position.stepped and not self._run.progress.stopping and not self._checkpointer.backend.delegates:
            self._before_validation = self._parameters.get()
            self._rounds.watch = self._leave_validation_if_signalled

    def _stop_watching(self) -> None:
        self._rounds.watch = None

    def _leave_validation_if_signalled(self) -> None:
        self._flags.sync()
        if self._points.signal and (before := self._before_validation):
            # A hook that has swapped averaged weights in must get to swap them out again.
            self._before_validation = None
            if not self._ranks.any(not before.matches(Fingerprint(self._trainer.lightning_module.parameters()))):
                self._points.save_here()

    def _after_save_point(self, at: SavePoint) -> None:
        if at.stepped and not at.final:  # After the final save, training ends as it always does.
            self._obey()

    def _obey(self) -> None:
        number, requeue = self._points.signal, self._requeue_agreed
        if number or requeue:
            self._checkpointer.finish()
        if requeue:
            self._requeue_received = self._requeue_agreed = 0
            if self._requeue_handler:
                self._requeue_handler(requeue, None)
        if number:
            if self._ranks.is_global_zero:
                log.info(f"{signal.Signals(number).name}: step {self._trainer.global_step} is saved. Exiting.")
            lightning_signals.stop_watching_ranks()
            self._ranks.any(True)  # No rank exits before rank 0 has stopped watching.
            raise lightning_signals.exit_exception(self._trainer, 128 + number)
