"""A file with a run's one line of results. A run knows its own by the content, and replaces no other."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.naming import versions

_MAX_BYTES = 1 << 20


class ReportFile:
    def __init__(self, path: str) -> None:
        self._path, (self._store, self._name) = path, split(path)

    def find(self, lines: Collection[str]) -> list[str]:
        """Those of the lines that a version of the file holds."""
        with self._storage():
            return [content for _, content in self._versions() if content in lines] if lines else []

    def require_writable(self) -> None:
        with self._storage():
            self._put(f".{self._name}.probe", "")
            self._store.remove(f".{self._name}.probe")

    def write(self, line: str, earlier: Collection[str]) -> None:
        with self._storage():
            name = next(name for name, content in self._versions() if content in ("", line, *earlier))
            self._put(name, f"{line}\n")
        if name != self._name and not earlier:
            warn(f"{self._path} holds other results, so this run's are in {name}.")

    def _versions(self) -> Iterator[tuple[str, str]]:
        """Each name with its content, up to the first that is free."""
        for name in versions(*os.path.splitext(self._name)):
            yield name, (content := retrying(self._store, partial(self._read, name)))
            if not content:
                return

    def _read(self, name: str) -> str:
        if not self._store.is_file(name):
            return ""
        with self._store.open(name) as stream:
            return stream.read(_MAX_BYTES).decode(errors="replace").strip()

    def _put(self, name: str, text: str) -> None:
        retrying(self._store, partial(self._store.write, name, lambda stream: stream.write(text.encode())))

    @contextmanager
    def _storage(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise with_context(error, f"Cannot write {self._path}") from error
