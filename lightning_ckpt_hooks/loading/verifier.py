"""Verify checkpoints. Of a sharded folder, each rank verifies or downloads some of the files."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import collective_timeout, is_sharded
from lightning_ckpt_hooks.distributed.coordinator import Each, Workers
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.run.run import Run

T = TypeVar("T")


class Verifier:
    """Unless the model is sharded, rank 0 does it all."""

    def __init__(self, run: Run) -> None:
        self._ranks, self._is_sharded = run.ranks, is_sharded(run.trainer)
        self._workers = Workers(run.ranks.size if self._is_sharded else 1, "checks", collective_timeout(run.trainer))
        self._each: Each | None = None
        self._loadable: dict[str, str] = {}
        self._downloads = ExitStack()
        self._places: list[Callable[[], str]] = [lambda: run.trainer.default_root_dir]
        self._intact: str | None = None
        self.damaged: set[str] = set()
        """The files that were passed over in choosing the one to load."""
        if self._is_sharded:
            run.on(Event.RESTORED, self._forget, Order.TRACK)
            run.on_close(self._forget)

    def add_place(self, dirpath: Callable[[], str]) -> None:
        """Add a folder that all ranks share. Downloads go to the last local one that was added."""
        self._places.append(dirpath)

    def note_intact(self, path: str) -> None:
        """This file has just been read whole."""
        self._intact = path

    def note_damaged(self, paths: Iterable[str]) -> None:
        self.damaged.update(paths)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Like `Ranks.on_rank_zero`. Meanwhile the other ranks help to verify the shards that `work` checks."""
        if self._workers.size > 1 and not self._ranks.is_global_zero:
            self._workers.serve(_confirm)
        return self._ranks.on_rank_zero(partial(self._coordinate, work))

    def verify(self, store: Store, entry: FileMetadata) -> None:
        if shards.is_folder(store, entry.name):
            self._share(shards.parts_of(store, entry), store.inner(entry.name))
        else:
            verify(store, entry)

    def verify_once(self, store: Store, entry: FileMetadata) -> None:
        """The file that this launch has loaded is not read again, under any of its names."""
        path = store.path(entry.name)
        with suppress(OSError):
            if self._intact and (path == self._intact or os.path.samefile(path, self._intact)):
                return
        self.verify(store, entry)

    def make_loadable(self, store: Store, entry: FileMetadata) -> str:
        """Verify a checkpoint, and return its path on a disk. The strategies that shard read no URL."""
        path = store.path(entry.name)
        if path not in self._loadable:
            home = store if isinstance(store, LocalStore) else self._download(store, entry)
            self.verify(home, entry)
            self._loadable[path] = home.path(entry.name)
        return self._loadable[path]

    def _coordinate(self, work: Callable[[], T]) -> T:
        try:
            with self._workers.coordinating(_confirm) as self._each:
                return work()
        finally:
            self._each = None

    def _download(self, store: Store, entry: FileMetadata) -> Store:
        disks = [each for place in self._places if isinstance(each := store_at(place()), LocalStore)]
        if not disks:
            raise ValueError(f"There is no folder to download {store.path(entry.name)} to. Set `default_root_dir`.")
        home = self._downloads.enter_context(subfolders.scratch(disks[-1]))
        if shards.is_folder(store, entry.name):
            source = store.inner(entry.name)
            self._share(sorted(source.files()), source, home.inner(entry.name))
        else:
            home.duplicate(entry.name, store, entry.name)
        return home

    def _share(self, items: list[Any], folder: Store, target: Store | None = None) -> None:
        """Split the items among the ranks. Rank 0 repeats any that failed, so only it declares a folder damaged."""
        size, confirmed = self._workers.size, set()
        if self._each and size > 1:
            tasks = [(items[rank::size], folder.url, target and target.url) for rank in range(size)]
            confirmed = {rank + size * at for rank, own in enumerate(self._each(tasks)) for at in own}
        for at, item in enumerate(items):
            if at not in confirmed or (target and not target.stat(item)):
                _do(item, folder, target)

    def _forget(self) -> None:
        self._loadable.clear()
        self._downloads.close()


def _confirm(task: tuple[list[Any], str, str | None]) -> list[int]:
    """The indices of the items that succeeded."""
    items, url, target = task
    confirmed = []
    for at, item in enumerate(items):
        with suppress(Exception):
            _do(item, store_at(url), store_at(target) if target else None)
            confirmed.append(at)
    return confirmed


def _do(item: Any, folder: Store, target: Store | None) -> None:
    if target:
        subfolders.copy_files(folder, [item], target)
    else:
        shards.check_part(folder, item)
