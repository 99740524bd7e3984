"""A folder on S3, Google Cloud Storage or Azure, where an upload appears whole and needs no temporary name."""

from contextlib import suppress
from typing import Any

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
            self._fs.cp_file(source._key(source_name), self._key(name))
        else:
            super().duplicate(name, source, source_name)

    def rename(self, name: str, new_name: str) -> None:
        self.duplicate(new_name, self, name)
        self.remove(name)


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
