"""The mirrors of a run: which folder each follows, whether it can be reached, and the wait for it at the end."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_ckpt_hooks.directory.catalog import Verify
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.directory.scanning import scan
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.retry import is_transient, retrying
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.mirror.folder import MirroredFolder
from lightning_ckpt_hooks.mirror.uploader import Uploader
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
        self._options: list[MirrorOptions] = []
        self._answers: dict[MirrorOptions, bool] = {}
        self._homes: dict[MirrorOptions, MirroredFolder] = {}
        self._uploaders: dict[MirrorOptions, Uploader] = {}
        self._has_ended = False

    def add(self, options: MirrorOptions) -> None:
        self._options.append(options)

    @property
    def are_used(self) -> bool:
        return bool(self._options)

    def reachable(self, homes: Collection[Store]) -> list[Store]:
        """The mirrors of these folders. One that does not answer is an error, unless its folder has a checkpoint."""
        followed = ((each, [home for home in homes if each.follows(home)]) for each in self._options)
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

    def folders_for(self, stores: list[Store], verify: Verify) -> list[Folder]:
        """A folder for each of the savers' stores: a `MirroredFolder` where it has a mirror."""
        mirrors = {self._home_of(each, stores): each for each in self._options}
        if len({each.store.identity for each in mirrors.values()}) < len(self._options):
            raise ValueError("Each CheckpointMirror needs a folder and a URL of its own.")
        run_id, folders = self._run.state.id, []
        for number, store in enumerate(stores):
            if options := mirrors.get(store):
                self._homes[options] = MirroredFolder(store, run_id, number, verify, options.store)
            folders.append(self._homes[options] if options else Folder(store, run_id, number, verify))
        return folders

    def _home_of(self, options: MirrorOptions, stores: list[Store]) -> Store:
        urls = listed(store.url for store in stores)
        if any(store.identity == options.store.identity for store in stores):
            raise ValueError(f"A saver writes to {options.url} itself. Give CheckpointMirror another URL.")
        match list(filter(options.follows, stores)):
            case [home]:
                return home
            case []:
                raise ValueError(f"CheckpointMirror is to copy {options.dirpath}, but the savers write to {urls}.")
        raise ValueError(f"The savers write to {urls}. Tell CheckpointMirror which to copy, with `dirpath`.")

    def read(self, *, read_only: bool) -> None:
        """Read the mirrors. Call this after the local folders have been read."""
        for options, home in self._homes.items():
            if self._answers_for(options, [home.store]):
                home.read_mirror(read_only=read_only)

    def start(self, rules: Callable[[Folder], dict[str, Keep]]) -> None:
        """`rules` gives what each owner keeps in a folder. A kill may have left more than that in its mirror."""
        uploaders = {each: Uploader(home, is_open=self._answers[each]) for each, home in self._homes.items()}
        for home in self._homes.values():
            for owner, keep in rules(home).items():
                for entry in keep.surplus(home.series(owner), home.exists):
                    if home.store_of(entry) is not home.store:
                        home.prune(entry)
        self._uploaders = uploaders
        for uploader in uploaders.values():
            uploader.start()

    def lags(self) -> list[dict[str, Any]]:
        """How far each is behind. Any thread may ask."""
        return [{"url": options.url, **uploader.lag()} for options, uploader in self._uploaders.items()]

    def end(self, *, finished: bool) -> None:
        """Wait for the mirrors. It is an error if one is still behind."""
        if self._has_ended:
            return
        self._has_ended, faults = True, []
        for options, uploader in self._uploaders.items():
            if missing := uploader.end(options.timeout, finished=finished):
                cause = f" Its last error was: {uploader.error}" if uploader.error else ""
                faults.append(
                    f"The mirror {options.url} still lacks {listed(missing)}, with `timeout` at {options.timeout:g} s. "
                    f"The local files are kept, and the next launch tries again.{cause}"
                )
        if faults:
            raise TimeoutError(" ".join(faults))

    def close(self) -> None:
        if not self._uploaders:  # Each closes its own folder.
            for home in self._homes.values():
                home.mirror.close()
        try:
            self.end(finished=False)
        except TimeoutError as error:
            warn(str(error))  # The exception that ends the run is another one.
