"""Which of a series of files to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar


class Saved(Protocol):
    @property
    def step(self) -> int: ...


S = TypeVar("S", bound=Saved)
_CHECKED = 64
"""How many of the newest files are looked for on disk, so that a save does not slow as files add up."""


@dataclass(frozen=True)
class Retention:
    """The newest `last` files (None is all), and those whose step is a multiple of `milestone`."""

    last: int | None = None
    milestone: int | None = None
    stride: int = 1
    """Steps in a batch. With several optimizers, the first step past a multiple stands for it."""

    def expired(self, earlier: Sequence[S], exists: Callable[[S], bool]) -> list[S]:
        """What one more file pushes out. `earlier` is oldest first; a file that is gone holds no place."""
        if self.last is None or len(earlier) < self.last:
            return []
        places, expired = self.last - 1, []
        for age, each in enumerate(reversed(earlier)):
            if places and (age >= _CHECKED or exists(each)):
                places -= 1
            elif not (self.milestone and each.step % self.milestone < self.stride):
                expired.append(each)
        return expired
