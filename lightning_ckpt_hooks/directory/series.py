"""The files of one saver, in the orders that a save needs, so that it does not slow as they add up."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_ckpt_hooks.formats.metadata import FileMetadata

Files = tuple[FileMetadata, ...]
Key = Callable[[FileMetadata], Any]


def rank(entry: FileMetadata) -> tuple[float, int]:
    """Sorts the best first. It is the one ranking: of the best saver, of exports, and of `best_checkpoint`."""
    score = entry.score or 0
    return -score if entry.mode == "max" else score, -entry.order if entry.ties == "last" else entry.order


_PLACE: Key = attrgetter("epoch", "step")
_KEYS: tuple[Key, Key, Key] = attrgetter("order"), rank, _PLACE


class Series(NamedTuple):
    """Immutable, so one thread can read it while another commits."""

    by_age: Files = ()
    """Oldest first."""
    by_rank: Files = ()
    by_place: Files = ()
    has_grown: bool = False
    """A file has been added since the folder was read, so the saver's present limits have been applied."""

    @classmethod
    def of(cls, entries: Iterable[FileMetadata]) -> "Series":
        given = list(entries)
        by_age, by_rank, by_place = (tuple(sorted(given, key=key)) for key in _KEYS)
        return cls(by_age, by_rank, by_place)

    @property
    def newest(self) -> FileMetadata | None:
        return self.by_age[-1] if self.by_age else None

    def at(self, epoch: int, step: int | None = None) -> Files:
        first, last = ((epoch, -1), (epoch + 1, -1)) if step is None else ((epoch, step), (epoch, step + 1))
        files = self.by_place
        return files[bisect_left(files, first, key=_PLACE) : bisect_left(files, last, key=_PLACE)]

    def plus(self, entry: FileMetadata) -> "Series":
        by_age, by_rank, by_place = (_plus(files, entry, key) for files, key in zip(self[:3], _KEYS, strict=True))
        return Series(by_age, by_rank, by_place, has_grown=True)

    def minus(self, entry: FileMetadata) -> "Series":
        by_age, by_rank, by_place = (_minus(files, entry, key) for files, key in zip(self[:3], _KEYS, strict=True))
        return Series(by_age, by_rank, by_place, self.has_grown)


def _plus(files: Files, entry: FileMetadata, key: Key) -> Files:
    at = bisect_right(files, key(entry), key=key)
    return files[:at] + (entry,) + files[at:]  # noqa: RUF005  Unpacking would be slower.


def _minus(files: Files, entry: FileMetadata, key: Key) -> Files:
    at = files.index(entry, bisect_left(files, key(entry), key=key))
    return files[:at] + files[at + 1 :]
