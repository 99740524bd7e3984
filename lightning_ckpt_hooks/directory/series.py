"""The files of one saver, indexed so that a save does not slow as they add up."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from lightning_ckpt_hooks.formats.metadata import FileMetadata

SortKey = Callable[[FileMetadata], Any]
_age: SortKey = attrgetter("order")


class Series:
    """The lists that this hands out are its own: read them, and do not keep or change them."""

    def __init__(self) -> None:
        self.by_age: list[FileMetadata] = []
        """Oldest first."""
        self.by_name: dict[str, FileMetadata] = {}
        self.changed: set[str] = set()
        """The names that came or went since this set was last cleared."""
        self.extended = False
        """A file has been planned since the folder was read."""
        self._by_epoch: dict[int, dict[int, list[FileMetadata]]] = {}
        self._sorted: dict[SortKey, list[FileMetadata]] = {_age: self.by_age}

    @property
    def newest(self) -> FileMetadata | None:
        return self.by_age[-1] if self.by_age else None

    def sorted_by(self, key: SortKey) -> list[FileMetadata]:
        """Sorted at the first call with this key, and kept in order from then on."""
        if key not in self._sorted:
            self._sorted[key] = sorted(self.by_age, key=key)
        return self._sorted[key]

    def at(self, epoch: int, step: int | None = None) -> list[FileMetadata]:
        steps = self._by_epoch.get(epoch, {})
        return [entry for each in (steps if step is None else [step]) for entry in steps.get(each, ())]

    def without(self, entries: list[FileMetadata]) -> list[FileMetadata]:
        """The others, oldest first."""
        others = self.by_age.copy() if entries else self.by_age
        for entry in entries:
            _remove(others, entry, _age)
        return others

    def add(self, entry: FileMetadata) -> None:
        self.discard(entry.name)
        self.by_name[entry.name] = entry
        self._by_epoch.setdefault(entry.epoch, {}).setdefault(entry.step, []).append(entry)
        for key, entries in self._sorted.items():
            insort(entries, entry, key=key)
        self.changed.add(entry.name)
        self.extended = True

    def discard(self, name: str) -> None:
        if (entry := self.by_name.pop(name, None)) is None:
            return
        steps = self._by_epoch[entry.epoch]
        steps[entry.step].remove(entry)
        if not steps[entry.step]:
            del steps[entry.step]
        if not steps:
            del self._by_epoch[entry.epoch]
        for key, entries in self._sorted.items():
            _remove(entries, entry, key)
        self.changed.add(name)

    def reset(self, entries: Iterable[FileMetadata]) -> None:
        for name in list(self.by_name):
            self.discard(name)
        for entry in entries:
            self.add(entry)
        self.extended = False


def _remove(entries: list[FileMetadata], entry: FileMetadata, key: SortKey) -> None:
    del entries[entries.index(entry, bisect_left(entries, key(entry), key=key))]
