"""A savers' folder that has a mirror."""

import threading
from collections.abc import Callable, Collection
from dataclasses import replace

from lightning_ckpt_hooks.directory.catalog import Verify
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.messages import warn


class MirroredFolder(Folder):
    """This run's files that only the mirror has count towards the limits, as if they were local.

    So the savers rank and prune both places as one, and the uploader only has to make the mirror follow.
    """

    def __init__(self, store: Store, run: str, number: int, verify: Verify, mirror: Store) -> None:
        super().__init__(store, run, number, verify)
        self.mirror = Folder(mirror, run)
        self._only_in_mirror: dict[str, FileMetadata] = {}
        self._reserved: set[str] = set()
        """The names of other files in the mirror."""
        self._changed = threading.Event()

    def read_mirror(self, *, read_only: bool) -> None:
        names = self.mirror.look() if read_only else self.mirror.open()
        own = {entry.name: entry for entry in self.mirror.own_files()}
        self._reserved = names - own.keys() - {LAST}
        for name, entry in own.items():
            local = self.entries.get(name)
            if not entry.damaged and (local is None or local.damaged or local.order < entry.order):
                self._only_in_mirror[name] = entry
        self._sort_into_series()

    def wait_for_commit(self) -> None:
        """Returns at once if there has been one since the last call."""
        self._changed.wait()
        self._changed.clear()

    def end_commit(self) -> None:
        self._changed.set()

    def store_of(self, entry: FileMetadata) -> Store:
        is_elsewhere = entry.name in self._only_in_mirror or not super().exists(entry)
        return self.mirror.store if is_elsewhere and self._is_in_mirror(entry) else self.store

    def exists(self, entry: FileMetadata) -> bool:
        return super().exists(entry) or self._is_in_mirror(entry)

    def is_free(self, name: str, replaceable: Collection[str]) -> bool:
        counted = self.counted(name)
        holds_a_place = counted is not None and name not in replaceable and self._is_in_mirror(counted)
        return not (holds_a_place or name in self._reserved) and super().is_free(name, replaceable)

    def record(self, entry: FileMetadata) -> FileMetadata:
        recorded = super().record(entry)
        self._only_in_mirror.pop(entry.name, None)
        return recorded

    def prune(self, entry: FileMetadata, remove: Callable[[str], None] | None = None) -> None:
        self._only_in_mirror.pop(entry.name, None)
        super().prune(entry, remove)

    def _all_files(self) -> list[FileMetadata]:
        return list({**self.entries, **self._only_in_mirror}.values())

    def _is_in_mirror(self, entry: FileMetadata) -> bool:
        copy = self.mirror.entries.get(entry.name)
        return copy is not None and copy.order == entry.order and not copy.damaged and entry.name not in self._reserved

    def _mark_damaged(self, entry: FileMetadata, error: Damaged) -> bool:
        if self.store_of(entry) is self.mirror.store:
            warn(f"{self.path(entry)} is damaged: {error}. It is kept, but no longer ranked.")
            self._only_in_mirror.pop(entry.name, None)
            self._reserved.add(entry.name)
            self._count(entry.name, None)
            return False
        if not self._is_in_mirror(entry):
            return super()._mark_damaged(entry, error)
        warn(f"{self.path(entry)} is damaged: {error}. Its copy in the mirror takes its place.")
        self._enter(replace(entry, damaged=True))
        self._only_in_mirror[entry.name] = entry
        return self.verify(entry)
