"""The footer at the end of a file: its description, and a checksum of every byte before.

A `torch.save` file is a zip. The zip's own checksums leave out headers and padding, so ours covers the
whole file. It stands in the zip's comment, which torch and all zip tools pass over.
"""

import os
import struct
from collections.abc import Callable
from typing import IO, Any

from zlib_ng.zlib_ng import crc32  # The same checksum as zlib's, several times as fast.

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.formats import metadata

CHUNK = 4 << 20
_OPEN, _CLOSE = b"\0ckpt-hooks\1", b"\2ckpt-hooks\0"
_TAIL = 8 + len(_CLOSE)
_MAX_COMMENT = 0xFFFF


class Damaged(Exception):
    """A file is not what was written. The message says how."""


class ChecksumWriter:
    """A stream that joins small writes, which each cost the GIL, and splits large ones, so that they stay in cache."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._pending, self._size = stream, bytearray(), 0
        self.crc = 0
        """The checksum of all that `write` has got."""

    def tell(self) -> int:
        return self._size

    def write(self, data: bytes) -> int:
        view = memoryview(data).cast("B")
        self._size += len(view)
        if len(self._pending) + len(view) < CHUNK // 4:
            self.crc = crc32(view, self.crc)
            self._pending += view
            return len(view)
        self.send_pending()
        for start in range(0, len(view), CHUNK):
            self.crc = crc32(chunk := view[start : start + CHUNK], self.crc)
            self._send(chunk)
        return len(view)

    def send_pending(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._send(pending)

    def finish(self, description: dict[str, Any]) -> None:
        """Call this where the zip has the length of its comment."""
        comment = _OPEN + metadata.encode(description)
        self.write(struct.pack("<H", len(comment) + _TAIL) + comment)
        self.write(b"%08x" % self.crc + _CLOSE)
        self.send_pending()

    def _send(self, data: bytearray | memoryview) -> None:
        pulse.beat()
        self._stream.write(data)


def is_at_end_of(data: bytes) -> bool:
    return data.endswith(_CLOSE)


def read(stream: IO[bytes]) -> dict[str, Any] | None:
    """The description in a file's footer, or None if it has no footer."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _MAX_COMMENT))
    tail = stream.read()
    if not is_at_end_of(tail):
        # Only the zip's comment counts: a tensor may hold any bytes.
        end_record = tail[tail.rfind(b"PK\5\6") :]
        if len(end_record) >= 22 and end_record[20:22] != b"\0\0" and end_record[22:23] in (b"", _OPEN[:1]):
            raise Damaged("its footer is broken")
        return None
    _, opened, rest = tail.rpartition(_OPEN)
    try:
        if not opened:
            raise ValueError
        return metadata.decode(rest[:-_TAIL])
    except ValueError:
        raise Damaged("its footer is broken") from None


def copy(source: IO[bytes], target: IO[bytes], description: dict[str, Any]) -> None:
    """Copy a file of ours, and give the copy another description."""
    source.seek(max(0, source.seek(0, os.SEEK_END) - _MAX_COMMENT))
    left = source.tell() + source.read().rindex(_OPEN) - 2  # Up to the comment's length.
    source.seek(0)
    writer = ChecksumWriter(target)
    while left:
        left -= writer.write(source.read(min(left, CHUNK)))
    writer.finish(description)


def checksum(stream: IO[bytes], size: int, progress: Callable[[int], object]) -> int:
    """The CRC-32 of the first `size` bytes."""
    left, crc = size, 0
    stream.seek(0)
    while left and (data := stream.read(min(left, CHUNK))):
        crc, left = crc32(data, crc), left - len(data)
        progress(len(data))
    return crc


def check(stream: IO[bytes], progress: Callable[[int], object]) -> None:
    crc = checksum(stream, stream.seek(0, os.SEEK_END) - _TAIL, progress)
    if stream.read(8) != b"%08x" % crc:
        raise Damaged("its checksum does not match")
