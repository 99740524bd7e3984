"""When each public hook and each seam last came, for the assertions about their order."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.events import Event

Point = Event | str
"""An event, or the name of a public hook."""


class Counts(NamedTuple):
    scheduler_steps: int = 0
    logging_steps: int = 0
    epochs_processed: int = 0
    epochs_completed: int = 0


class Timeline:
    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer.fit_loop.epoch_loop
        self._epochs: Any = trainer.fit_loop.epoch_progress
        self._clock = 0
        self._marks: dict[Point, tuple[int, tuple[int, ...]]] = {}

    def _counts(self) -> tuple[int, ...]:
        loop, epochs = self._loop, self._epochs.total
        return loop.scheduler_progress.total.completed, loop._batches_that_stepped, epochs.processed, epochs.completed

    def mark(self, point: Point) -> None:
        self._clock += 1
        self._marks[point] = self._clock, self._counts()

    def has_come(self, point: Point) -> bool:
        return point in self._marks

    def came_since(self, point: Point, other: Point) -> bool:
        """Whether `point` has come since `other` last did."""
        return self.has_come(point) and (other not in self._marks or self._marks[point] > self._marks[other])

    def counted(self, start: Point, end: Point | None = None) -> Counts:
        """What Lightning has counted from one point to another, or to now."""
        later = self._counts() if end is None else self._marks[end][1]
        return Counts(*(now - then for now, then in zip(later, self._marks[start][1], strict=True)))
