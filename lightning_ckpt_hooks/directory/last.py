"""`last.ckpt`: a copy of the interval file that has come furthest."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.copier import Copier
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.lineage import covers, is_ahead, progress
from lightning_ckpt_hooks.directory.scanning import entry_for
from lightning_ckpt_hooks.filesystems import leftovers, subfolders
from lightning_ckpt_hooks.filesystems.held_open import HeldOpen
from lightning_ckpt_hooks.formats.examine import stored_description
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.naming import versions


class LastName:
    def __init__(self, folder: Folder, owners: Collection[str], *, link: bool, copier: Copier | None = None) -> None:
        """It follows the files of these `owners` in an open folder. A `copier` makes the copies in the background."""
        self._folder, self._store, self._owners = folder, folder.store, owners
        self._link, self._copier = link, copier
        self._latest: FileMetadata | None = None
        """What it is, or will be once the copier has caught up."""
        self._own_version: str | None = None

    def follow(self, entry: FileMetadata) -> None:
        """Move to a file that has been recorded, unless that would be a move back."""
        if not self._is_behind(entry):
            return
        hidden = self._copier and not self._link and subfolders.pin(self._store, entry.name)
        if self._copier and hidden:
            self._copier.start(
                self._store.path(LAST),
                partial(self._put, entry, hidden),
                partial(leftovers.discard, self._store, hidden),
            )
        else:
            if self._copier:
                self._copier.wait()
            self._put(entry, entry.name)
        self._latest = entry

    def wanted(self) -> FileMetadata | None:
        """The file to move to, if it is missing or behind, as after a kill."""
        tips = (each for owner in self._owners for each in self._folder.series(owner).by_step[-1:])
        tip = max(tips, key=lambda each: (progress(each.line, each.step), each.order), default=None)
        return tip if tip and self._is_behind(tip) else None

    def catch_up(self) -> None:
        """This leaves a `last.ckpt` of the user's until the next save."""
        if (entry := self.wanted()) and not self._folder.retrying(partial(self._is_only_copy, entry)):
            self.follow(entry)

    def _is_behind(self, entry: FileMetadata) -> bool:
        last = self._folder.entries.get(LAST)
        last = self._latest if self._copier and self._copier.is_busy and self._latest else last
        if last is None or last.damaged:
            return True
        if last.order == entry.order:
            return self._store.is_pointer(LAST) and not self._link
        return (entry.resumable and not last.resumable) or not is_ahead(last, entry.line, entry.step)

    def _put(self, entry: FileMetadata, source: str) -> None:
        try:
            self._folder.retrying(partial(self._replace, entry, source))
        except HeldOpen as error:
            warn(f'{error.strerror}, so it stays behind until the next save. `ckpt_path="last"` finds the newest file.')

    def _replace(self, entry: FileMetadata, source: str) -> None:
        store = self._store
        if store.stat(source) is None:
            return
        if self._is_only_copy(entry):
            names.rename(store, LAST, next(name for name in versions("last", ".ckpt") if not store.stat(name)))
        if not (self._link and subfolders.link(store, LAST, source)):
            names.duplicate(store, LAST, store, source)
        self._own_version = self._folder.record(replace(entry, name=LAST, owner=None)).version

    def _is_only_copy(self, successor: FileMetadata) -> bool:
        """Whether `last.ckpt` holds something that neither another name nor its successor does."""
        store, entries = self._store, self._folder.entries
        stat = store.stat(LAST)
        if stat is None or store.is_pointer(LAST) or subfolders.is_partial(store, LAST):
            return False
        last = entry_for(store, LAST, stat, entries.get(LAST))
        if last is None or last.damaged or not last.order:
            return True
        is_ours = last.version == self._own_version or last.delegated or stored_description(store, LAST)
        if is_ours and covers(successor, last):
            return False
        copies = (each for each in reversed(list(entries.values())) if each.order == last.order and each.name != LAST)
        return not any(each.size == last.size and not each.damaged and store.stat(each.name) for each in copies)
