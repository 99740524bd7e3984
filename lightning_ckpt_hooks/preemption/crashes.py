"""After an exception on any rank, rank 0 finishes its write, and saves the last whole step if that is asked for."""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.launcher import is_spawned, note_interruption
from lightning_ckpt_hooks.bridge.signals import delay_kill
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.preemption.no_collectives import NoCollectives
from lightning_ckpt_hooks.preemption.whole_step import WholeStep
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import SaveDriver
from lightning_ckpt_hooks.saving.requests import SavePoint

_SECONDS_TO_NOTICE = 10
"""How long rank 0 gets to notice that another rank has died, and then to begin a write."""


class Crashes:
    def __init__(self, run: Run) -> None:
        """Make this before the `SaveDriver`, so that it closes after that."""
        run.on_close(self._close)
        self._closed, self._noticed = threading.Event(), threading.Event()
        self._undo_guard: Callable[[], None] = lambda: None
        self._run, self._trainer, self._driver = run, run.trainer, run.use(SaveDriver)
        self._step: WholeStep | None = None
        if run.is_global_zero:
            run.on(Event.RESTORED, self._guard_files)
            run.on(Event.BEFORE_TRAIN_END, self._end_training, Order.EXIT)
            run.on(Event.EXCEPTION, self._on_exception, Order.MEASURE)
            if is_spawned(run.trainer):
                run.on(Event.RUN_STAGE, self._announcing_exception)

    def save_on_exception(self) -> None:
        if self._run.is_global_zero:
            self._step = self._run.use(WholeStep)

    def _announcing_exception(self, train: Callable[[], object]) -> object:
        try:
            return train()
        except BaseException:
            note_interruption(self._trainer)
            self._run.emit(Event.EXCEPTION)
            raise

    def _guard_files(self) -> None:
        self._undo_guard = delay_kill(self._wait_for_files)

    def _close(self) -> None:
        self._closed.set()
        self._undo_guard()

    def _end_training(self) -> None:
        self._step = None  # The hooks at the end may put other weights in.

    def _wait_for_files(self) -> None:
        """On the thread that is about to kill this process. Under NCCL, the others may wait for ever."""
        if self._step:
            self._noticed.wait(_SECONDS_TO_NOTICE)
        pulse.beat()
        while (self._noticed.is_set() or self._driver.is_saving) and pulse.silence() < _SECONDS_TO_NOTICE:
            if self._closed.wait(0.05):
                return

    def _on_exception(self) -> None:
        self._noticed.set()
        step = self._step
        if step is None or sys.exc_info()[1] is None or step.first_step in (None, self._trainer.global_step):
            return
        try:
            self._save(step)
        except Exception as error:
            with suppress(Exception):  # Even where warnings are errors, the run's own must come through.
                warn(f"Nothing was saved after the exception: {error}.")

    def _save(self, step: WholeStep) -> None:
        if obstacle := step.obstacle():
            raise RuntimeError(obstacle)
        (epoch, loops), metrics = step.place(), self._run.find(GlobalMetrics)
        at = SavePoint(epoch, self._trainer.global_step, after_error=True, values=metrics.latest if metrics else {})
        with NoCollectives() if self._trainer.world_size > 1 else nullcontext():  # type: ignore[no-untyped-call]
            if self._driver.save_after_error(at, loops):
                log.info(f"Step {at.step} is saved, after the exception.")
