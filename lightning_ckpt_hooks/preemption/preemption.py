"""On a signal to any rank, when time is up, or on an order, all ranks save one step and exit."""

import _thread
import signal
import threading
from collections.abc import Collection
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge import signals as lightning_signals
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.signals import TIME_IS_UP, Handler, Handlers
from lightning_ckpt_hooks.bridge.strategies import stable_parameters
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.rounds import EvalRounds
from lightning_ckpt_hooks.preemption.deadline import Deadline
from lightning_ckpt_hooks.preemption.second_signal import SecondSignal
from lightning_ckpt_hooks.preemption.worker_shield import WorkerShield
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import Checkpointer
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.save_points import SavePoints
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint, ParametersBeforeValidation


class Preemption:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        self._points, self._checkpointer = run.use(SavePoints), run.use(Checkpointer)
        self._position, self._flags, self._rounds = run.use(Position), run.use(BatchFlags), run.use(EvalRounds)
        self._parameters = run.use(ParametersBeforeValidation)
        self._wanted: set[signal.Signals] = set()
        self._received = self._requeue_received = self._requeue_agreed = 0
        self._requeue_handler: Handler | None = None
        self._under_submitit = self._was_ordered = False
        self._deadlines: list[Deadline] = []
        self._before_validation: Fingerprint | None = None
        self._flags.add(self._own_signal, self._agree_on_signal, first=True)
        self._flags.add(lambda: self._requeue_received, self._agree_on_requeue, first=True)
        run.on(Event.RESTORED, self._install_handlers, Order.TRACK)
        run.on(Event.BEFORE_VALIDATION, self._watch_validation, Order.EXIT)
        run.on(Event.VALIDATION_END, self._stop_watching, Order.TRACK)
        run.on(Event.SAVE_POINT, self._after_save_point, Order.EXIT)
        run.on(Event.TRAIN_DONE, self._after_training, Order.EXIT)

    def watch(self, numbers: Collection[signal.Signals]) -> None:
        if numbers and not self._wanted:
            self._shield_workers()
        self._wanted.update(numbers)

    def _shield_workers(self) -> None:
        run = self._run
        shield = WorkerShield(self._wanted)
        run.on(Event.BEFORE_TRAIN_ITERATOR, lambda: shield.cover(run.loaders.train))
        run.on(Event.BEFORE_VAL_ITERATOR, lambda: shield.cover(run.loaders.evaluation))
        run.on(Event.BEFORE_WORKERS, shield.cover)
        run.on_close(shield.close)

    def stop_after(self, seconds: float) -> None:
        self._deadlines.append(deadline := Deadline(self._run, seconds))
        self._flags.add(deadline.is_near, self._agree_on_time, first=True)

    def stop_on_order(self) -> None:
        """All ranks call this."""
        self._was_ordered = True
        self._agree_on_time(0)

    def _install_handlers(self) -> None:
        """Lightning has just set its own, and its teardown restores the earlier ones."""
        if not (self._wanted or self._deadlines):
            return
        found = {number: lightning_signals.handlers_of(self._trainer, number) for number in signal.valid_signals()}
        self._under_submitit = self._ranks.any(any(each.resubmit for each in found.values()))
        if self._under_submitit:
            self._run.use(SecondSignal).spared.add(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.SIGTERM in self._wanted:
            # Lightning would exit before the save. Its broadcast also waits for the device at every step.
            self._run.on(Event.SIGTERM_CHECK, partial(lightning_signals.without_exit, self._trainer))
            self._run.on(Event.SIGTERM_BROADCAST, lambda broadcast: None)
        for number, handlers in found.items():
            # Lightning's own handlers run collectives, which hang unless all ranks are in them at once.
            self._requeue_handler = handlers.requeue or handlers.resubmit or self._requeue_handler
            if handlers.requeue or handlers.resubmit or number in self._wanted:
                signal.signal(number, partial(self._handle, handlers))

    def _handle(self, handlers: Handlers, number: int, frame: Any) -> None:
        if handlers.requeue or handlers.resubmit:
            self._requeue_received = number
        if number in self._wanted:
            self._received = number
            self._tell_trainer(number)
            if not self._goes_on_after(number):  # We may be waiting for a write. `hurry` takes locks.
                _thread.start_new_thread(self._checkpointer.folders.hurry, ())
        for handler in handlers.users:
            handler(number, frame)

    def _own_signal(self) -> int:
        """Other code may set the Trainer's flag, as from a handler that has taken the place of ours."""
        is_flagged = signal.SIGTERM in self._wanted and self._trainer.received_sigterm and not self._under_submitit
        return self._received or (int(signal.SIGTERM) if is_flagged else 0)

    def _goes_on_after(self, number: int) -> bool:
        """submitit ignores SIGTERM, and waits for its own signal to requeue the job."""
        return self._under_submitit and number == signal.SIGTERM

    def _tell_trainer(self, number: int) -> None:
        if number == signal.SIGTERM and not self._goes_on_after(number):
            lightning_signals.note_sigterm(self._trainer)

    def _agree_on_signal(self, number: int) -> None:
        self._points.signal = number
        self._tell_trainer(number)
        if not self._goes_on_after(number):
            self._checkpointer.expect_exit()

    def _agree_on_requeue(self, number: int) -> None:
        self._requeue_agreed = number
        if self._under_submitit:  # Its handler saves nothing, and exits.
            self._agree_on_time(number)

    def _agree_on_time(self, _: int) -> None:
        self._points.out_of_time = True
        self._checkpointer.expect_exit()

    def _watch_validation(self) -> None:
        if self._position.stepped and not self._run.progress.stopping and not self._checkpointer.backend.delegates:
            self._before_validation = self._parameters.get()
            self._rounds.watch = self._leave_validation_if_signalled

    def _stop_watching(self) -> None:
        self._rounds.watch = None

    def _leave_validation_if_signalled(self) -> None:
        self._flags.sync()
        for deadline in self._deadlines:
            deadline.note_chance()
        if self._points.point().exiting and (before := self._before_validation):
            # A hook that has swapped averaged weights in must get to swap them out again.
            self._before_validation = None
            if not self._ranks.any(not before.matches(Fingerprint(stable_parameters(self._trainer)))):
                self._points.save_here()

    def _after_save_point(self, at: SavePoint) -> None:
        if at.stepped and not at.final:  # After the final save, training ends as it always does.
            self._obey()

    def _after_training(self) -> None:
        self._points.out_of_time = False
        if self._under_submitit:
            self._requeue_agreed = 0  # Nothing is left for another job to do.
        self._obey()

    def _obey(self) -> None:
        number, requeue = self._points.signal, self._requeue_agreed
        if self._goes_on_after(number):
            self._points.signal = self._received = number = 0
        status = 128 + (number or requeue) if number or requeue else TIME_IS_UP
        if not (number or self._points.out_of_time):
            if requeue:
                self._checkpointer.finish()
                self._requeue()
            return
        try:
            self._checkpointer.end(finished=False)
            if self._ranks.is_global_zero:
                log.info(f"{self._cause(status)}: step {self._trainer.global_step} is saved. Exiting.")
        finally:
            self._leave_together()
        raise lightning_signals.exit_exception(self._trainer, status)

    def _cause(self, status: int) -> str:
        if status != TIME_IS_UP:
            return signal.Signals(status - 128).name
        return "Stopped by `ckpt-hooks stop`" if self._was_ordered else "The time of `stop_after` is up"

    def _leave_together(self) -> None:
        lightning_signals.stop_watching_ranks()
        try:
            self._requeue()
        finally:
            self._ranks.any(True)  # No rank exits before rank 0 has stopped watching, and has requeued the job.

    def _requeue(self) -> None:
        number, self._requeue_received, self._requeue_agreed = self._requeue_agreed, 0, 0
        if number and self._requeue_handler:
            self._requeue_handler(number, None)
