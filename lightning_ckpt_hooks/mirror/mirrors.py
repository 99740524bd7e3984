"""The mirrors of a run: which folder each follows, whether it can be reached, and the wait for it at the end."""

import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.scanning import scan
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.retry import is_transient, retrying
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.mirror.uploader import Mirror
from lightning_ckpt_hooks.policy.naming import versions
from lightning_ckpt_hooks.run.run import Run


@dataclass(eq=False)
class MirrorOptions:
    url: str
    dirpath: str | None
    timeout: float

    @cached_property
    def store(self) -> Store:
        return store_at(self.url)

    def follows(self, store: Store) -> bool:
        return self.dirpath is None or store_at(self.dirpath).identity == store.identity


class Mirrors:
    """Any rank may ask which can be reached. The rest is for rank 0."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.options: list[MirrorOptions] = []
        self._answers: dict[MirrorOptions, bool] = {}
        self._joined: dict[MirrorOptions, Mirror] = {}
        self._running: dict[MirrorOptions, Mirror] = {}
        self._started: dict[MirrorOptions, Mirror] = {}

    def reachable(self, homes: Collection[Store]) -> list[Store]:
        """The mirrors of these folders. One that does not answer is an error, unless its folder has a checkpoint."""
        followed = ((each, [home for home in homes if each.follows(home)]) for each in self.options)
        return [each.store for each, own in followed if own and self._answers_for(each, own)]

    def _answers_for(self, options: MirrorOptions, homes: list[Store]) -> bool:
        if options not in self._answers:
            entries = (entry for home in homes for entry in scan(home).values())
            can_do_without = any(entry.is_checkpoint and entry.is_good for entry in entries)
            give_up = threading.Event()
            if can_do_without:
                give_up.set()
            try:
                retrying(options.store, options.store.list, give_up)
                self._answers[options] = True
            except Exception as error:
                if not (can_do_without and is_transient(error)):
                    raise with_context(error, f"Cannot reach the mirror {options.url}") from error
                self._answers[options] = False
                if self._run.is_global_zero:
                    warn(f"The mirror {options.url} does not answer ({error}). Going on from the local files.")
        return self._answers[options]

    def join(self, folders: list[Folder], *, read_only: bool) -> None:
        homes = [self._home_of(each, folders) for each in self.options]
        if len(set(homes)) < len(homes) or len({each.store.identity for each in self.options}) < len(homes):
            raise ValueError("Each CheckpointMirror needs a folder and a URL of its own.")
        for options, home in zip(self.options, homes, strict=True):
            mirror = self._joined[options] = Mirror(home, options.store, _spare_last_names)
            if self._answers_for(options, [home.store]):
                mirror.adopt(read_only=read_only)

    def _home_of(self, options: MirrorOptions, folders: list[Folder]) -> Folder:
        urls = listed(folder.store.url for folder in folders)
        if any(folder.store.identity == options.store.identity for folder in folders):
            raise ValueError(f"A saver writes to {options.url} itself. Give CheckpointMirror another URL.")
        match [folder for folder in folders if options.follows(folder.store)]:
            case [home]:
                return home
            case []:
                raise ValueError(f"CheckpointMirror is to copy {options.dirpath}, but the savers write to {urls}.")
        raise ValueError(f"The savers write to {urls}. Tell CheckpointMirror which to copy, with `dirpath`.")

    def start(self) -> None:
        self._running, self._joined = self._joined, {}
        self._started = self._running
        for mirror in self._running.values():
            mirror.start()

    def lags(self) -> list[dict[str, Any]]:
        """How far each is behind. Any thread may ask."""
        return [{"url": options.url, **mirror.lag()} for options, mirror in self._started.items()]

    def end(self, *, finished: bool) -> None:
        """Wait for the mirrors. It is an error if one is still behind."""
        running, self._running, faults = self._running, {}, []
        for options, mirror in running.items():
            if missing := mirror.end(options.timeout, finished=finished):
                cause = f" Its last error was: {mirror.error}" if mirror.error else ""
                faults.append(
                    f"The mirror {options.url} still lacks {listed(missing)}, with `timeout` at {options.timeout:g} s. "
                    f"The local files are kept, and the next launch tries again.{cause}"
                )
        if faults:
            raise TimeoutError(" ".join(faults))

    def close(self) -> None:
        for mirror in self._joined.values():
            mirror.folder.close()
        try:
            self.end(finished=False)
        except TimeoutError as error:
            warn(str(error))  # The exception that ends the run is another one.


def _spare_last_names(entry: FileMetadata) -> Iterator[str] | None:
    return versions("last", ".ckpt") if str(entry.owner).startswith("interval") else None
