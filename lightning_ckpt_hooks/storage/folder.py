"""A folder that one run is saving to."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.storage.catalog import age_rank, entry_for, scan
from lightning_ckpt_hooks.storage.formats.examine import verify
from lightning_ckpt_hooks.storage.formats.footer import Damaged
from lightning_ckpt_hooks.storage.manifest import Manifest
from lightning_ckpt_hooks.storage.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.storage.series import Series
from lightning_ckpt_hooks.storage.stores.base import Store
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from lightning_ckpt_hooks.storage.stores.lock import Lock


class Folder:
    """Two views of the files, so that deciding never waits for the disk.

    The *planned* view (`owned`, `is_free`) belongs to the training thread and includes the write
    in flight. The *committed* view (`record`, `point_last`, `prune`) belongs to whoever is writing.
    """

    def __init__(self, store: Store, run: str) -> None:
        self.store = store
        self.run = run
        self.entries: dict[str, FileMetadata] = {}
        self._planned: dict[str, Series] = defaultdict(Series)
        self._lock: Lock | None = None
        self._manifest: Manifest | None = None
        self._spare_last: str | None = None
        """The version of a `last.ckpt` that may be replaced, even once its twin has been."""

    def look(self, damaged: Collection[str] = ()) -> None:
        """Read the folder, changing nothing. The files at the `damaged` paths stop being ours."""
        self.entries = {
            name: replace(entry, damaged=True) if self.store.path(name) in damaged else entry
            for name, entry in scan(self.store).items()
        }
        self.roll_back()

    def roll_back(self) -> None:
        """Forget what was planned and not committed."""
        committed: dict[str, list[FileMetadata]] = {owner: [] for owner in self._planned}
        for entry in sorted(self.entries.values(), key=age_rank):
            if entry.owner and entry.run == self.run and not entry.damaged:
                committed.setdefault(entry.owner, []).append(entry)
        for owner, entries in committed.items():
            self._planned[owner].reset(entries)

    def open(self, damaged: Collection[str] = ()) -> None:
        """Lock the folder, clear what a killed run left, and write the manifest anew."""
        try:
            self.store.create()
            if isinstance(self.store, LocalStore):
                self._lock = Lock(self.store)
            self.look(damaged)
            self.store.clear_leftovers()
            if LAST in self.entries and not self._last_is_only_copy():
                self._spare_last = self.entries[LAST].version
            self._manifest = Manifest(self.store, self.entries.values())
        except OSError as error:
            raise with_context(error, f"Cannot save to {self.store.url}") from error

    def close(self) -> None:
        try:
            with suppress(Exception):  # Readers make up for a manifest that is behind.
                if self._manifest:
                    self._manifest.flush()
        finally:
            if self._lock:
                self._lock.release()

    def owned(self, owner: str) -> Series:
        """The files of one saver in this run."""
        return self._planned[owner]

    def forget_changes(self) -> None:
        for series in self._planned.values():
            series.changed.clear()

    def exists(self, entry: FileMetadata) -> bool:
        """False for a file that was deleted by hand. Asking a server would hold training up."""
        committed = self.entries.get(entry.name)
        if committed is None or committed.order != entry.order or entry.delegated:
            return True
        return not isinstance(self.store, LocalStore) or self.store.stat(entry.name) is not None

    def holds(self, entry: FileMetadata) -> bool:
        """Verify a file. A damaged one stops being ours, so that it is neither counted nor deleted."""
        try:
            verify(self.store, entry)
        except Damaged as error:
            warn(f"{self.store.path(entry.name)} is damaged: {error}. It is kept, but no longer ranked.")
            self.owned(str(entry.owner)).discard(entry.name)
            self.entries[entry.name] = replace(entry, damaged=True)
            if self._manifest:
                self._manifest.add(self.entries[entry.name])
            return False
        return True

    def is_free(self, name: str, replaceable: Collection[FileMetadata]) -> bool:
        """Whether a name is unused, or its file is ours and is let go. No write may be in flight."""
        planned = next((each.by_name[name] for each in self._planned.values() if name in each.by_name), None)
        if planned and planned not in replaceable:
            return False
        stat, known = self.store.stat(name), self.entries.get(name)
        return stat is None or bool(planned and known and known.version == stat.version)

    def record(self, entry: FileMetadata) -> None:
        assert self._manifest is not None
        if stat := self.store.stat(entry.name):
            entry = replace(entry, size=stat.size, version=stat.version)
        self.entries[entry.name] = entry
        self._manifest.add(entry)

    def point_last(self, entry: FileMetadata, spare_names: Iterable[str]) -> None:
        """Make `last.ckpt` this file. If it is the only copy of something, that moves to a spare name."""
        stat = self.store.stat(entry.name)
        if stat is None or (stat.is_folder and not isinstance(self.store, LocalStore)):
            return  # A plugin keeps it elsewhere, or it is too many objects to copy in one act.
        last = self.store.stat(LAST)
        if last and last.version != self._spare_last and self._last_is_only_copy():
            self.store.rename(LAST, next(name for name in spare_names if not self.store.stat(name)))
        self.store.duplicate(LAST, self.store, entry.name, pointer=True)
        self.record(replace(entry, name=LAST, owner=None))
        self._spare_last = self.entries[LAST].version

    def repair_last(self, entry: FileMetadata, spare_names: Iterable[str] | None) -> None:
        """After a kill or a deletion by hand, `last.ckpt` may be missing or behind."""
        last = self.entries.get(LAST)
        if spare_names is not None and (last is None or (last.run == self.run and last.order < entry.order)):
            self.point_last(entry, spare_names)

    def _last_is_only_copy(self) -> bool:
        stat = self.store.stat(LAST)
        if stat is None or self.store.is_pointer(LAST):
            return False
        last = entry_for(self.store, LAST, stat, self.entries.get(LAST))
        if last is None or last.damaged or not last.order:
            return True
        twins = (each for each in reversed(self.entries.values()) if each.order == last.order)
        return not any(
            twin.name != LAST and twin.size == last.size and not twin.damaged and self.store.stat(twin.name)
            for twin in twins
        )

    def prune(self, entry: FileMetadata, remove: Callable[[str], None] | None = None) -> None:
        """Delete a file of ours, unless someone has put other content under its name."""
        assert self._manifest is not None
        stat, known = self.store.stat(entry.name), self.entries.get(entry.name)
        if stat is None or (known and known.version == stat.version):
            if remove:
                remove(self.store.path(entry.name))
            else:
                self.store.remove(entry.name)
            self.entries.pop(entry.name, None)
            self._manifest.drop(entry.name)


def with_context(error: Exception, context: str) -> Exception:
    """The same kind of error, with words that say what we were doing."""
    if not isinstance(error, OSError):
        return RuntimeError(f"{context}: {type(error).__name__}: {error}")
    if error.errno is None:
        return (PermissionError if isinstance(error, PermissionError) else OSError)(f"{context}: {error}")
    return OSError(error.errno, f"{context}: {error.strerror}")
