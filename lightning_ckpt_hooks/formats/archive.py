"""The zip of a `torch.save` file, laid out as torch does it.

torch's own zip writer spends as long on its checksums as a fast disk does on the write. Here each record's checksum is
derived from that of the whole file, which the footer needs anyway.
"""

import ctypes
from struct import Struct, pack
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32_combine

from lightning_ckpt_hooks.formats.footer import ChecksumWriter
from lightning_ckpt_hooks.formats.quick_pickle import quick_pickle

NO_COMMENT = b"\0\0"
"""The end of a zip without a footer."""
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF
_UTF_8, _HAS_DESCRIPTOR = 0x800, 0x8
_LOCAL_HEADER, _CENTRAL_HEADER = Struct("<4s2xH18xHH"), Struct("<4s4xH6xIIIHH10xI")


def write_archive(content: Any, writer: ChecksumWriter) -> None:
    """What `torch.save` would write, up to the length of the zip's comment."""
    archive = _Archive(writer)
    # `torch.save` has no argument for another zip writer.
    torch.serialization._save(content, archive, quick_pickle, torch.serialization.DEFAULT_PROTOCOL, False)  # type: ignore[no-untyped-call]
    archive.write_record("version", "3\n", 2)
    archive.write_directory()


class _Archive:
    def __init__(self, writer: ChecksumWriter) -> None:
        self._writer, self._start, self._alignment = writer, writer.tell(), 64
        self._directory: list[bytes] = []

    def write_record(self, name: str, data: str | bytes | torch.UntypedStorage, size: int) -> None:
        """torch calls this. It may work out a record's offset without reading, so no field can be left out."""
        writer, path = self._writer, f"archive/{name}".encode()
        offset, flags = writer.tell() - self._start, _UTF_8 | (_HAS_DESCRIPTOR if size else 0)
        wide = _zip64_fields(size, offset)
        gap = -(offset + _LOCAL_HEADER.size + len(path) + len(wide) + 4) % self._alignment
        extra = wide + pack("<2sH", b"FB", gap) + b"Z" * gap
        writer.write(_LOCAL_HEADER.pack(b"PK\3\4", flags, len(path), len(extra)) + path + extra)
        crc = 0
        if size:
            before = writer.crc
            writer.write(_bytes_of(data, size))
            crc = writer.crc ^ crc32_combine(before, 0, size)
            writer.write(pack("<4sIQQ" if wide else "<4sIII", b"PK\7\10", crc, size, size))
        size, offset = min(size, _MAX_32), min(offset, _MAX_32)
        header = _CENTRAL_HEADER.pack(b"PK\1\2", flags, crc, size, size, len(path), len(wide), offset)
        self._directory.append(header + path + wide)
        if name == ".storage_alignment":
            self._alignment = int(str(data))

    def write_directory(self) -> None:
        count, start = len(self._directory), self._writer.tell() - self._start
        size = self._writer.write(b"".join(self._directory))
        self._writer.write(
            pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 0x31E, 45, count, count, size, start)
            + pack("<4s4xQI", b"PK\6\7", start + size, 1)
            + pack("<4s4xHHII", b"PK\5\6", *[min(count, _MAX_16)] * 2, min(size, _MAX_32), min(start, _MAX_32))
        )


def _zip64_fields(size: int, offset: int) -> bytes:
    values = [each for each in (size, size, offset) if each >= _MAX_32]
    return pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _bytes_of(data: str | bytes | torch.UntypedStorage, size: int) -> Any:
    if isinstance(data, torch.UntypedStorage):
        return (ctypes.c_char * size).from_address(data.data_ptr())
    return data.encode() if isinstance(data, str) else data
