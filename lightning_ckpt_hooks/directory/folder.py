"""A folder that one run is saving to."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.lock import Lock
from lightning_ckpt_hooks.directory.manifest import Manifest, Recorded
from lightning_ckpt_hooks.directory.scanning import age_rank, entry_for, survey
from lightning_ckpt_hooks.directory.series import Series
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.messages import warn

T = TypeVar("T")


class Folder:
    """Two views of the files, so that deciding never waits for the disk.

    The *planned* view (`owned`, `looks_free`) belongs to the training thread and includes the write in flight.
    The *committed* view (`is_free`, `record`, `point_last`, `prune`) belongs to whoever is writing.
    """

    def __init__(self, store: Store, run: str, number: int = 0, verified: str | None = None) -> None:
        """The file at the path `verified` has just been read, and was intact."""
        self.store, self.run, self._verified = store, run, verified
        self.number = number
        """Its place among the run's folders."""
        self.entries: dict[str, FileMetadata] = {}
        self.mirror: Store | None = None
        self.mirrored: dict[str, FileMetadata] = {}
        """This run's files that only the mirror has. They hold their places as if they were here."""
        self.is_in_mirror: Callable[[FileMetadata], bool] = lambda entry: False
        self.reserved: set[str] = set()
        """The names of other runs' files in the mirror."""
        self.give_up = threading.Event()
        """While this is set, nothing is tried twice."""
        self.on_change: Callable[[], None] = lambda: None
        """Called by the writer after each commit."""
        self.verify: Callable[[Store, FileMetadata], object] = verify
        self._foreign: set[str] = set()
        self._recorded = Recorded()
        self._planned: dict[tuple[str, bool], Series] = defaultdict(Series)
        self._lock: Lock | None = None
        self._manifest: Manifest | None = None
        self._spare_last: tuple[int, int] | None = None
        """The order and size of a `last.ckpt` that may be replaced, even once its twin has been."""

    def retrying(self, work: Callable[[], T]) -> T:
        return retrying(self.store, work, self.give_up)

    def look(self, damaged: Collection[str] = ()) -> None:
        """Read the folder, changing nothing. The files at the `damaged` paths stop being ours."""
        found = survey(self.store, self.give_up)
        self.entries = {
            name: replace(entry, damaged=True) if self.store.path(name) in damaged else entry
            for name, entry in found.entries.items()
        }
        self._recorded = found.recorded
        self._foreign = found.names - self.entries.keys()
        self.roll_back()

    @property
    def names(self) -> set[str]:
        return self.entries.keys() | self._foreign

    def own_files(self) -> list[FileMetadata]:
        """The committed files of this run's savers, those in the mirror too."""
        entries = {**self.entries, **self.mirrored}.values()
        return [entry for entry in entries if entry.owner and entry.run == self.run]

    def roll_back(self) -> None:
        """Forget what was planned and not committed."""
        committed: dict[tuple[str, bool], list[FileMetadata]] = {key: [] for key in self._planned}
        for entry in sorted(self.own_files(), key=age_rank):
            if not entry.damaged:
                committed.setdefault((str(entry.owner), bool(entry.diverged)), []).append(entry)
        for key, entries in committed.items():
            self._planned[key].reset(entries)

    def open(self, damaged: Collection[str] = ()) -> None:
        """Lock the folder, clear what a killed run left, and write the manifest anew."""
        try:
            self.retrying(self.store.create)
            if isinstance(self.store, LocalStore) and self._lock is None:
                self._lock = Lock(self.store)
            self.retrying(self.store.clear_leftovers)
            self.retrying(partial(subfolders.finish_replacing, self.store))
            self.look(damaged)
            if LAST in self.entries and not self.retrying(self._last_is_only_copy):
                self.give_up_last()
            self._manifest = Manifest(self.store, self.run, self.entries.values(), self._recorded.settled)
        except OSError as error:
            raise with_context(error, f"Cannot save to {self.store.url}") from error

    def once_held(self, name: str, order: int) -> bool:
        """Whether a file that is missing was deleted, as opposed to never written."""
        line = self._recorded.entries.get(name)
        return order <= self._recorded.settled or (line is not None and line.order == order)

    def settle(self, order: int) -> None:
        """Note that no save up to this order is unfinished."""
        if self._manifest and order > self._recorded.settled:
            self._manifest.settle(order)
        self._recorded = Recorded()

    def close(self, *, finished: bool = False) -> None:
        try:
            if self._manifest:
                self._manifest.close(finished=finished)
        finally:
            if self._lock:
                self._lock.release()
            self._manifest = self._lock = None

    def owned(self, owner: str, *, diverged: bool = False) -> Series:
        """The files of one saver in this run."""
        return self._planned[owner, diverged]

    def path(self, entry: FileMetadata) -> str:
        return self._store_of(entry).path(entry.name)

    def _store_of(self, entry: FileMetadata) -> Store:
        copy = self.mirrored.get(entry.name)
        return self.mirror if self.mirror and copy and copy.order == entry.order else self.store

    def _falls_back_on_mirror(self, entry: FileMetadata) -> bool:
        """The local file is lost or damaged. Its copy, if it has one, takes its place."""
        if self.is_in_mirror(entry):
            self.mirrored[entry.name] = entry
        return self._store_of(entry) is self.mirror

    def forget_changes(self) -> None:
        for series in self._planned.values():
            series.changed.clear()

    def exists(self, entry: FileMetadata) -> bool:
        """False for a file that was deleted by hand. Asking a server would hold training up."""
        committed = self.entries.get(entry.name)
        if committed is None or committed.order != entry.order or entry.delegated or entry.name in self.mirrored:
            return True
        with suppress(OSError):
            is_gone = isinstance(self.store, LocalStore) and self.store.stat(entry.name) is None
            return not is_gone or self._falls_back_on_mirror(committed)
        return True

    def holds(self, entry: FileMetadata) -> bool:
        """Verify a file. A damaged one stops being ours, so that it is neither counted nor deleted."""
        store = self._store_of(entry)
        if self._is_verified(store.path(entry.name)):
            return True
        try:
            retrying(store, partial(self.verify, store, entry))
        except Damaged as error:
            return self._set_aside(entry, store, error)
        except Exception as error:
            raise with_context(error, f"Cannot read {self.path(entry)}") from error
        return True

    def _is_verified(self, path: str) -> bool:
        with suppress(OSError):
            return self._verified is not None and (path == self._verified or os.path.samefile(path, self._verified))
        return False

    def _set_aside(self, entry: FileMetadata, store: Store, error: Damaged) -> bool:
        """Returns whether an intact copy stands in."""
        if store is self.mirror:
            del self.mirrored[entry.name]
            self.reserved.add(entry.name)
        else:
            self.entries[entry.name] = replace(entry, damaged=True)
            if self._manifest:
                self._manifest.add(self.entries[entry.name])
            if self._falls_back_on_mirror(entry):
                warn(f"{store.path(entry.name)} is damaged: {error}. Its copy in the mirror takes its place.")
                return self.holds(entry)
        warn(f"{store.path(entry.name)} is damaged: {error}. It is kept, but no longer ranked.")
        self.owned(str(entry.owner), diverged=bool(entry.diverged)).discard(entry.name)
        return False

    def looks_free(self, name: str, replaceable: Collection[str]) -> bool:
        """`is_free`, from memory. No write may be in flight."""
        is_planned = any(name in each.by_name for each in self._planned.values())
        if is_planned and name in replaceable and self.store.replaces_in_one_act:
            return True
        return not (is_planned or name in self.entries or name in self._foreign or name in self.reserved)

    def is_free(self, name: str, replaceable: Collection[str]) -> bool:
        """Whether a name is unused, or its file is ours and is let go."""
        if name in self.reserved or (name in self.mirrored and name not in replaceable):
            return False
        if self.store.stat(name) is None:
            return True
        if not self._is_unchanged(name):
            self._foreign.add(name)
            return False
        known = self.entries[name]
        return name in replaceable and known.run == self.run and not known.damaged and self.store.replaces_in_one_act

    def _is_unchanged(self, name: str) -> bool:
        """Whether a file is the one that we know. Its modification time may have changed."""
        stat, known = self.store.stat(name), self.entries.get(name)
        found = entry_for(self.store, name, stat, known) if stat and known else None
        if not (found and known and found.version):
            return False
        if stat and stat.is_folder and not known.delegated and shards.has_other_files(self.store.inner(name)):
            return False
        return (found.order, found.run, found.size, found.damaged) == (
            known.order,
            known.run,
            known.size,
            known.damaged,
        )

    def record(self, entry: FileMetadata) -> None:
        assert self._manifest is not None
        if stat := self.store.stat(entry.name):
            stat = shards.with_content(self.store, entry.name, stat)
            entry = replace(entry, size=stat.size, version=stat.version)
        self.entries[entry.name] = entry
        self.mirrored.pop(entry.name, None)
        self._manifest.add(entry)

    def point_last(self, entry: FileMetadata, spare_names: Iterable[str]) -> None:
        """Make `last.ckpt` this file. If it is the only copy of something, that moves to a spare name."""
        if self.store.stat(entry.name) is None:
            return
        if self._last_is_only_copy():
            names.rename(self.store, LAST, next(name for name in spare_names if not self.store.stat(name)))
        names.duplicate(self.store, LAST, self.store, entry.name, pointer=True)
        self.record(replace(entry, name=LAST, owner=None))
        self.give_up_last()

    def give_up_last(self) -> None:
        """The present `last.ckpt` may be replaced, whatever becomes of its twin."""
        self._spare_last = self.entries[LAST].order, self.entries[LAST].size

    def repair_last(self, entry: FileMetadata, spare_names: Iterable[str] | None) -> None:
        """After a kill or a deletion by hand, `last.ckpt` may be missing or behind."""
        last = self.entries.get(LAST)
        is_behind = last is None or (last.order < entry.order and (last.run == self.run or self._spare_last))
        if spare_names is not None and is_behind and entry.name not in self.mirrored:
            self.retrying(partial(self.point_last, entry, spare_names))

    def _last_is_only_copy(self) -> bool:
        stat = self.store.stat(LAST)
        if stat is None or self.store.is_pointer(LAST) or subfolders.is_partial(self.store, LAST):
            return False
        last = entry_for(self.store, LAST, stat, self.entries.get(LAST))
        if last is None or last.damaged or not last.order:
            return True
        if (last.order, last.size) == self._spare_last:
            return False
        twins = (each for each in reversed(self.entries.values()) if each.order == last.order)
        return not any(
            twin.name != LAST and twin.size == last.size and not twin.damaged and self.store.stat(twin.name)
            for twin in twins
        )

    def prune(self, entry: FileMetadata, remove: Callable[[str], None] | None = None) -> None:
        """Delete a file of ours, unless someone has put other content under its name."""
        assert self._manifest is not None
        self.mirrored.pop(entry.name, None)
        known = self.entries.get(entry.name)
        if known is None or known.damaged:
            return
        stat = self.store.stat(entry.name)
        if stat and not (self._is_unchanged(entry.name) or subfolders.is_partial(self.store, entry.name)):
            self._foreign.add(entry.name)
        elif remove:
            remove(self.store.path(entry.name))
        elif stat and stat.is_folder:
            subfolders.remove(self.store, entry.name)
        else:
            self.store.remove(entry.name)
        del self.entries[entry.name]
        self._manifest.drop(entry.name)
