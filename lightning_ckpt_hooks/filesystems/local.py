"""A folder on a disk, in which a file appears whole or not at all."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from lightning_ckpt_hooks.filesystems.base import (
    PARTIAL,
    TEMPORARY,
    Fill,
    Stat,
    Store,
    may_be_saved,
    partial_marker,
    temporary_name,
)
from lightning_ckpt_hooks.filesystems.durable import (
    CANNOT_RENAME,
    UNSUPPORTED,
    FullWriter,
    copy_stream,
    give_access,
    sync,
    sync_folder,
    write_new,
)
from lightning_ckpt_hooks.filesystems.held_open import when_closed
from lightning_ckpt_hooks.filesystems.leftovers import discard


class LocalStore:
    def __init__(self, root: str, *, replaces_atomically: bool = True) -> None:
        self.url = root
        self.identity = os.path.realpath(root)
        self.replaces_atomically, self._appends = replaces_atomically, True

    def path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def reconnect(self) -> None:
        """Each call opens its files anew."""

    def list(self) -> dict[str, Stat]:
        try:
            names = set(os.listdir(self.url))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        whole = (name for name in names if may_be_saved(name) and partial_marker(name) not in names)
        return {name: found for name in whole if (found := self.stat(name))}

    def inner(self, name: str) -> "LocalStore":
        return LocalStore(self.path(name), replaces_atomically=self.replaces_atomically)

    def files(self) -> dict[str, Stat]:
        names = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.url):
                is_folder = os.path.isdir(self.path(name))
                names += [f"{name}/{each}" for each in os.listdir(self.path(name))] if is_folder else [name]
        return {name: found for name in names if (found := self.stat(name)) and not found.is_folder}

    def stat(self, name: str) -> Stat | None:
        try:
            info = os.stat(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG):
                raise
            info = os.lstat(self.path(name))  # A symbolic link that cannot be followed.
        return Stat(info.st_size, f"{info.st_size}:{info.st_mtime_ns}", stat.S_ISDIR(info.st_mode), info.st_mtime)

    def is_file(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def open(self, name: str) -> IO[bytes]:
        if not stat.S_ISREG(os.stat(self.path(name)).st_mode):  # Opening a pipe would wait for its writer.
            raise OSError(errno.EINVAL, "Not a regular file", self.path(name))
        return open(self.path(name), "rb")

    def create(self) -> None:
        missing, folder = [], self.url
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            missing.append(folder := os.path.dirname(folder))
        os.makedirs(self.url, exist_ok=True)
        for parent in missing:
            sync_folder(parent)

    def write(self, name: str, fill: Fill) -> None:
        self._put(name, partial(write_new, fill, like=self._access_of(name)))

    def swap(self, name: str, data: bytes, seen: Stat | None) -> bool:
        self.write(name, lambda stream: stream.write(data))
        return True

    def append(self, name: str, data: bytes) -> bool:
        if not (self._appends and self.is_file(name)):
            return False
        try:
            with open(self.path(name), "ab", buffering=0) as stream:
                FullWriter(stream).write(data)
                sync(stream.fileno())
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.EPERM, errno.EACCES, errno.ESPIPE):
                raise
            self._appends = False
        return self._appends

    def duplicate(self, name: str, source: Store, source_name: str, *, link: bool = False) -> None:
        like = self._access_of(name)

        def make(path: str) -> None:
            if link and isinstance(source, LocalStore):
                with suppress(OSError):
                    os.link(source.path(source_name), path)
                    return give_access(path, like)
            with source.open(source_name) as original:
                return write_new(lambda stream: copy_stream(original, stream), path, like)

        self._put(name, make)

    def _access_of(self, name: str) -> os.stat_result | None:
        with suppress(OSError):
            return os.stat(self.path(name)) if self.is_file(name) else None
        return None

    def is_pointer(self, name: str) -> bool:
        return os.path.islink(self.path(name))

    def detach(self, name: str) -> None:
        """Remove `name` if it is a link to a file or sharded checkpoint that has another name in this folder."""
        others = (other for other in self.list() if other != name and not self.is_pointer(other))
        for inside in "", "/meta.pt":
            path = self.path(name + inside)
            if os.path.isfile(path) and (self.is_pointer(name) or os.stat(path).st_nlink > 1):
                other_paths = (self.path(other + inside) for other in others)
                if any(os.path.exists(each_path) and os.path.samefile(path, each_path) for each_path in other_paths):
                    self.remove_folder(name)

    def rename(self, name: str, new_name: str) -> None:
        if self.replaces_atomically:
            when_closed(os.replace, self.path(name), self.path(new_name))
            sync_folder(self.url)
        else:
            self.duplicate(new_name, self, name, link=True)
            self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            when_closed(os.unlink, self.path(name))

    def remove_folder(self, name: str) -> None:
        if os.path.isdir(self.path(name)) and not self.is_pointer(name):
            shutil.rmtree(self.path(name))
        else:
            self.remove(name)

    def clear_leftovers(self) -> None:
        for name in os.listdir(self.url):
            if name.endswith((TEMPORARY, PARTIAL)):
                discard(self, name)

    def _put(self, name: str, make: Callable[[str], None]) -> None:
        """`make` creates a file at the path that it is given."""
        self.create()
        if self.replaces_atomically:
            self._put_beside(name, make)
        if not self.replaces_atomically:
            self._put_in_place(name, make)

    def _put_beside(self, name: str, make: Callable[[str], None]) -> None:
        temporary = temporary_name(name)
        while os.path.isdir(self.path(temporary)) and not os.path.islink(self.path(temporary)):
            temporary = temporary_name(temporary)
        self.remove(temporary)
        try:
            make(self.path(temporary))
            try:
                self.rename(temporary, name)
            except OSError as error:
                # EPERM is also the answer for another user's file in a sticky folder, so a new name is tried.
                if error.errno not in CANNOT_RENAME or self._can_rename(temporary):
                    raise
                self.replaces_atomically = False
        finally:
            discard(self, temporary)

    def _can_rename(self, name: str) -> bool:
        try:
            os.replace(self.path(name), self.path(temporary_name(name)))
        except OSError:
            return False
        self.remove(temporary_name(name))
        return True

    def _put_in_place(self, name: str, make: Callable[[str], None]) -> None:
        """For a mount that cannot rename. An empty marker file flags the file as incomplete meanwhile."""
        marker = partial_marker(name)
        if not os.path.exists(self.path(marker)):
            write_new(lambda stream: None, self.path(marker))
        try:
            self.remove(name)
            make(self.path(name))
        except BaseException:
            discard(self, marker)
            raise
        self.remove(marker)
        sync_folder(self.url)
