"""Where Lightning's loops stand, in a form from which they can go on."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

Phase = Literal[
    "unstarted",
    "inside",  # In a batch, or at an epoch's start. There is no exact way on from here.
    "batch_ending",  # In `on_train_batch_end`.
    "validation_due",
    "validation_ending",  # In `on_validation_end`.
    "between_batches",
    "epoch_ending",  # In `on_train_epoch_end`.
    "between_epochs",
]
AFTER_EPOCH = ("epoch_ending", "between_epochs")


@dataclass(frozen=True)
class Bookmark:
    phase: Phase
    loops: dict[str, Any]
    previous_step: int
    rank_state: Any


class Position:
    def __init__(self, trainer: Any) -> None:
        self.phase: Phase = "unstarted"
        self.previous_step = 0
        """The step at the last "batch" moment."""
        self.rank_state: Callable[[], Any] = lambda: None
        """What else a bookmark should hold."""
        self.held: Bookmark | None = None
        """Stands in for the present while training is on a path that a resumed run would not take."""
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._loop = trainer.fit_loop.epoch_loop

    @property
    def last_batch(self) -> bool:
        return bool(self._loop._num_ready_batches_reached())

    @property
    def can_stop(self) -> bool:
        return bool(self._fit_loop._can_stop_early)

    @property
    def out_of_steps(self) -> bool:
        return bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    @property
    def stopping(self) -> bool:
        """No further batch will be trained, in this epoch or another."""
        return self.out_of_steps or (self._trainer.should_stop and self.can_stop)

    @property
    def finished(self) -> bool:
        # `fit_loop.done` would print.
        return self.stopping or 0 <= self._trainer.max_epochs <= self._fit_loop.epoch_progress.current.processed

    @property
    def batches_done(self) -> int:
        return int(self._loop.batch_progress.total.ready)

    @property
    def batches_left(self) -> float:
        """Until `max_epochs` or `max_steps`. Infinite if neither tells."""
        trainer, left = self._trainer, math.inf
        if trainer.max_epochs >= 0:
            epochs = trainer.max_epochs - trainer.current_epoch
            left = epochs * trainer.num_training_batches - self._loop.batch_progress.current.ready
        if trainer.max_steps >= 0 and trainer.global_step:
            left = min(left, (trainer.max_steps - trainer.global_step) * self._batches_per_step)
        return max(left, 0)

    @property
    def _batches_per_step(self) -> float:
        manual = not self._trainer.lightning_module.automatic_optimization
        return float(self.batches_done / self._trainer.global_step if manual else self._trainer.accumulate_grad_batches)

    @property
    def total_epochs(self) -> int | None:
        trainer, left = self._trainer, self.batches_left
        if math.isinf(left) or math.isinf(trainer.num_training_batches):
            return trainer.max_epochs if trainer.max_epochs >= 0 else None
        to_go = round(self._loop.batch_progress.current.ready + left)
        return int(trainer.current_epoch + math.ceil(to_go / trainer.num_training_batches))

    def validation_is_forced(self) -> bool:
        """Lightning validates when asked to stop, even where no validation is scheduled."""
        if not self._trainer.should_stop:
            return False
        self._trainer.should_stop = False
        try:
            return not self._loop._should_check_val_fx(self._fit_loop._data_fetcher)
        finally:
            self._trainer.should_stop = True

    def bookmark(self) -> Bookmark:
        return self.held or Bookmark(self.phase, self.loops(), self.previous_step, self.rank_state())

    def hold(self) -> None:
        """Keep the present as the place to resume from. What an earlier hold has kept of this rank stays."""
        earlier, self.held = self.held, None
        self.held = replace(earlier, phase=self.phase, loops=self.loops()) if earlier else self.bookmark()

    def loops(self) -> dict[str, Any]:
        """The state of the fit loop, made such that stock Lightning also takes the right next step."""
        if self.held:
            return self.held.loops
        state: dict[str, Any] = self._fit_loop.state_dict()
        batches, validation = state["epoch_loop.batch_progress"], state["epoch_loop.val_loop.batch_progress"]
        if self.phase in AFTER_EPOCH:
            finished = state["epoch_progress"]["current"]["processed"]
            for counts in state["epoch_progress"].values():
                counts.update(dict.fromkeys(counts, finished))
            _restart(batches)  # Or, with `max_steps` set, the next epoch would be taken as done.
        elif self.phase == "batch_ending":
            batches["total"]["completed"] += 1
            batches["current"]["completed"] += 1
        elif self.phase == "validation_due":
            # Stock Lightning validates on resume only if a validation batch looks unfinished.
            _restart(validation)
            validation["total"].update(ready=1, started=1, processed=0, completed=0)
        return state

    @contextmanager
    def in_finished_epoch(self) -> Iterator[None]:
        """Between two epochs, make `trainer.current_epoch` the one that has just ended."""
        self._fit_loop.epoch_progress.current.completed -= 1
        try:
            yield
        finally:
            self._fit_loop.epoch_progress.current.completed += 1


def _restart(progress: dict[str, Any]) -> None:
    progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)
