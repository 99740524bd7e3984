"""What we know of one file, and its stored form. See docs/format.md."""

import json
import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_ckpt_hooks.filesystems.base import ASIDE, stem_and_suffix

FORMAT = 1
KEY = "lightning_ckpt_hooks"
"""Our one key in a checkpoint, and in the metadata of a safetensors file."""
LAST = "last.ckpt"
HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"
"""Lightning's keys for those of the module and of the datamodule."""
_STORED_FIELDS = (
    *("name", "epoch", "step", "order", "run", "resumable", "owner", "monitor", "mode", "ties", "score"),
    *("delegated", "damaged", "diverged", "size", "version", "line", "measure", "guest"),
)
"""The keys of a manifest line. They are part of the stored format."""

Line = tuple[tuple[int, int], ...]
"""The branches that the user has made on the way to a file, oldest first: when, as an order, and at which step."""


def as_line(stored: Any) -> Line:
    return tuple((order, step) for order, step in stored or ())


class Measure(NamedTuple):
    """What a score was taken on. Scores are ranked together only if this is the same."""

    limit: float | None = None
    """The Trainer's `limit_val_batches` or `limit_train_batches`, if it leaves batches out."""
    samples: int | None = None
    """The size of the validation data, if it is known and fixed."""


WHOLE = Measure()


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
    line: Line | None = None
    """None in a file of 0.1 or 0.2, and in one that was saved without us."""
    measure: Measure = WHOLE
    guest: bool = False
    """The user has put it here, under a name of their own or from another run."""

    @property
    def is_checkpoint(self) -> bool:
        return self.name.endswith(".ckpt") or self.resumable

    @property
    def identity(self) -> tuple[str | None, int]:
        """The same for each copy of one of a run's files, whatever its folder and name."""
        return self.owner, self.order

    @property
    def marked_name(self) -> str:
        """For a copy in a folder where another file has its name. No user would give it this one by chance."""
        stem, suffix = stem_and_suffix(self.given_name)
        return f"{stem}-{self.order}{suffix}"

    @property
    def given_name(self) -> str:
        """The name that its saver gave it, which is the one in its description."""
        stem, suffix = stem_and_suffix(self.name)
        return stem.removesuffix(ASIDE).removesuffix(f"-{self.order}") + suffix if self.order else self.name

    @property
    def is_good(self) -> bool:
        return not (self.damaged or self.diverged)

    def to_stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED_FIELDS}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "FileMetadata":
        return cls(**_parsed(stored))

    def with_stored(self, stored: dict[str, Any]) -> "FileMetadata":
        return replace(self, **_parsed(stored))


def _parsed(stored: dict[str, Any]) -> dict[str, Any]:
    fields = {name: stored[name] for name in _STORED_FIELDS if name in stored}
    if fields.get("line") is not None:
        fields["line"] = as_line(fields["line"])
    if "measure" in fields:
        fields["measure"] = Measure(*fields["measure"])
    return fields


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
