"""Which of a series of files to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar


class Saved(Protocol):
    @property
    def step(self) -> int: ...


S = TypeVar("S", bound=Saved)


@dataclass(frozen=True)
class Retention:
    """The newest `last` files (None is all), and those whose step is a multiple of `milestone`."""

    last: int | None = None
    milestone: int | None = None

    def expired(self, earlier: Sequence[S], exists: Callable[[S], bool]) -> list[S]:
        """What one more file pushes out. `earlier` is oldest first; a file that is gone holds no place."""
        if self.last is None:
            return []
        places, expired = self.last - 1, []
        for each in reversed(earlier):
            if places and exists(each):
                places -= 1
            elif not (self.milestone and each.step % self.milestone == 0):
                expired.append(each)
        return expired
