"""Whether the model is at a whole optimizer step, at any moment that an exception may choose."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import loop_state
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.validated.swaps import Swaps


class WholeStep:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._point, self._position = run.use(ResumePoint), run.use(Position)
        self._swaps, self._progress = run.use(Swaps), run.progress
        self._applying = self._holds_interrupt = False
        self._interrupt: Callable[[], object] | None = None
        self._versions: list[int] | None = None
        """The parameters' `_version` counters at the batch's start, until its optimizer step is done."""
        self._unfinished_scheduler_steps = 0
        self._mark: tuple[int, int, dict[str, Any]] | None = None
        """The step, the epoch and the loops at the last point between two steps."""
        self.first_step: int | None = None
        run.on(Event.RESTORED, self._start)
        run.on(Event.BATCH_START, self._start_batch)
        run.on(Event.STEP_BEGINS, self._begin_step)
        run.on(Event.BATCH_TRAINED, self._end_step)
        run.on(Event.BATCH_LOGGED, self._pass_interrupt_on, Order.EXIT)
        run.on(Event.BEFORE_VALIDATION, self._swaps.watch, Order.EXIT)
        run.on(Event.BATCH_DONE, self._note_mark)
        run.on(Event.EPOCH_DONE, self._note_mark)

    def obstacle(self) -> str | None:
        """Why the present state must not be saved."""
        in_scheduler = self._progress.unfinished_scheduler_steps != self._unfinished_scheduler_steps
        if self._applying or in_scheduler or self._versions not in (None, self._read_versions()):
            return "it came while an optimizer step was being applied"
        if self._swaps.have_changed():
            return "a hook had swapped other weights in for the validation"
        return None

    def place(self) -> tuple[int, dict[str, Any]]:
        """The epoch and the state of the loops from which training would go on."""
        if self._point.phase in ("validation_due", "validation_ending", "epoch_ending"):
            return self._position.epoch, self._point.loops()
        if self._mark and self._mark[0] == self._trainer.global_step:
            return self._mark[1:]
        return self._trainer.current_epoch, loop_state(self._trainer, "batch_ending")

    def _start(self) -> None:
        self.first_step = self._trainer.global_step
        self._unfinished_scheduler_steps = self._progress.unfinished_scheduler_steps  # A stock file may count one.
        if threading.current_thread() is threading.main_thread() and callable(own := signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, partial(self._hold_interrupt, own))

    def _hold_interrupt(self, handler: Callable[..., Any], number: int, frame: Any) -> None:
        """Ctrl-C waits for the end of a step that is being applied."""
        self._interrupt = partial(handler, number, frame)
        if not self._holds_interrupt:
            self._pass_interrupt_on()

    def _pass_interrupt_on(self) -> None:
        interrupt, self._interrupt, self._holds_interrupt = self._interrupt, None, False
        if interrupt:
            interrupt()

    def _read_versions(self) -> list[int]:
        """An optimizer that steps in the backward pass, or past Lightning's wrapper, shows only here."""
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return [each._version for group in groups for each in group["params"]]

    def _start_batch(self) -> None:
        self._versions = self._read_versions()

    def _begin_step(self) -> None:
        self._applying = self._holds_interrupt = True

    def _end_step(self) -> None:
        self._applying, self._versions = False, None

    def _note_mark(self) -> None:
        self._versions = None
        if self._position.stepped:
            self._mark = self._trainer.global_step, self._position.epoch, self._point.loops()
