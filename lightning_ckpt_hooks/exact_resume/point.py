"""The point in the loops from which a checkpoint saved now would resume."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase, loop_state
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run


@dataclass(frozen=True)
class Bookmark:
    phase: Phase
    loops: dict[str, Any]
    previous_step: int
    rank_state: Any


class ResumePoint:
    def __init__(self, run: Run) -> None:
        self._run, self._progress, self._position = run, run.progress, run.use(Position)
        self.phase: Phase = "unstarted"
        self._capture_rank: Callable[[], Any] = lambda: None
        self._held: Bookmark | None = None
        """Saved instead of the current point during a validation, or a stop that a longer run would not make."""
        self._validation_forced = False
        self.has_rest_to_run = False
        """An exact resume is about to run the rest of the loaded batch or epoch."""
        self._loaded_loops: dict[str, Any] | None = None
        run.on(Event.STATE_LOADED, self._note_loops)
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.MEASURE)
        run.on(Event.VALIDATION_END, self._end_validation, Order.TRACK)
        run.on(Event.BATCH_DONE, self._leave_batch, Order.TRACK)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._end_epoch, Order.TRACK)
        run.on(Event.EPOCH_DONE, partial(self._enter, "between_epochs"), Order.TRACK)

    def follow_all_saves(self, capture_rank: Callable[[], Any]) -> None:
        """Also track the phases in which only other callbacks save, and put this rank's state in each bookmark."""
        self._capture_rank = capture_rank
        self._run.on(Event.EPOCH_START, partial(self._enter, "inside"), Order.DECIDE)
        self._run.on(Event.BATCH_START, partial(self._enter, "inside"), Order.TRACK)
        self._run.on(Event.BATCH_TRAINED, partial(self._enter, "batch_ending"), Order.TRACK)

    def expect_rest(self) -> None:
        self.has_rest_to_run = True

    def resume_at(self, phase: Phase) -> None:
        self.phase = phase

    def _note_loops(self, checkpoint: dict[str, Any]) -> None:
        self._loaded_loops = copy.deepcopy(checkpoint.get("loops", {}).get("fit_loop"))

    def loops(self) -> dict[str, Any]:
        if self.phase == "unstarted" and self._loaded_loops:
            return self._loaded_loops
        return self._held.loops if self._held else loop_state(self._run.trainer, self.phase)

    def bookmark(self) -> Bookmark:
        return self._held or Bookmark(self.phase, self.loops(), self._position.previous_step, self._capture_rank())

    def _enter(self, phase: Phase) -> None:
        self.phase = phase

    def _hold(self) -> None:
        """Make the current point the one to resume from. The rank state of an earlier hold is kept."""
        earlier, self._held = self._held, None
        self._held = replace(earlier, phase=self.phase, loops=self.loops()) if earlier else self.bookmark()

    def _start_validation(self) -> None:
        self._validation_forced, self.phase = self._progress.validation_is_forced(), "validation_due"
        self._hold()

    def _end_validation(self) -> None:
        self.phase = "validation_ending"
        if not self._validation_forced:
            self._held = None

    def _leave_batch(self) -> None:
        self.phase = "between_batches"
        if self._progress.last_batch:
            return
        if self._progress.stopping:  # A longer run would go on with this epoch, so a resume must.
            self._hold()
        else:
            self._held = None

    def _end_epoch(self) -> None:
        self.phase = "epoch_ending"
        if self._position.epoch_finished:
            self._held = None
