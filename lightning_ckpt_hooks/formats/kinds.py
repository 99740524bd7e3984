"""A file's format, by its content. Names do not tell it: a Hugging Face cache names its files by their hashes."""

import enum
import os
from typing import IO

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.reader import Reader
from lightning_ckpt_hooks.formats import footer
from lightning_ckpt_hooks.formats.footer import Damaged

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_TORN_STARTS = b"PK", b"P", b"", b"\0\0"
"""A crash leaves a cut zip, nothing, or zeros."""
_WINDOW = 0xFFFF
MAX_SAFETENSORS_HEADER = 100 << 20


class Kind(enum.Enum):
    ZIP = enum.auto()
    """What `torch.save` writes, or what a crash has left of it."""
    LEGACY = enum.auto()
    """What `torch.save` wrote before torch 1.6, and still writes with `_use_new_zipfile_serialization=False`."""
    SAFETENSORS = enum.auto()
    INDEX = enum.auto()
    """The JSON file that lists the shards of a Hugging Face model."""
    UNKNOWN = enum.auto()


class UnknownFormat(Damaged):
    """A file cannot be used, though it may well be intact. The message says what it is."""


def kind_of(stream: IO[bytes]) -> Kind:
    # The end first: to read a remote file's start is to download a large block of it.
    stream.seek(max(stream.seek(0, os.SEEK_END) - _WINDOW, 0))
    end = stream.read()
    if footer.is_at_end_of(end):
        return Kind.ZIP
    stream.seek(0)
    start = stream.read(_WINDOW)
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_SAFETENSORS_HEADER:
        return Kind.SAFETENSORS
    if start[:1] == b"\x80" and _LEGACY_MAGIC in start[:32]:
        return Kind.LEGACY
    if start[:2] in _TORN_STARTS or end[-22:].startswith(b"PK\5\6"):
        return Kind.ZIP
    return Kind.INDEX if b"{" in start[:8] and b'"weight_map"' in start else Kind.UNKNOWN


def kind_in(store: Store, name: str) -> Kind:
    with store.open(name) as stream:
        return kind_of(Reader(stream))  # type: ignore[arg-type]


def unknown_format(stream: IO[bytes]) -> UnknownFormat:
    stream.seek(0)
    start = stream.read(24)
    if start.startswith(b"version https://git-lfs"):
        return UnknownFormat("it is a Git LFS pointer, whose content `git lfs pull` fetches")
    return UnknownFormat(f"it is neither a file of torch.save nor safetensors, and starts with {start!r}")
