"""`last.ckpt`: a second name for the newest interval file."""

from dataclasses import replace
from functools import partial

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.scanning import entry_for
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.policy.naming import versions


class LastName:
    def __init__(self, folder: Folder) -> None:
        """`folder` must be open."""
        self._folder, self._store = folder, folder.store
        self._spare: tuple[int, int] | None = None
        """The order and size of a `last.ckpt` that may be replaced, even once the file that it names is gone."""
        if LAST in folder.entries and not folder.retrying(self._is_only_copy):
            self.release()

    def point_at(self, entry: FileMetadata) -> None:
        """If `last.ckpt` is the only copy of something, that moves to `last-v1.ckpt` or the like."""
        store = self._store
        if store.stat(entry.name) is None:
            return
        if self._is_only_copy():
            names.rename(store, LAST, next(name for name in versions("last", ".ckpt") if not store.stat(name)))
        names.duplicate(store, LAST, store, entry.name, pointer=True)
        self._folder.record(replace(entry, name=LAST, owner=None))
        self.release()

    def release(self) -> None:
        """The present `last.ckpt` may be replaced, whatever becomes of its other names."""
        last = self._folder.entries[LAST]
        self._spare = last.order, last.size

    def repair(self, newest: FileMetadata) -> None:
        """After a kill or a deletion by hand, `last.ckpt` may be missing or behind."""
        folder = self._folder
        last = folder.entries.get(LAST)
        is_behind = last is None or (last.order < newest.order and (last.run == folder.run or self._spare))
        if is_behind and folder.store_of(newest) is folder.store:
            folder.retrying(partial(self.point_at, newest))

    def _is_only_copy(self) -> bool:
        store, entries = self._store, self._folder.entries
        stat = store.stat(LAST)
        if stat is None or store.is_pointer(LAST) or subfolders.is_partial(store, LAST):
            return False
        last = entry_for(store, LAST, stat, entries.get(LAST))
        if last is None or last.damaged or not last.order:
            return True
        if (last.order, last.size) == self._spare:
            return False
        copies = (each for each in reversed(entries.values()) if each.order == last.order and each.name != LAST)
        return not any(each.size == last.size and not each.damaged and store.stat(each.name) for each in copies)
