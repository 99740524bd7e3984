"""On a signal to any rank, when time is up, or on `ckpt-hooks stop`, all ranks save one step and exit."""

import signal
from collections.abc import Collection
from dataclasses import replace

from lightning_ckpt_hooks.bridge import signals as lightning_signals
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import delegates_writing
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.rounds import EvalRounds
from lightning_ckpt_hooks.preemption.deadline import Deadline
from lightning_ckpt_hooks.preemption.signals import Signals
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import SaveDriver
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.save_points import SavePoints
from lightning_ckpt_hooks.saving.validated.swaps import Swaps

TIME_IS_UP = 75
"""The exit status that asks to be run again: EX_TEMPFAIL."""


class Preemption:
    """The driver calls `add_stop` before each save point, and `exit_if_stopped` after it."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        self._points, self._driver, self._swaps = run.use(SavePoints), run.use(SaveDriver), run.use(Swaps)
        self._flags, self._rounds = run.use(BatchFlags), run.use(EvalRounds)
        self._signals = Signals(run, run.use(Folders).stop_remote_retries)
        self._deadlines: list[Deadline] = []
        self._signal = self._flags.flag(self._signals.received)
        self._requeue = self._flags.flag(self._signals.requeue_received)
        self._time_is_up = self._flags.flag(lambda: any(each.is_near() for each in self._deadlines))
        self._was_asked = self._may_leave_validation = False
        self._driver.add_preemption(self)
        run.on(Event.RESTORED, self._start, Order.TRACK)
        run.on(Event.BEFORE_VALIDATION, self._watch_validation, Order.EXIT)
        run.on(Event.VALIDATION_END, lambda: self._rounds.call_each_round(None), Order.TRACK)
        run.on(Event.TRAIN_DONE, self._after_training, Order.EXIT)

    def watch(self, numbers: Collection[signal.Signals]) -> None:
        self._signals.watch(numbers)

    def stop_after(self, seconds: float) -> None:
        self._deadlines.append(Deadline(self._run, seconds))

    def stop_on_request(self) -> None:
        """All ranks call this."""
        self._was_asked = True

    def add_stop(self, point: SavePoint) -> SavePoint:
        number, out_of_time = self._signal.value, self._is_out_of_time
        self._signals.tell_trainer(number)
        if out_of_time or (number and self._signals.ends_run(number)):
            self._driver.expect_exit()
        return (
            replace(point, signal=number, out_of_time=out_of_time)
            if point.stepped and (number or out_of_time)
            else point
        )

    def exit_if_stopped(self, point: SavePoint) -> None:
        if point.stepped:
            self._note_stop_point()
            if not point.final:  # After the final save, training ends as it always does.
                self._exit_if(self._is_out_of_time)

    @property
    def _is_out_of_time(self) -> bool:
        """submitit's handler saves nothing, and exits. So its signal counts as the end of our time."""
        return bool(self._time_is_up.value or self._was_asked or (self._signals.under_submitit and self._requeue.value))

    def _start(self) -> None:
        if self._signals.wanted or self._deadlines:
            self._signals.install()

    def _note_stop_point(self) -> None:
        for deadline in self._deadlines:
            deadline.note_stop_point()

    # A stop interrupts a long validation, which runs again after the resume.

    def _watch_validation(self) -> None:
        stopping = self._run.progress.stopping
        if self._points.here().stepped and not (stopping or delegates_writing(self._trainer)):
            self._may_leave_validation = True
            if self._swaps.are_possible:
                self._swaps.watch()
            self._rounds.call_each_round(self._leave_validation_if_stopped)

    def _leave_validation_if_stopped(self) -> None:
        self._flags.sync()
        self._note_stop_point()
        point = self._driver.agree(self._points.here())
        if point.exiting and self._may_leave_validation:
            self._may_leave_validation = False
            if not self._ranks.any(self._swaps.have_changed()):  # A hook must get to swap its weights out again.
                self._driver.after_batch(point)

    # The exit.

    def _after_training(self) -> None:
        self._signals.tell_trainer(self._signal.value)
        if self._signals.under_submitit:
            self._requeue.take()  # Nothing is left for another job to do.
        self._exit_if(out_of_time=False)

    def _exit_if(self, out_of_time: bool) -> None:
        number, requeue = self._signal.take(), self._requeue.take()
        if not self._signals.ends_run(number):
            self._signals.forget()
            number = 0
        if number or out_of_time:
            self._exit(128 + (number or requeue) if number or requeue else TIME_IS_UP, requeue)
        if requeue:  # Lightning's handler saves and requeues, and training goes on until the job is ended.
            self._run.use(PendingSave).finish()
            self._signals.requeue(requeue)

    def _exit(self, status: int, requeue: int) -> None:
        if status == TIME_IS_UP:  # torchrun starts the job again after any status but 0.
            stop = {"cause": self._cause(status), "status": 0 if self._was_asked else status}
            self._run.use(Folders).note(stopped=stop)
        try:
            self._driver.end(finished=False)
            if self._ranks.is_global_zero:
                log.info(f"{self._cause(status)}: step {self._trainer.global_step} is saved. Exiting.")
        finally:
            lightning_signals.stop_watching_ranks()
            try:
                self._signals.requeue(requeue)
            finally:
                self._ranks.any(True)  # No rank exits before rank 0 has stopped watching, and has requeued the job.
        raise lightning_signals.exit_exception(self._trainer, status)

    def _cause(self, status: int) -> str:
        if status != TIME_IS_UP:
            return signal.Signals(status - 128).name
        return "Stopped by `ckpt-hooks stop`" if self._was_asked else "The time of `stop_after` is up"
