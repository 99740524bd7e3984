"""The manifest, which keeps each file's metadata beside the files. See docs/format.md."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.retry import is_transient, retrying
from lightning_ckpt_hooks.formats.metadata import FORMAT, FileMetadata, decode, encode, require_known_format
from lightning_ckpt_hooks.messages import warn

NAME = ".ckpt-hooks.jsonl"
_LINES_PER_CHANGE = 64


@dataclass(frozen=True)
class Recorded:
    entries: dict[str, FileMetadata] = field(default_factory=dict)
    unfinished: str | None = None
    """The run that last opened the folder, unless it has trained to its end."""
    settled: int = 0
    """All saves up to this order are complete, so recovery ignores them."""
    launches: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By run, what its latest launch has noted for the next."""


def read(store: Store) -> Recorded:
    """The manifest's valid lines. Missing entries are rebuilt from the files' footers."""
    try:
        with store.open(NAME) as stream:
            header, *lines = stream.read().split(b"\n")
    except OSError as error:
        if is_transient(error):
            raise
        return Recorded()
    fields, entries = {}, {}
    with suppress(ValueError, AttributeError):
        require_known_format(json.loads(header), store.path(NAME))
        fields = json.loads(header)
    for line in lines:
        with suppress(ValueError, TypeError):
            entry = FileMetadata.from_stored(decode(line))
            entries[entry.name] = entry
    settled, launches = fields.get("settled"), {}
    with suppress(AttributeError):
        launches = {run: notes for run, notes in fields.get("launches", {}).items() if notes.keys()}
    return Recorded(entries, fields.get("unfinished"), settled if isinstance(settled, int) else 0, launches)


class Manifest:
    """Writes the manifest: a line is added for each file, and the last line for a name counts.

    Object storage cannot add a line. There a long manifest is written only once enough has changed, and
    until then readers take the newest files' descriptions from their footers. They do the same after a failure.
    """

    def __init__(
        self, store: Store, run: str, entries: Collection[FileMetadata], recorded: Recorded, notes: dict[str, Any]
    ) -> None:
        """Raises if nothing can be written to the folder. `notes` are this launch's, which may yet be added to."""
        runs = {entry.run for entry in entries}
        self._launches = {name: each for name, each in recorded.launches.items() if name in runs} | {run: notes}
        self._store, self._header = store, {"format": FORMAT, "unfinished": run, "settled": recorded.settled}
        self._lines = {entry.name: encode(entry.to_stored()) + b"\n" for entry in entries}
        self._length = self._unwritten = 0
        self._is_broken = self._warned = False
        try:
            self._rewrite()
        except Exception as error:
            retrying(store, lambda: store.write(f"{NAME}.probe", lambda stream: None))
            store.remove(f"{NAME}.probe")
            try:
                self._rewrite()
            except Exception:
                self._fail(error)

    def add(self, entry: FileMetadata) -> None:
        line = self._lines[entry.name] = encode(entry.to_stored()) + b"\n"
        self._length += 1
        try:
            if self._is_broken or self._length > 2 * len(self._lines) + 64:
                self._rewrite()
            elif not self._store.append(NAME, line):
                self._unwritten += 1
                in_no_footer = entry.delegated or entry.damaged
                if in_no_footer or self._unwritten * _LINES_PER_CHANGE >= len(self._lines):
                    self._rewrite()
        except Exception as error:
            self._fail(error)

    def drop(self, name: str) -> None:
        """Nothing is written: readers pass over a line whose file is gone."""
        self._lines.pop(name, None)

    def close(self, *, finished: bool) -> None:
        if finished:
            self._header = {"format": FORMAT}
        if finished or self._unwritten or self._is_broken:
            self.write_anew()

    def settle(self, order: int) -> None:
        self._header["settled"] = order
        self.write_anew()

    def write_anew(self) -> None:
        try:
            self._rewrite()
        except Exception as error:
            self._fail(error)

    def _rewrite(self) -> None:
        content = (
            json.dumps({**self._header, "launches": self._launches}).encode() + b"\n" + b"".join(self._lines.values())
        )
        self._store.write(NAME, lambda stream: stream.write(content))
        self._length, self._unwritten, self._is_broken = len(self._lines), 0, False

    def _fail(self, error: Exception) -> None:
        self._is_broken = True
        if not self._warned:
            self._warned = True
            warn(f"Could not update {self._store.path(NAME)}: {error}. It is rebuilt from the files when needed.")
