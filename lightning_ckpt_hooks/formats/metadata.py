"""What we know of one file, and its stored form. See docs/format.md."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

FORMAT = 1
KEY = "lightning_ckpt_hooks"
"""Our one key in a checkpoint, and in the metadata of a safetensors file."""
LAST = "last.ckpt"
_STORED_FIELDS = (
    *("name", "epoch", "step", "order", "run", "resumable", "owner", "monitor", "mode", "ties", "score"),
    *("delegated", "damaged", "diverged", "size", "version"),
)
"""The keys of a manifest line. They are part of the stored format."""


@dataclass(frozen=True)
class FileMetadata:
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
    diverged: str | None = None
    """The name of a tensor that had turned non-finite."""
    size: int = 0
    version: str = ""

    @property
    def is_checkpoint(self) -> bool:
        return self.name.endswith(".ckpt")

    @property
    def is_good(self) -> bool:
        return not (self.damaged or self.diverged)

    def to_stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED_FIELDS}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "FileMetadata":
        return cls(**{name: stored[name] for name in _STORED_FIELDS if name in stored})


class NewerFormat(RuntimeError):
    pass


def require_known_format(data: dict[str, Any], where: str) -> None:
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormat(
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
