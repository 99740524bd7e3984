"""Which of a series of files to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar


class Saved(Protocol):
    @property
    def step(self) -> int: ...


S = TypeVar("S", bound=Saved)
CHECKED = 64
"""How many of its files a saver looks for on disk, so that a save does not slow as files add up."""


@dataclass(frozen=True)
class Retention:
    """The newest `last` files (None is all), and those whose step is a multiple of `milestone`."""

    last: int | None = None
    milestone: int | None = None
    stride: int = 1
    """Steps in a batch. With several optimizers, the first step past a multiple stands for it."""

    def expired(self, earlier: Sequence[S], exists: Callable[[S], bool], *, pruned: bool = False) -> list[S]:
        """What one more file pushes out. `earlier` is oldest first; a file that is gone holds no place.

        `pruned` says that these limits have been applied before, so that the oldest are all milestones.
        """
        if self.last is None or len(earlier) < self.last:
            return []
        places, end, gone = self.last - 1, len(earlier), []
        while places and end > max(len(earlier) - CHECKED, 0):
            end -= 1
            if exists(earlier[end]):
                places -= 1
            else:
                gone.append(earlier[end])
        end = max(end - places, 0)
        old = earlier[max(end - CHECKED, 0) if pruned else 0 : end]
        return [each for each in (*gone, *reversed(old)) if not self._is_milestone(each)]

    def _is_milestone(self, saved: Saved) -> bool:
        return bool(self.milestone and saved.step % self.milestone < self.stride)


def obsolete_among_diverged(diverged: Sequence[S], step: int, keep: int | None) -> tuple[list[S], list[S]]:
    """What a new file pushes out of the diverged ones, which are oldest first: if it is good, and if it is not."""
    redone = [each for each in diverged if each.step == step]
    if keep is None:
        return redone, redone
    others = [each for each in diverged if each.step != step]
    return [each for each in diverged if each.step <= step], redone + others[: max(len(others) - keep + 1, 0)]
