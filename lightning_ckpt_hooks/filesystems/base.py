"""What every kind of folder can do."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

Fill = Callable[[IO[bytes]], object]
"""Writes a file's content to the stream that it is given."""


@dataclass(frozen=True)
class SizedFill:
    """A `Fill` that knows roughly how much it will write."""

    fill: Fill
    size: int

    def __call__(self, stream: IO[bytes]) -> object:
        return self.fill(stream)


SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")
ASIDE = ".ckpt-hooks-old"
"""Folders cannot be swapped atomically, so the old one's stem gets this ending meanwhile. Readers still find it."""
_EXPORTED_FOLDER = re.compile(rf".+-(best|final|epoch=\d+)(-v?\d+)*({re.escape(ASIDE)})?")
TEMPORARY = ".ckpt-hooks.tmp"
PARTIAL = ".ckpt-hooks.partial"
COPY_BYTES = 4 << 20


class Stat(NamedTuple):
    size: int
    version: str
    """Changes when the file does. It says when to read a file again, never which file is newer."""
    is_folder: bool
    modified: float


class Store(Protocol):
    """One folder. Names are relative to it."""

    url: str
    identity: str
    """Equal for two spellings of one folder."""
    replaces_atomically: bool
    """False where a file must be removed before another can take its name."""

    def path(self, name: str) -> str: ...

    def reconnect(self) -> None:
        """Called after an error, before the next try."""

    def list(self) -> dict[str, Stat]: ...

    def inner(self, name: str) -> "Store":
        """A folder in this one."""

    def files(self) -> dict[str, Stat]:
        """All files, of any kind, here and one level down."""

    def stat(self, name: str) -> Stat | None: ...

    def is_file(self, name: str) -> bool:
        """False for a folder, a pipe, a device and a link to nothing."""

    def open(self, name: str) -> IO[bytes]: ...

    def create(self) -> None: ...

    def write(self, name: str, fill: Fill) -> None:
        """The file appears whole or not at all."""

    def swap(self, name: str, data: bytes, seen: Stat | None) -> bool:
        """Write a small file. False, and nothing is written, if the storage can tell that it is no longer as `seen`."""

    def append(self, name: str, data: bytes) -> bool:
        """Add to a file. False if that cannot be done, and the file must be written anew."""

    def duplicate(self, name: str, source: "Store", source_name: str, *, link: bool = False) -> None:
        """Copy a file in the cheapest way. With `link`, a hard link will do."""

    def is_pointer(self, name: str) -> bool: ...

    def rename(self, name: str, new_name: str) -> None: ...

    def remove(self, name: str) -> None: ...

    def remove_folder(self, name: str) -> None:
        """Remove a folder and its contents, file by file."""

    def clear_leftovers(self) -> None:
        """Remove what the writes of a killed run left."""


def may_be_saved(name: str) -> bool:
    """Whether a name could be that of a checkpoint or an export. Only a `save_pretrained` folder has no suffix."""
    return name.endswith(SUFFIXES) or _EXPORTED_FOLDER.fullmatch(name) is not None


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Unlike `splitext`, this takes the dots of a submodule's path for a part of the stem."""
    return (name, "") if _EXPORTED_FOLDER.fullmatch(name) else os.path.splitext(name)


def temporary_name(name: str) -> str:
    return f".{name}{TEMPORARY}"


def partial_marker(name: str) -> str:
    """The name of the empty marker file that exists while `name` is incomplete."""
    return f".{name}{PARTIAL}"
