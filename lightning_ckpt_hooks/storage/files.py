"""What both kinds of place say about a file."""

from collections.abc import Callable
from typing import IO, NamedTuple

Fill = Callable[[IO[bytes]], object]
"""Writes a file's content to the stream that it is given."""

SUFFIXES = (".ckpt", ".pt", ".safetensors")
TEMPORARY = ".ckpt-hooks.tmp"


class Stat(NamedTuple):
    size: int
    version: str
    """Changes when the file does. It says when to read a file again, never which file is newer."""
    is_folder: bool
    modified: float


def temporary_name(name: str) -> str:
    return f".{name}{TEMPORARY}"
