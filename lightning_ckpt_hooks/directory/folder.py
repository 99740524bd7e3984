"""A folder that one run is saving to."""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lightning_ckpt_hooks.directory.catalog import Verify
from lightning_ckpt_hooks.directory.lock import Lock
from lightning_ckpt_hooks.directory.manifest import Manifest, Recorded
from lightning_ckpt_hooks.directory.retention import Keep, surplus
from lightning_ckpt_hooks.directory.scanning import entry_for, survey
from lightning_ckpt_hooks.directory.series import Kind, Series, SeriesIndex, counts, rank
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import WHOLE, FileMetadata, Line, Measure
from lightning_ckpt_hooks.messages import listed, warn

T = TypeVar("T")


class Folder:
    """What is committed there, and nothing that is only planned.

    Once it is open, only the thread that writes may change it, each time after the storage has. The one exception is
    the record of `last.ckpt`. Any thread may read.
    """

    def __init__(
        self, store: Store, run: str, number: int = 0, verify: Verify = verify, notes: dict[str, Any] | None = None
    ) -> None:
        """The manifest holds the launch's `notes`, as they are whenever it is written."""
        self.notes = {} if notes is None else notes
        self.store, self.run, self._verify = store, run, verify
        self.number = number
        """The index among the run's folders."""
        self.neighbours: list[Folder] = []
        """The run's other folders."""
        self.line: Line = ()
        self.entries: dict[str, FileMetadata] = {}
        """All checkpoints and exports, whoever wrote them."""
        self.names: set[str] = set()
        """What was there at the last look, whatever its kind."""
        self.highest_order = 0
        self.rescued_at = math.inf
        """The order of a best file that is in no mirror. A resume from a mirror must not pass it."""
        self.lost: dict[Kind, FileMetadata] = {}
        """The best file of each ranking that has vanished with the folder."""
        self.index = SeriesIndex()
        self._held_open: list[FileMetadata] = []
        self._after_commit: list[Callable[[], None]] = []
        self._is_reserved: Callable[[FileMetadata], bool] = lambda entry: False
        self._recorded = Recorded()
        self._give_up, self._recording = threading.Event(), threading.RLock()
        self._lock: Lock | None = None
        self._manifest: Manifest | None = None

    # Opening and closing.

    def look(self, damaged: Collection[str] = ()) -> None:
        """Read the folder, changing nothing. Files at the `damaged` paths stop being ours."""
        found = survey(self.store, self._give_up)
        self.entries = {
            name: replace(entry, damaged=True) if self.store.path(name) in damaged else entry
            for name, entry in found.entries.items()
        }
        self.names, self._recorded = found.names, found.recorded
        self.highest_order = max([self.highest_order, *(each.order for each in self.entries.values())])
        self.index.rebuild(self.own_files(), self.line)

    def open(self, damaged: Collection[str] = ()) -> None:
        """Lock the folder, clear what a killed run left, `look`, and write the manifest anew."""
        try:
            self._lock = self._lock or self.retrying(partial(Lock, self.store))
            self.retrying(self.store.clear_leftovers)
            self.retrying(partial(subfolders.finish_replacing, self.store))
            self.refresh(damaged)
        except OSError as error:
            raise with_context(error, f"Cannot save to {self.store.url}") from error

    def refresh(self, damaged: Collection[str] = ()) -> None:
        """Read an open folder again, since others may have changed it."""
        with self._recording:
            self.look(damaged)
            self._manifest = Manifest(self.store, self.run, self.entries.values(), self._recorded, self.notes)

    def hold(self) -> None:
        """Make sure that the folder is still ours alone, and the one that we know."""
        if not (self._lock and self.retrying(self._lock.hold)):
            return
        before, rankings = self.own_files(), [each.by_rank[0] for each in self.index.by_kind.values() if each.by_rank]
        self.refresh()
        left = {each.identity for each in self.own_files()}
        for best in (each for each in rankings if each.monitor and each.identity not in left):
            self.lost[Kind.of(best)] = min(best, self.lost.get(Kind.of(best), best), key=rank)
        if gone := [each.name for each in before if each.identity not in left]:
            warn(
                f"{self.store.url} was deleted or moved under this run, and with it {listed(gone, limit=3)}. "
                "It has been made and locked anew."
            )

    def join(self, line: Line, neighbours: list["Folder"]) -> None:
        """Say where this launch stands, once all its folders have been read."""
        self.line, self.neighbours = line, neighbours
        self.index.rebuild(self.own_files(), self.line)

    def on_commit(self, action: Callable[[], None]) -> None:
        """It runs on the thread that writes, once a save has recorded and pruned all its files here."""
        self._after_commit.append(action)

    def reserve(self, is_reserved: Callable[[FileMetadata], bool]) -> None:
        """`is_reserved` tells whether a new file must leave its name to one that is elsewhere."""
        self._is_reserved = is_reserved

    def is_as_recorded(self, name: str) -> bool:
        """Whether nobody has changed a file between the last launch and this one."""
        return name in self.entries and self._recorded.entries.get(name) == self.entries[name]

    def was_deleted(self, name: str, order: int) -> bool:
        """Whether a file that is missing was deleted, as opposed to never written."""
        line = self._recorded.entries.get(name)
        return order <= self._recorded.settled or (line is not None and line.order == order)

    def end_recovery(self, order: int) -> None:
        """No save up to this order is unfinished."""
        if self._manifest and order > self._recorded.settled:
            self._manifest.settle(order)
        self._recorded = Recorded()
        self.index.rebuild(self.own_files(), self.line)

    def write_notes(self) -> None:
        with self._recording:
            if self._manifest:
                self._manifest.write_anew()

    def close(self, *, finished: bool = False) -> None:
        try:
            if self._manifest:
                self._prune_held_open()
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

    @property
    def is_open(self) -> bool:
        return self._manifest is not None

    def own_files(self) -> list[FileMetadata]:
        """The files of this run's savers, including damaged ones and those that a branch has left behind."""
        return [entry for entry in list(self.entries.values()) if entry.owner and entry.run == self.run]

    def series(self, owner: str | None, measure: Measure = WHOLE, *, diverged: bool = False) -> Series:
        """The files of one saver in this run."""
        return self.index[Kind(owner, measure, diverged)]

    def kinds(self, owner: str | None) -> list[Kind]:
        """A saver has several series if its scores were measured in several ways."""
        return [kind for kind, own in list(self.index.by_kind.items()) if kind.owner == owner and own.by_age]

    def lost_score(self, kind: Kind) -> float | None:
        """The best score whose file has vanished with the folder, also before `hold` has found that out."""
        lost = [self.lost[kind]] if kind in self.lost else []
        if self._lock and self._lock.is_in_doubt:
            lost += [each for each in self.index[kind].by_rank[:1] if not self.exists(each)]
        return min(lost, key=rank).score if lost else None

    def path(self, entry: FileMetadata) -> str:
        return self.store.path(entry.name)

    def exists(self, entry: FileMetadata) -> bool:
        """False for a file that was deleted by hand. A server is not asked, which would hold training up."""
        if isinstance(self.store, LocalStore) and not entry.delegated:
            with suppress(OSError):
                return self.store.stat(entry.name) is not None
        return True

    def surplus(
        self, keep: Keep, kind: Kind, new: FileMetadata | None = None, going: Collection[FileMetadata] = ()
    ) -> list[FileMetadata]:
        """The files that may go once `new` is here, which may be among them. Those in `going` are as good as gone."""
        series = self.index[kind]
        is_routine = new is not None and series.has_grown and new.order > self.highest_order
        all_series = {**self.index.by_kind, kind: series.plus(new) if new else series}
        return surplus(
            keep,
            kind,
            all_series,
            partial(self.stand_ins, going),
            partial(self._is_there, new),
            thorough=not is_routine,
        )

    def stand_ins(self, going: Collection[FileMetadata] = ()) -> Iterator[FileMetadata]:
        """The run's files in all its folders, newest first in each."""
        for folder in self, *self.neighbours:
            own = reversed(folder.own_files())
            yield from (each for each in own if each not in going and folder.exists(each))

    def is_free(self, name: str, replaceable: Collection[str]) -> bool:
        """Whether a name is unused, or belongs to a file of ours that may be replaced."""
        if self.store.stat(name) is None or subfolders.is_partial(self.store, name):
            return True
        if not (name in replaceable and self.store.replaces_atomically and self._is_unchanged(name)):
            return False
        return self.entries[name].run == self.run and not self.entries[name].damaged

    def is_reserved(self, entry: FileMetadata) -> bool:
        return entry.name not in self.entries and self._is_reserved(entry)

    def _is_there(self, new: FileMetadata | None, entry: FileMetadata) -> bool:
        return entry is new or self.exists(entry)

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
        try:
            retrying(self.store, partial(self._verify, self.store, entry))
        except Damaged as error:
            self.mark_damaged(entry, error)
            return False
        except Exception as error:
            raise with_context(error, f"Cannot read {self.path(entry)}") from error
        return True

    def note_rescue(self, order: int) -> None:
        self.rescued_at = min(self.rescued_at, order)

    def mark_damaged(self, entry: FileMetadata, error: Damaged) -> None:
        warn(f"{self.path(entry)} is damaged: {error}. It is kept, but no longer ranked.")
        self._enter(replace(entry, damaged=True))

    def record(self, entry: FileMetadata) -> FileMetadata:
        """Add a completely written file to the manifest and its series. Returns the entry with its size."""
        if stat := self.store.stat(entry.name):
            stat = shards.with_content(self.store, entry.name, stat)
            entry = replace(entry, size=stat.size, version=stat.version)
        self._enter(entry)
        return entry

    def prune(self, entry: FileMetadata, remove: Callable[[str], None] | None = None) -> None:
        """Delete a file of ours, unless someone has put other content under its name.

        It leaves its series even if that fails, and the next run tries again.
        """
        known = self.entries.get(entry.name)
        if known is None or known.damaged or known.identity != entry.identity:
            return
        self.index.put(entry.name, None)
        stat = self.store.stat(entry.name)
        if not stat or self._is_unchanged(entry.name) or subfolders.is_partial(self.store, entry.name):
            if remove:
                remove(self.store.path(entry.name))
            elif stat and stat.is_folder:
                subfolders.remove(self.store, entry.name)
            else:
                self.store.remove(entry.name)
        self.forget(entry.name)

    def prune_later(self, entry: FileMetadata) -> None:
        """It is held open. Each later commit tries again, and so does the end of the run."""
        self._held_open.append(entry)

    def _prune_held_open(self) -> None:
        entries, self._held_open = self._held_open, []
        for entry in entries:
            try:
                self.prune(entry)
            except OSError:
                self._held_open.append(entry)

    def forget(self, name: str) -> None:
        """The file is gone, or no longer ours."""
        with self._recording:
            assert self._manifest is not None
            self.index.put(name, None)
            del self.entries[name]
            self._manifest.drop(name)

    def end_commit(self) -> None:
        self._prune_held_open()
        for action in self._after_commit:
            action()

    def _enter(self, entry: FileMetadata) -> None:
        with self._recording:
            self.entries[entry.name], self.highest_order = entry, max(self.highest_order, entry.order)
            if self._manifest:
                self._manifest.add(entry)
        self.index.put(entry.name, entry if counts(entry, self.line) else None)
