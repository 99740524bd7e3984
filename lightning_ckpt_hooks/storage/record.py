"""What we know of each file, and the record that keeps it beside them. See docs/format.md."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_ckpt_hooks.storage.places import Place

FORMAT = 1
KEY = "lightning_ckpt_hooks"
"""Our one key in a checkpoint, and in the metadata of a safetensors file."""
LAST = "last.ckpt"
_NAME = ".ckpt-hooks.jsonl"
_LINES_PER_CHANGE = 64


@dataclass(frozen=True)
class Entry:
    name: str
    epoch: int = -1
    step: int = -1
    order: int = 0
    """Higher is newer. 0 for a file that was saved without us."""
    run: str | None = None
    resumable: bool = False
    owner: str | None = None
    """The saver that may replace or delete this file, within its run."""
    monitor: str | None = None
    mode: str | None = None
    ties: str | None = None
    score: float | None = None
    delegated: bool = False
    """A strategy or plugin wrote it, in a format of its own choice."""
    damaged: bool = False
    size: int = 0
    version: str = ""

    @property
    def is_checkpoint(self) -> bool:
        return self.name.endswith(".ckpt")


def require_known_format(data: dict[str, Any], where: str) -> None:
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise RuntimeError(
            f"{where} has format version {version}, newer than the version {FORMAT} that this "
            "release of lightning-ckpt-hooks knows. Upgrade the package. Nothing was changed."
        )


def encode(data: dict[str, Any]) -> bytes:
    """One line of JSON that carries its own checksum."""
    return json.dumps({**data, "crc": zlib.crc32(json.dumps(data).encode())}).encode()


def decode(line: bytes) -> dict[str, Any]:
    """The inverse of `encode`. Raises ValueError for a damaged line."""
    body, _, crc = line.rstrip().rpartition(b', "crc": ')
    if crc != b"%d}" % zlib.crc32(body + b"}"):
        raise ValueError("wrong checksum")
    data: dict[str, Any] = json.loads(body + b"}")
    return data


def read(place: Place) -> dict[str, Entry]:
    """The lines that can be read. The files themselves make up for the others."""
    try:
        with place.open(_NAME) as stream:
            header, *lines = stream.read().split(b"\n")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with suppress(ValueError, AttributeError):
        require_known_format(json.loads(header), place.path(_NAME))
    entries = {}
    for line in lines:
        with suppress(ValueError, TypeError):
            entry = Entry(**decode(line))
            entries[entry.name] = entry
    return entries


class Record:
    """Writes the record: a line is added for each file, and the last line for a name counts.

    Object storage cannot add a line. There a long record is written only once enough has changed, and
    until then readers take the newest files' descriptions from their seals.
    """

    def __init__(self, place: Place, entries: Iterable[Entry]) -> None:
        self._place = place
        self._lines = {entry.name: encode(vars(entry)) + b"\n" for entry in entries}
        self._rewrite()

    def add(self, entry: Entry) -> None:
        line = self._lines[entry.name] = encode(vars(entry)) + b"\n"
        self._length += 1
        if self._length > 2 * len(self._lines) + 64:
            self._rewrite()
        elif not self._place.append(_NAME, line):
            self._unwritten += 1
            in_no_seal = entry.delegated or entry.damaged
            if in_no_seal or self._unwritten * _LINES_PER_CHANGE >= len(self._lines):
                self._rewrite()

    def flush(self) -> None:
        if self._unwritten:
            self._rewrite()

    def drop(self, name: str) -> None:
        """Nothing is written: readers pass over a line whose file is gone."""
        self._lines.pop(name, None)

    def _rewrite(self) -> None:
        content = json.dumps({"format": FORMAT}).encode() + b"\n" + b"".join(self._lines.values())
        self._place.write(_NAME, lambda stream: stream.write(content))
        self._length, self._unwritten = len(self._lines), 0
