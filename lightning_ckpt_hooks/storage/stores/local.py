"""A folder on a disk, in which a file appears whole or not at all."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from lightning_ckpt_hooks.storage.stores.base import SUFFIXES, TEMPORARY, Fill, Stat, Store, temporary_name


class LocalStore:
    def __init__(self, root: str) -> None:
        self.url = root
        self.identity = os.path.realpath(root)

    def path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def list(self) -> dict[str, Stat]:
        try:
            names = os.listdir(self.url)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {name: found for name in names if name.endswith(SUFFIXES) and (found := self.stat(name))}

    def stat(self, name: str) -> Stat | None:
        try:
            info = os.stat(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stat(info.st_size, f"{info.st_size}:{info.st_mtime_ns}", stat.S_ISDIR(info.st_mode), info.st_mtime)

    def open(self, name: str) -> IO[bytes]:
        return open(self.path(name), "rb")

    def create(self) -> None:
        missing, folder = [], self.url
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            missing.append(folder := os.path.dirname(folder))
        os.makedirs(self.url, exist_ok=True)
        for parent in missing:
            _sync_folder(parent)

    def write(self, name: str, fill: Fill) -> None:
        # Unbuffered, because a DataLoader worker that forks now would inherit the buffer.
        with self._staged(name) as temporary, open(temporary, "xb", buffering=0) as stream:
            fill(_Whole(stream))  # type: ignore[arg-type]
            os.fsync(stream.fileno())

    def append(self, name: str, data: bytes) -> bool:
        if not os.path.exists(self.path(name)):
            return False
        with open(self.path(name), "ab", buffering=0) as stream:
            _Whole(stream).write(data)
            os.fsync(stream.fileno())
        return True

    def duplicate(self, name: str, source: Store, source_name: str, *, pointer: bool = False) -> None:
        with self._staged(name) as temporary:
            if isinstance(source, LocalStore):
                with suppress(OSError):
                    return os.link(source.path(source_name), temporary)
            if pointer:
                with suppress(OSError):
                    return os.symlink(source_name, temporary)
            with source.open(source_name) as original, open(temporary, "xb", buffering=0) as stream:
                shutil.copyfileobj(original, _Whole(stream))
                os.fsync(stream.fileno())
        return None

    def is_pointer(self, name: str) -> bool:
        return os.path.islink(self.path(name))

    def detach(self, name: str) -> None:
        """Remove a name, if it is one of several for a file in this folder."""
        path = self.path(name)
        if os.path.isfile(path) and (os.path.islink(path) or os.stat(path).st_nlink > 1):
            others = (self.path(other) for other in self.list() if other != name)
            if any(not os.path.islink(other) and os.path.samefile(path, other) for other in others):
                self.remove(name)

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self.path(name), self.path(new_name))
        _sync_folder(self.url)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def clear_leftovers(self) -> None:
        for name in os.listdir(self.url):
            if name.endswith(TEMPORARY):
                self.remove(name)

    @contextmanager
    def _staged(self, name: str) -> Iterator[str]:
        self.create()
        self.remove(temporary_name(name))
        try:
            yield self.path(temporary_name(name))
            self.rename(temporary_name(name), name)
        finally:
            with suppress(OSError):
                self.remove(temporary_name(name))


class _Whole:
    """A raw file's `write` may take only part of the data. This one takes all."""

    _FLUSH_BYTES = 8 << 20

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._written = self._flushed = 0

    def write(self, data: bytes) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[self._stream.write(rest) :]
        self._written += size
        if self._written - self._flushed >= self._FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on what is written so far, so that the last sync is short, and frees
            # the cache pages that have reached it.
            with suppress(OSError):
                os.posix_fadvise(self._stream.fileno(), 0, self._written, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written
        return size


def _sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):
            raise
    finally:
        os.close(descriptor)
