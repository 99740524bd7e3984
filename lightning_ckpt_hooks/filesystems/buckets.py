"""A folder on S3, Google Cloud Storage or Azure, where an upload appears whole and needs no temporary name."""

import errno
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from lightning_ckpt_hooks.filesystems.base import Fill, Store
from lightning_ckpt_hooks.filesystems.fsspec_store import FsspecStore


class BucketStore(FsspecStore):
    def __init__(self, fs: Any, root: str, url: str, *, copies_on_server: bool = True) -> None:
        super().__init__(fs, root, url)
        self._copies_on_server = copies_on_server

    def create(self) -> None:
        """There are no folders, and `makedirs` would make a bucket out of a misspelt name."""

    def write(self, name: str, fill: Fill) -> None:
        stream = self._fs.open(self._key(name), "wb")
        try:
            fill(_InBlocks(stream))  # type: ignore[arg-type]
            stream.close()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            stream.closed = True  # Closing it, as its finalizer would, publishes the part that was written.
            raise

    def duplicate(self, name: str, source: Store, source_name: str, *, link: bool = False) -> None:
        if self._copies_on_server and isinstance(source, BucketStore) and source._fs is self._fs:
            self._copy_on_server(name, source, source_name)
        else:
            super().duplicate(name, source, source_name)

    def _copy_on_server(self, name: str, source: "BucketStore", source_name: str) -> None:
        self._fs.cp_file(source._key(source_name), self._key(name))

    def rename(self, name: str, new_name: str) -> None:
        self.duplicate(new_name, self, name)
        self.remove(name)


class GoogleStore(BucketStore):
    def write(self, name: str, fill: Fill) -> None:
        # gcsfs has no public way to ask, and keeps the answer. The second name is that of its earlier releases.
        questions = (getattr(self._fs, each, None) for each in ("_should_use_grpc_write_path", "_is_zonal_bucket"))
        if (ask := next(filter(None, questions), None)) and sync(self._fs.loop, ask, self._root.partition("/")[0]):
            raise OSError(
                errno.ENOTSUP,
                "It is a zonal (Rapid) bucket, where an upload shows before it is whole, so a kill would leave half a "
                "checkpoint in the place of a whole one. Use a standard bucket",
            )
        super().write(name, fill)


class _InBlocks:
    """fsspec sends its whole buffer once that is full, and some services refuse parts of unequal size."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, data: bytes) -> int:
        rest, block = memoryview(data).cast("B"), self._stream.blocksize
        size = len(rest)
        while rest:
            room = block - self._stream.tell() % block
            self._stream.write(rest[:room])
            rest = rest[room:]
        return size
