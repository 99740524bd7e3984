"""The files of one saver, in the orders that a save needs, so that it does not slow as they add up."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_ckpt_hooks.directory.lineage import is_on
from lightning_ckpt_hooks.formats.metadata import WHOLE, FileMetadata, Line, Measure

Files = tuple[FileMetadata, ...]
Key = Callable[[FileMetadata], Any]


def rank(entry: FileMetadata) -> tuple[float, int]:
    """Sorts the best first. It is the one ranking: of the best saver, of exports, and of `best_checkpoint`."""
    score = entry.score or 0
    return -score if entry.mode == "max" else score, -entry.order if entry.ties == "last" else entry.order


_STEP: Key = attrgetter("step")
_KEYS: tuple[Key, Key, Key] = attrgetter("order"), rank, attrgetter("step", "epoch", "order")


class Kind(NamedTuple):
    """What the files of one series have in common."""

    owner: str | None
    measure: Measure = WHOLE
    diverged: bool = False

    @classmethod
    def of(cls, entry: FileMetadata) -> "Kind":
        return cls(entry.owner, entry.measure, bool(entry.diverged))


class Series(NamedTuple):
    """Immutable, so one thread can read it while another commits."""

    by_age: Files = ()
    """Oldest first."""
    by_rank: Files = ()
    by_step: Files = ()
    has_grown: bool = False
    """A file has been added since the folder was read, so the saver's present limits have been applied."""

    @classmethod
    def of(cls, entries: Iterable[FileMetadata]) -> "Series":
        given = list(entries)
        by_age, by_rank, by_step = (tuple(sorted(given, key=key)) for key in _KEYS)
        return cls(by_age, by_rank, by_step)

    @property
    def newest(self) -> FileMetadata | None:
        return self.by_age[-1] if self.by_age else None

    def at(self, step: int) -> Files:
        return self.by_step[bisect_left(self.by_step, step, key=_STEP) : bisect_right(self.by_step, step, key=_STEP)]

    def up_to(self, step: int) -> Files:
        return self.by_step[: bisect_right(self.by_step, step, key=_STEP)]

    def plus(self, entry: FileMetadata) -> "Series":
        by_age, by_rank, by_step = (_plus(files, entry, key) for files, key in zip(self[:3], _KEYS, strict=True))
        return Series(by_age, by_rank, by_step, has_grown=True)

    def minus(self, entry: FileMetadata) -> "Series":
        by_age, by_rank, by_step = (_minus(files, entry, key) for files, key in zip(self[:3], _KEYS, strict=True))
        return Series(by_age, by_rank, by_step, self.has_grown)


def counts(entry: FileMetadata, line: Line) -> bool:
    """Whether one of a run's files is in a series. A score is ranked on whichever branch it was earned."""
    return bool(entry.owner) and not entry.damaged and (entry.monitor is not None or is_on(line, entry))


def sorted_into_series(entries: Iterable[FileMetadata], line: Line) -> dict[Kind, Series]:
    kinds = defaultdict(list)
    for entry in entries:
        if counts(entry, line):
            kinds[Kind.of(entry)].append(entry)
    return {kind: Series.of(own) for kind, own in kinds.items()}


class SeriesIndex:
    """All series of a folder. One thread changes it, and any may read."""

    def __init__(self) -> None:
        self.by_kind: dict[Kind, Series] = {}
        self.by_name: dict[str, FileMetadata] = {}
        """The files that are in a series."""
        self._changed: set[str] = set()

    def __getitem__(self, kind: Kind) -> Series:
        return self.by_kind.get(kind, Series())

    def rebuild(self, entries: Iterable[FileMetadata], line: Line) -> None:
        self.by_kind, earlier = sorted_into_series(entries, line), self.by_name
        self.by_name = {each.name: each for series in self.by_kind.values() for each in series.by_age}
        self._changed |= earlier.keys() | self.by_name.keys()

    def put(self, name: str, entry: FileMetadata | None) -> None:
        """Make `entry` the file that a series has under this name."""
        if old := self.by_name.pop(name, None):
            self.by_kind[Kind.of(old)] = self[Kind.of(old)].minus(old)
        if entry:
            self.by_name[name] = entry
            self.by_kind[Kind.of(entry)] = self[Kind.of(entry)].plus(entry)
        if old or entry:
            self._changed.add(name)

    def take_changes(self) -> set[str]:
        """The names of the files that have joined or left a series since the last call."""
        changed, self._changed = self._changed, set()
        return changed


def _plus(files: Files, entry: FileMetadata, key: Key) -> Files:
    at = bisect_right(files, key(entry), key=key)
    return files[:at] + (entry,) + files[at:]  # noqa: RUF005  Unpacking would be slower.


def _minus(files: Files, entry: FileMetadata, key: Key) -> Files:
    at = files.index(entry, bisect_left(files, key(entry), key=key))
    return files[:at] + files[at + 1 :]
