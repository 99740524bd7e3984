"""Copy one file or sharded folder between a folder and its mirror. Only what is intact is copied."""

import posixpath
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO, Any

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.filesystems import leftovers, subfolders
from lightning_ckpt_hooks.filesystems.base import COPY_BYTES, SizedFill, Store
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import check, read_description, stored_description, verify
from lightning_ckpt_hooks.formats.metadata import FileMetadata


class Gone(Exception):
    """The file has been pruned or replaced since it was chosen."""


class Stopped(Exception):
    pass


class Transfer:
    def __init__(self, is_stopped: Callable[[], bool]) -> None:
        self._is_stopped = is_stopped

    def upload(self, home: Store, entry: FileMetadata, mirror: Folder, name: str) -> None:
        """Training may prune the file meanwhile, so it is held open, or pinned."""
        try:
            with ExitStack() as stack:
                if shards.is_folder(home, entry.name):
                    source = subfolders.pin(home, entry.name) or entry.name
                    if source != entry.name:
                        stack.callback(leftovers.discard, home, source)
                    _require(entry, lambda: stored_description(home, source))
                    if not _copy_twin(mirror, entry, name):
                        verify(home, replace(entry, name=source))
                        subfolders.put(mirror.store, name, partial(self._copy_folder, home.inner(source)))
                    return
                stream = stack.enter_context(home.open(entry.name))
                _require(entry, partial(read_description, stream))
                if not _copy_twin(mirror, entry, name):
                    check(stream, entry)
                    mirror.store.write(name, SizedFill(partial(self._copy, stream), entry.size))
        except Exception:
            if home.stat(entry.name) is None:
                raise Gone from None
            raise

    def download(self, mirror: Store, entry: FileMetadata, home: Store) -> str:
        """Returns the hidden name of the copy."""
        hidden = subfolders.new_temporary_name()
        try:
            if shards.is_folder(mirror, entry.name):
                self._copy_folder(mirror.inner(entry.name), home.inner(hidden))
            else:
                with mirror.open(entry.name) as stream:
                    home.write(hidden, SizedFill(partial(self._copy, stream), entry.size))
            verify(home, replace(entry, name=hidden))
            _require(entry, lambda: stored_description(home, hidden))
        except BaseException:
            leftovers.discard(home, hidden)
            raise
        return hidden

    def _copy_folder(self, source: Store, target: Store) -> None:
        stats = source.files()
        for name in shards.in_order_of_writing(source):
            folder, file = posixpath.split(name)
            with source.open(name) as stream:
                fill = SizedFill(partial(self._copy, stream), stats[name].size)
                (target.inner(folder) if folder else target).write(file, fill)

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        source.seek(0)
        while data := source.read(COPY_BYTES):
            if self._is_stopped():
                raise Stopped
            target.write(data)
            pulse.beat()


def _require(entry: FileMetadata, described: Callable[[], dict[str, Any] | None]) -> None:
    """What a strategy or plugin has written has no description, and is never replaced in place."""
    if not entry.delegated and (described() or {}).get("order") != entry.order:
        raise Gone


def _copy_twin(mirror: Folder, entry: FileMetadata, name: str) -> bool:
    """If the mirror has the content under another name, its server makes the copy."""
    twins = (e for e in mirror.own_files() if (e.order, e.size) == (entry.order, entry.size) and not e.damaged)
    for twin in twins:
        own = None if twin.delegated else stored_description(mirror.store, twin.name)
        if own and own["names"].get(entry.given_name, {}).get("owner") == entry.owner:
            names.duplicate(mirror.store, name, mirror.store, twin.name)
            return True
    return False
