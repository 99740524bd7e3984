"""A folder at an fsspec URL, in which a file appears whole or not at all."""

import copy
import inspect
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import IO, Any

from fsspec import AbstractFileSystem

from lightning_ckpt_hooks.filesystems.base import (
    COPY_BYTES,
    PARTIAL,
    TEMPORARY,
    Fill,
    SizedFill,
    Stat,
    Store,
    partial_marker,
    temporary_name,
)
from lightning_ckpt_hooks.filesystems.leftovers import discard


class FsspecStore:
    replaces_atomically = True

    def __init__(self, fs: Any, root: str, url: str) -> None:
        self._fs = fs
        self._root = root.rstrip("/")
        self.url = self.identity = url if url.endswith("://") else url.rstrip("/")

    def path(self, name: str) -> str:
        return self.url + name if self.url.endswith("/") else f"{self.url}/{name}"

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def reconnect(self) -> None:
        """fsspec caches a file system with its connection, even a dead one. Async ones manage their own pool.

        The new connection is this store's alone.
        """
        fs = self._fs
        if not fs.async_impl:
            type(fs).clear_instance_cache()
            self._fs = type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)

    def list(self) -> dict[str, Stat]:
        found = self._everything()
        return {name: stat for name, stat in found.items() if partial_marker(name) not in found}

    def inner(self, name: str) -> "FsspecStore":
        inner = copy.copy(self)
        inner._descend(name)
        return inner

    def _descend(self, name: str) -> None:
        self._root, self.url = self._key(name), self.path(name)
        self.identity = self.url

    def files(self) -> dict[str, Stat]:
        found = self._everything()
        for name in [name for name, stat in found.items() if stat.is_folder]:
            found |= {f"{name}/{each}": stat for each, stat in self.inner(name)._everything().items()}
        return {name: stat for name, stat in found.items() if not stat.is_folder}

    def _everything(self) -> dict[str, Stat]:
        self._fs.invalidate_cache()
        try:
            infos = self._fs.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        inside = (info for info in infos if info["name"].rstrip("/") != self._root)
        return {posixpath.basename(info["name"].rstrip("/")): _remote_stat(info) for info in inside}

    def stat(self, name: str) -> Stat | None:
        self._fs.invalidate_cache()
        try:
            return _remote_stat(self._fs.info(self._key(name)))
        except FileNotFoundError:
            return None

    def is_file(self, name: str) -> bool:
        return (found := self.stat(name)) is not None and not found.is_folder

    def open(self, name: str) -> IO[bytes]:
        stream: IO[bytes] = self._fs.open(self._key(name), "rb")
        return stream

    def create(self) -> None:
        self._fs.makedirs(self._root, exist_ok=True)

    def write(self, name: str, fill: Fill) -> None:
        with self._staged(name) as key, self._fs.open(key, "wb") as stream:
            fill(stream)

    def swap(self, name: str, data: bytes, seen: Stat | None) -> bool:
        self.write(name, lambda stream: stream.write(data))
        return True

    def append(self, name: str, data: bytes) -> bool:
        return False

    def duplicate(self, name: str, source: Store, source_name: str, *, link: bool = False) -> None:
        stat = source.stat(source_name)
        with source.open(source_name) as original:
            copy = partial(shutil.copyfileobj, original, length=COPY_BYTES)
            self.write(name, SizedFill(copy, stat.size if stat else 0))

    def is_pointer(self, name: str) -> bool:
        return False

    def rename(self, name: str, new_name: str) -> None:
        if self._fs.async_impl or inspect.unwrap(type(self._fs).mv) is AbstractFileSystem.mv:
            self._fs.cp_file(self._key(name), self._key(new_name))  # Their `mv` takes `[` and `*` for a pattern.
            self.remove(name)
        else:
            self._fs.mv(self._key(name), self._key(new_name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._key(name))

    def remove_folder(self, name: str) -> None:
        if self.is_file(name):
            return self.remove(name)
        inner = self.inner(name)
        for each, stat in inner._everything().items():  # fsspec's `rm` takes `[` and `*` for a pattern.
            (inner.remove_folder if stat.is_folder else inner.remove)(each)
        if self.stat(name):  # In a bucket, a folder disappears with its last file.
            self._fs.rmdir(self._key(name))
        return None

    def clear_leftovers(self) -> None:
        for name in self._everything():
            if name.endswith(PARTIAL):
                with suppress(OSError):
                    self.inner(name[1 : -len(PARTIAL)]).clear_leftovers()
            if name.endswith((TEMPORARY, PARTIAL)):
                discard(self, name)

    @contextmanager
    def _staged(self, name: str) -> Iterator[str]:
        self.create()
        try:
            yield self._key(temporary_name(name))
            self.rename(temporary_name(name), name)
        except BaseException:
            discard(self, temporary_name(name))
            raise


def _remote_stat(info: dict[str, Any]) -> Stat:
    when = next(filter(None, map(info.get, ("LastModified", "last_modified", "mtime", "created"))), "")
    when = when.timestamp() if isinstance(when, datetime) else when
    size, mark = info.get("size") or 0, info.get("ETag") or info.get("etag") or when
    return Stat(size, f"{size}:{mark}", info["type"] == "directory", when if isinstance(when, float) else 0)
