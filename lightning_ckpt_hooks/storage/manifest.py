"""The manifest, which keeps each file's metadata beside the files. See docs/format.md."""

import json
from collections.abc import Iterable
from contextlib import suppress

from lightning_ckpt_hooks.storage.metadata import FORMAT, FileMetadata, decode, encode, require_known_format
from lightning_ckpt_hooks.storage.stores.base import Store

_NAME = ".ckpt-hooks.jsonl"
_LINES_PER_CHANGE = 64


def read(store: Store) -> dict[str, FileMetadata]:
    """The lines that can be read. The files themselves make up for the others."""
    try:
        with store.open(_NAME) as stream:
            header, *lines = stream.read().split(b"\n")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with suppress(ValueError, AttributeError):
        require_known_format(json.loads(header), store.path(_NAME))
    entries = {}
    for line in lines:
        with suppress(ValueError, TypeError):
            entry = FileMetadata.from_stored(decode(line))
            entries[entry.name] = entry
    return entries


class Manifest:
    """Writes the manifest: a line is added for each file, and the last line for a name counts.

    Object storage cannot add a line. There a long manifest is written only once enough has changed, and
    until then readers take the newest files' descriptions from their footers.
    """

    def __init__(self, store: Store, entries: Iterable[FileMetadata]) -> None:
        self._store = store
        self._lines = {entry.name: encode(entry.to_stored()) + b"\n" for entry in entries}
        self._rewrite()

    def add(self, entry: FileMetadata) -> None:
        line = self._lines[entry.name] = encode(entry.to_stored()) + b"\n"
        self._length += 1
        if self._length > 2 * len(self._lines) + 64:
            self._rewrite()
        elif not self._store.append(_NAME, line):
            self._unwritten += 1
            in_no_footer = entry.delegated or entry.damaged
            if in_no_footer or self._unwritten * _LINES_PER_CHANGE >= len(self._lines):
                self._rewrite()

    def flush(self) -> None:
        if self._unwritten:
            self._rewrite()

    def drop(self, name: str) -> None:
        """Nothing is written: readers pass over a line whose file is gone."""
        self._lines.pop(name, None)

    def _rewrite(self) -> None:
        content = json.dumps({"format": FORMAT}).encode() + b"\n" + b"".join(self._lines.values())
        self._store.write(_NAME, lambda stream: stream.write(content))
        self._length, self._unwritten = len(self._lines), 0
