"""A folder on a disk or at a URL, in which a file appears whole or not at all."""

import errno
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

Fill = Callable[[IO[bytes]], object]
"""Writes a file's content to the stream that it is given."""

SUFFIXES = (".ckpt", ".pt", ".safetensors")
_TEMPORARY = ".ckpt-hooks.tmp"


class Stat(NamedTuple):
    size: int
    version: str
    """Changes when the file does. It says when to read a file again, never which file is newer."""
    is_folder: bool
    modified: float


def place_of(dirpath: str | os.PathLike[str]) -> "Place":
    url = os.fspath(dirpath)
    fs, root = fsspec.core.url_to_fs(url)
    return Disk(root) if isinstance(fs, LocalFileSystem) else Remote(fs, root, url)


def split(path: str | os.PathLike[str]) -> "tuple[Place, str]":
    """The folder and the name of one file."""
    url = os.fspath(path)
    if "://" not in url:
        folder, name = os.path.split(os.path.abspath(os.path.expanduser(url)))
        return Disk(folder), name
    folder, _, name = url.rstrip("/").rpartition("/")
    return place_of(folder + "/" if folder.endswith(":/") else folder), name


def _temporary(name: str) -> str:
    return f".{name}{_TEMPORARY}"


class Disk:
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
        """Add to a file. False if that cannot be done, and the file must be written anew."""
        if not os.path.exists(self.path(name)):
            return False
        with open(self.path(name), "ab", buffering=0) as stream:
            _Whole(stream).write(data)
            os.fsync(stream.fileno())
        return True

    def duplicate(self, name: str, source: "Place", source_name: str, *, pointer: bool = False) -> None:
        """Give a file a second name, in the cheapest way. A `pointer` need not outlive its source."""
        with self._staged(name) as temporary:
            if isinstance(source, Disk):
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
            if name.endswith(_TEMPORARY):
                self.remove(name)

    @contextmanager
    def _staged(self, name: str) -> Iterator[str]:
        self.create()
        self.remove(_temporary(name))
        try:
            yield self.path(_temporary(name))
            self.rename(_temporary(name), name)
        finally:
            with suppress(OSError):
                self.remove(_temporary(name))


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


class Remote:
    def __init__(self, fs: Any, root: str, url: str) -> None:
        self._fs = fs
        self._root = root.rstrip("/")
        self._is_s3 = "s3" in fs.protocol
        self.url = self.identity = url if url.endswith("://") else url.rstrip("/")

    def path(self, name: str) -> str:
        return self.url + name if self.url.endswith("/") else f"{self.url}/{name}"

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def list(self) -> dict[str, Stat]:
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

    def open(self, name: str) -> IO[bytes]:
        stream: IO[bytes] = self._fs.open(self._key(name), "rb")
        return stream

    def create(self) -> None:
        if not self._is_s3:  # There, this would make a bucket out of a misspelt name.
            self._fs.makedirs(self._root, exist_ok=True)

    def write(self, name: str, fill: Fill) -> None:
        if not self._is_s3:
            with self._staged(name) as key, self._fs.open(key, "wb") as stream:
                fill(stream)
            return
        # An upload is invisible until its commit. Without `autocommit=False`, closing the stream
        # after an error would publish the part that was written.
        stream = self._fs.open(self._key(name), "wb", autocommit=False)
        try:
            fill(stream)
            stream.close()
            stream.commit()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            stream.closed = True
            raise

    def append(self, name: str, data: bytes) -> bool:
        return False

    def duplicate(self, name: str, source: "Place", source_name: str, *, pointer: bool = False) -> None:
        if self._is_s3 and isinstance(source, Remote) and source._fs is self._fs:
            self._fs.cp_file(source._key(source_name), self._key(name))  # On the server.
        elif isinstance(source, Remote) and source._fs is self._fs and self._fs.async_impl:  # Other object stores.
            with self._staged(name) as key:
                self._fs.cp_file(source._key(source_name), key)
        else:
            with source.open(source_name) as original:
                self.write(name, lambda stream: shutil.copyfileobj(original, stream))

    def is_pointer(self, name: str) -> bool:
        return False

    def rename(self, name: str, new_name: str) -> None:
        self._fs.mv(self._key(name), self._key(new_name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._key(name))

    def clear_leftovers(self) -> None:
        for name in self.list():
            if name.endswith(_TEMPORARY):
                self.remove(name)
        if self._is_s3:
            with suppress(OSError):  # These calls need permissions that saving does not.
                self._abort_uploads()

    def _abort_uploads(self) -> None:
        bucket, _, prefix = self._key("").partition("/")
        found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", []):
            key = upload["Key"]
            if key.endswith(SUFFIXES) and "/" not in key.removeprefix(prefix):
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    @contextmanager
    def _staged(self, name: str) -> Iterator[str]:
        self.create()
        try:
            yield self._key(_temporary(name))
            self.rename(_temporary(name), name)
        except BaseException:
            with suppress(Exception):
                self.remove(_temporary(name))
            raise


def _remote_stat(info: dict[str, Any]) -> Stat:
    when = info.get("LastModified") or info.get("mtime") or info.get("created") or ""
    when = when.timestamp() if isinstance(when, datetime) else when
    size, mark = info.get("size") or 0, info.get("ETag") or info.get("etag") or when
    return Stat(size, f"{size}:{mark}", info["type"] == "directory", when if isinstance(when, float) else 0)


Place = Disk | Remote
