"""Which files may go, in a folder and in its mirror alike. These rules only decide, and change nothing.

A saver's limit names the files that are beyond it, and `surplus` spares those of them that hold training of their own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from lightning_ckpt_hooks.directory.lineage import covers
from lightning_ckpt_hooks.directory.series import Kind, Series, rank
from lightning_ckpt_hooks.formats.metadata import WHOLE, FileMetadata, Measure
from lightning_ckpt_hooks.policy.scores import Monitor

Exists = Callable[[FileMetadata], bool]
"""False for a file that was deleted by hand, which does not count towards a limit."""
Others = Callable[[], Iterable[FileMetadata]]
"""All the files of the run that could stand in for one."""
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

    def beyond(self, good: Series, diverged: Series, exists: Exists, *, thorough: bool) -> list[FileMetadata]:
        """Diverged files are counted apart, so that they push no good one out."""
        found = self._beyond(diverged, exists, thorough=thorough, milestone=None)
        if newest := good.newest:
            passed = diverged.up_to(newest.step) if self.last else diverged.at(newest.step)
            found += [each for each in passed if each.order < newest.order and each not in found]
        return self._beyond(good, exists, thorough=thorough, milestone=self.milestone) + found

    def _beyond(self, files: Series, exists: Exists, *, thorough: bool, milestone: int | None) -> list[FileMetadata]:
        """A file that has come further than the newest one is on another branch, and does not count yet."""
        behind = files.up_to(files.newest.step) if files.newest else ()
        start = 0 if thorough else max(len(behind) - 4, 0)  # Only the newest can have a twin, and it is at the end.
        redone = {id(each): each for each, later in pairwise(behind[start:]) if self._is_same(each, later)}
        behind = behind[:start] + tuple(each for each in behind[start:] if id(each) not in redone)
        expired = self._expired(behind, exists, thorough=thorough)
        return [*redone.values(), *(e for e in expired if not (milestone and e.step % milestone < self.stride))]

    def _is_same(self, one: FileMetadata, other: FileMetadata) -> bool:
        """A resume from an earlier step makes a file again."""
        return one.epoch == other.epoch and (self.one_per_epoch or one.step == other.step)

    def _expired(self, files: Sequence[FileMetadata], exists: Exists, *, thorough: bool) -> list[FileMetadata]:
        if self.last is None or len(files) <= self.last:
            return []
        places, end, gone = self.last, len(files), []
        while places and end > max(len(files) - _CHECKED, 0):
            end -= 1
            if exists(files[end]):
                places -= 1
            else:
                gone.append(files[end])
        end = max(end - places, 0)
        return [*gone, *reversed(files[0 if thorough else max(end - _CHECKED, 0) : end])]


class Outlook(NamedTuple):
    """The ranking as it will be once a file is committed."""

    best: float
    to_beat: float | None
    """None while there is room for another file."""
    measure: Measure = WHOLE
    lost: float | None = None
    """The score of a best file that has vanished with the folder."""
    is_apart: bool = False
    """The file starts a ranking of its own, beside others of its saver."""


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

    def beyond(self, good: Series, diverged: Series, exists: Exists, *, thorough: bool) -> list[FileMetadata]:
        if self.top_k == 0 or (self.top_k == -1 and not thorough):
            return []
        ranked, gone = self._ranked(good, exists)
        if thorough:  # Two branches may each have made the same file.
            first = {(each.step, each.epoch, each.score): each for each in sorted(ranked, key=rank, reverse=True)}
            gone += [each for each in ranked if first[each.step, each.epoch, each.score] is not each]
            ranked = sorted(first.values(), key=rank)
        return gone if self.top_k == -1 else [*ranked[self.top_k :], *gone]

    def _ranked(self, files: Series, exists: Exists) -> tuple[Sequence[FileMetadata], list[FileMetadata]]:
        """The files that exist, best first, and those that are gone."""
        checked = files.by_rank[:_CHECKED]
        gone = [each for each in checked if not exists(each)]
        ranked = (*(each for each in checked if each not in gone), *files.by_rank[_CHECKED:]) if gone else files.by_rank
        return ranked, gone


Keep = KeepLatest | KeepBest


def surplus(
    keep: Keep, kind: Kind, series: Mapping[Kind, Series], others: Others, exists: Exists, *, thorough: bool = True
) -> list[FileMetadata]:
    """The one rule: the files of one saver that may go.

    Unless it is `thorough`, the limit has been applied before, and only the newest and best files are looked at.
    """
    good, diverged = (series.get(kind._replace(diverged=each), Series()) for each in (False, True))
    beyond = keep.beyond(good, diverged, exists, thorough=thorough)
    going = dispensable(beyond, lambda: chain(filter(exists, good.by_age[-1:]), others()))
    return going if len(going) == len(beyond) else [each for each in beyond if each in going or not exists(each)]


def dispensable(files: list[FileMetadata], others: Others) -> list[FileMetadata]:
    """Those of `files` that can go together. A resumable one goes only for a resumable one that covers it."""
    going = {each.identity for each in files}

    def is_covered(entry: FileMetadata) -> bool:
        return any(covers(each, entry) and each.identity not in going for each in others())

    return [each for each in files if not (each.resumable and each.is_good) or is_covered(each)]
