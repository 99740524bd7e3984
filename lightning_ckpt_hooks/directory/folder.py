"""A folder that one run is saving to."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_ckpt_hooks.directory.catalog import Verify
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
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import warn

T = TypeVar("T")


class Folder:
    """What is committed there, and nothing that is only planned.

    Once it is open, `record` and `prune` alone change it, each after the storage has. Only the thread that writes may
    call those. Any thread may read.
    """

    def __init__(self, store: Store, run: str, number: int = 0, verify: Verify = verify) -> None:
        self.store, self.run, self._verify = store, run, verify
        self.number = number
        """The index among the run's folders."""
        self.entries: dict[str, FileMetadata] = {}
        """All checkpoints and exports, whoever wrote them."""
        self._counted: dict[str, FileMetadata] = {}
        """The files that are in a series."""
        self._series: dict[tuple[str | None, bool], Series] = {}
        self._recorded = Recorded()
        self._give_up = threading.Event()
        self._lock: Lock | None = None
        self._manifest: Manifest | None = None

    # Opening and closing.

    def look(self, damaged: Collection[str] = ()) -> set[str]:
        """Read the folder, changing nothing. Returns all its names. Files at the `damaged` paths stop being ours."""
        found = survey(self.store, self._give_up)
        self.entries = {
            name: replace(entry, damaged=True) if self.store.path(name) in damaged else entry
            for name, entry in found.entries.items()
        }
        self._recorded = found.recorded
        self._sort_into_series()
        return found.names

    def open(self, damaged: Collection[str] = ()) -> set[str]:
        """Lock the folder, clear what a killed run left, `look`, and write the manifest anew."""
        try:
            self.retrying(self.store.create)
            if isinstance(self.store, LocalStore) and self._lock is None:
                self._lock = Lock(self.store)
            self.retrying(self.store.clear_leftovers)
            self.retrying(partial(subfolders.finish_replacing, self.store))
            names = self.look(damaged)
            self._manifest = Manifest(self.store, self.run, self.entries.values(), self._recorded.settled)
        except OSError as error:
            raise with_context(error, f"Cannot save to {self.store.url}") from error
        return names

    def was_deleted(self, name: str, order: int) -> bool:
        """Whether a file that is missing was deleted, as opposed to never written."""
        line = self._recorded.entries.get(name)
        return order <= self._recorded.settled or (line is not None and line.order == order)

    def end_recovery(self, order: int) -> None:
        """No save up to this order is unfinished."""
        if self._manifest and order > self._recorded.settled:
            self._manifest.settle(order)
        self._recorded = Recorded()
        self._sort_into_series()

    def close(self, *, finished: bool = False) -> None:
        try:
            if self._manifest:
                self._manifest.close(finished=finished)
        finally:
            if self._lock:
                self._lock.release()
            self._manifest = self._lock = None

    def retrying(self, work: Callable[[], T]) -> T:
        return retrying(self.store, work, self._give_up)

    def stop_retrying(self) -> None:
        """Any thread may call this."""
        self._give_up.set()

    # Reading.

    def own_files(self) -> list[FileMetadata]:
        """The files of this run's savers, including damaged ones."""
        return [entry for entry in self._all_files() if entry.owner and entry.run == self.run]

    def series(self, owner: str | None, *, diverged: bool = False) -> Series:
        """The files of one saver in this run."""
        return self._series.get((owner, diverged), Series())

    def counted(self, name: str) -> FileMetadata | None:
        """The file of this name, if it is in a series."""
        return self._counted.get(name)

    def store_of(self, entry: FileMetadata) -> Store:
        return self.store

    def path(self, entry: FileMetadata) -> str:
        return self.store_of(entry).path(entry.name)

    def exists(self, entry: FileMetadata) -> bool:
        """False for a file that was deleted by hand. A server is not asked, which would hold training up."""
        if isinstance(self.store, LocalStore) and not entry.delegated:
            with suppress(OSError):
                return self.store.stat(entry.name) is not None
        return True

    def is_free(self, name: str, replaceable: Collection[str]) -> bool:
        """Whether a name is unused, or belongs to a file of ours that may be replaced."""
        if self.store.stat(name) is None:
            return True
        if not (name in replaceable and self.store.replaces_atomically and self._is_unchanged(name)):
            return False
        return self.entries[name].run == self.run and not self.entries[name].damaged

    def _all_files(self) -> list[FileMetadata]:
        return list(self.entries.values())

    def _is_unchanged(self, name: str) -> bool:
        """Whether a file is the one that we know. Its modification time may have changed."""
        stat, known = self.store.stat(name), self.entries.get(name)
        found = entry_for(self.store, name, stat, known) if stat and known else None
        if not (found and known and found.version):
            return False
        if stat and stat.is_folder and not known.delegated and shards.has_other_files(self.store.inner(name)):
            return False
        return all(getattr(found, field) == getattr(known, field) for field in ("order", "run", "size", "damaged"))

    # Changing.

    def verify(self, entry: FileMetadata) -> bool:
        """Whether a file is intact. A damaged one stops being ours, so that it is neither counted nor deleted."""
        store = self.store_of(entry)
        try:
            retrying(store, partial(self._verify, store, entry))
        except Damaged as error:
            return self._mark_damaged(entry, error)
        except Exception as error:
            raise with_context(error, f"Cannot read {store.path(entry.name)}") from error
        return True

    def record(self, entry: FileMetadata) -> FileMetadata:
        """Add a completely written file to the manifest and its series. Returns the entry with its size."""
        if stat := self.store.stat(entry.name):
            stat = shards.with_content(self.store, entry.name, stat)
            entry = replace(entry, size=stat.size, version=stat.version)
        self._enter(entry)
        self._count(entry.name, entry if entry.owner else None)
        return entry

    def prune(self, entry: FileMetadata, remove: Callable[[str], None] | None = None) -> None:
        """Delete a file of ours, unless someone has put other content under its name.

        It leaves its series even if that fails, and the next run tries again.
        """
        self._count(entry.name, None)
        known = self.entries.get(entry.name)
        if known is None or known.damaged:
            return
        stat = self.store.stat(entry.name)
        if not stat or self._is_unchanged(entry.name) or subfolders.is_partial(self.store, entry.name):
            if remove:
                remove(self.store.path(entry.name))
            elif stat and stat.is_folder:
                subfolders.remove(self.store, entry.name)
            else:
                self.store.remove(entry.name)
        self.forget(entry.name)

    def forget(self, name: str) -> None:
        """The file is gone, or no longer ours."""
        assert self._manifest is not None
        self._count(name, None)
        del self.entries[name]
        self._manifest.drop(name)

    def end_commit(self) -> None:
        """A save has recorded and pruned all its files here."""

    def _mark_damaged(self, entry: FileMetadata, error: Damaged) -> bool:
        """Mark a file as damaged and stop ranking it. Returns whether an intact copy takes its place."""
        warn(f"{self.path(entry)} is damaged: {error}. It is kept, but no longer ranked.")
        self._enter(replace(entry, damaged=True))
        self._count(entry.name, None)
        return False

    def _enter(self, entry: FileMetadata) -> None:
        self.entries[entry.name] = entry
        if self._manifest:
            self._manifest.add(entry)

    def _count(self, name: str, entry: FileMetadata | None) -> None:
        """Make `entry` the file that a series has under this name."""
        if old := self._counted.pop(name, None):
            self._series[_key(old)] = self._series[_key(old)].minus(old)
        if entry:
            self._counted[name] = entry
            self._series[_key(entry)] = self._series.get(_key(entry), Series()).plus(entry)

    def _sort_into_series(self) -> None:
        files = sorted((each for each in self.own_files() if not each.damaged), key=age_rank)
        self._counted = {each.name: each for each in files}
        self._series = {key: Series.of(e for e in files if _key(e) == key) for key in set(map(_key, files))}


def _key(entry: FileMetadata) -> tuple[str | None, bool]:
    return entry.owner, bool(entry.diverged)
