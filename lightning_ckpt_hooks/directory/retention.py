"""Which of a saver's files a new one makes obsolete. These rules only decide, and change nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_ckpt_hooks.directory.series import Series
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.policy.scores import Monitor

Exists = Callable[[FileMetadata], bool]
"""False for a file that was deleted by hand, which does not count towards a limit."""
_CHECKED = 64
"""How many of its files a saver looks for on disk, so that a save does not slow as files add up."""


@dataclass(frozen=True)
class KeepLatest:
    """The newest `last` files (None is all), and those whose step is a multiple of `milestone`."""

    last: int | None = None
    milestone: int | None = None
    stride: int = 1
    """Steps in a batch. With several optimizers, the first step past a multiple stands for it."""
    one_per_epoch: bool = False

    def obsolete(self, new: FileMetadata, good: Series, diverged: Series, exists: Exists) -> list[FileMetadata]:
        """Diverged files are counted apart, so that they push no good one out."""
        if new.diverged:
            others = [each for each in diverged.by_age if each.step != new.step]
            surplus = 0 if self.last is None else max(len(others) - self.last + 1, 0)
            return [each for each in diverged.by_age if each.step == new.step] + others[:surplus]
        redone = good.at(new.epoch, None if self.one_per_epoch else new.step)  # After a resume from an older file.
        for each in redone:
            good = good.minus(each)
        passed = (each for each in diverged.by_age if each.step == new.step or (self.last and each.step < new.step))
        return [*redone, *self._expired(good.by_age, exists, were_pruned=good.has_grown), *passed]

    def surplus(self, files: Series, exists: Exists) -> list[FileMetadata]:
        """The files that already exceed the limit."""
        return self._expired(files.by_age[:-1], exists, were_pruned=False)

    def _expired(self, earlier: Sequence[FileMetadata], exists: Exists, *, were_pruned: bool) -> list[FileMetadata]:
        """What one more file pushes out. If these limits have been applied before, the oldest are all milestones."""
        if self.last is None or len(earlier) < self.last:
            return []
        places, end, gone = self.last - 1, len(earlier), []
        while places and end > max(len(earlier) - _CHECKED, 0):
            end -= 1
            if exists(earlier[end]):
                places -= 1
            else:
                gone.append(earlier[end])
        end = max(end - places, 0)
        old = earlier[max(end - _CHECKED, 0) if were_pruned else 0 : end]
        return [each for each in (*gone, *reversed(old)) if not self._is_milestone(each)]

    def _is_milestone(self, entry: FileMetadata) -> bool:
        return bool(self.milestone and entry.step % self.milestone < self.stride)


class Outlook(NamedTuple):
    """The ranking as it will be once a file is committed."""

    best: float
    to_beat: float | None
    """None while there is room for another file."""


@dataclass(frozen=True)
class KeepBest:
    """The `top_k` files with the best scores. -1 keeps all."""

    monitor: Monitor
    top_k: int

    def admits(self, score: float, files: Series, exists: Exists) -> bool:
        if self.top_k == 0 or not math.isfinite(score):
            return False
        ranked = () if self.top_k == -1 else self._ranked(files, exists)[0]
        return not ranked or len(ranked) < self.top_k or self.monitor.beats(score, ranked[self.top_k - 1].score)

    def outlook(self, score: float, files: Series, exists: Exists) -> Outlook:
        """For a score that is admitted."""
        first = next(filter(exists, files.by_rank), None)
        best = score if first is None or self.monitor.gain(score, first.score or 0) > 0 else first.score or 0
        if self.top_k == 1:
            return Outlook(best, score)
        last_that_stays = self._ranked(files, exists)[0][self.top_k - 2 : self.top_k - 1] if self.top_k > 1 else ()
        scores = [score, *(each.score or 0 for each in last_that_stays)]
        return Outlook(best, min(scores, key=lambda each: self.monitor.gain(each, 0)) if last_that_stays else None)

    def obsolete(self, new: FileMetadata, good: Series, diverged: Series, exists: Exists) -> list[FileMetadata]:
        if self.top_k == -1:
            return []
        ranked, gone = self._ranked(good, exists)
        return [*ranked[self.top_k - 1 :], *gone]

    def surplus(self, files: Series, exists: Exists) -> list[FileMetadata]:
        return list(files.by_rank[self.top_k :]) if self.top_k > 0 else []

    def _ranked(self, files: Series, exists: Exists) -> tuple[Sequence[FileMetadata], list[FileMetadata]]:
        """The files that exist, best first, and those that are gone."""
        checked = files.by_rank[:_CHECKED]
        gone = [each for each in checked if not exists(each)]
        ranked = (*(each for each in checked if each not in gone), *files.by_rank[_CHECKED:]) if gone else files.by_rank
        return ranked, gone


Keep = KeepLatest | KeepBest
