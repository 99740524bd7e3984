"""The mirrors of a run: which folder each follows, whether it can be reached, and the wait for it at the end."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.directory.scanning import scan
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.retry import is_transient, retrying
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.mirror.follower import Follower
from lightning_ckpt_hooks.mirror.pair import Pair
from lightning_ckpt_hooks.run.run import Run


@dataclass(eq=False)
class MirrorOptions:
    url: str
    dirpath: str | None
    timeout: float

    @cached_property
    def store(self) -> Store:
        store = store_at(self.url)
        store.reconnect()  # Its thread must not share an SFTP connection with another.
        return store

    def follows(self, store: Store) -> bool:
        return self.dirpath is None or store_at(self.dirpath).identity == store.identity


class Mirrors:
    """Any rank may ask which can be reached. The rest is for rank 0."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._options: list[MirrorOptions] = []
        self._answers: dict[MirrorOptions, bool] = {}
        self._folders: dict[MirrorOptions, tuple[Folder, Folder]] = {}
        """The folder that each follows, and its own."""
        self._followers: dict[MirrorOptions, Follower] = {}
        self._has_ended = False

    def add(self, options: MirrorOptions) -> None:
        self._options.append(options)

    def reachable(self, homes: Collection[Store]) -> list[Store]:
        """The mirrors of these folders. One that does not answer is an error, unless its folder has a checkpoint."""
        followed = ((each, [home for home in homes if each.follows(home)]) for each in self._options)
        return [each.store for each, own in followed if own and self._answers_for(each, own)]

    def _answers_for(self, options: MirrorOptions, homes: list[Store]) -> bool:
        if options not in self._answers:
            try:
                retrying(options.store, options.store.list)
                self._answers[options] = True
            except Exception as error:
                entries = (entry for home in homes for entry in scan(home).values())
                if not (is_transient(error) and any(entry.is_checkpoint and entry.is_good for entry in entries)):
                    raise with_context(error, f"Cannot reach the mirror {options.url}") from error
                self._answers[options] = False
                if self._run.is_global_zero:
                    warn(f"The mirror {options.url} does not answer ({error}). Going on from the local files.")
        return self._answers[options]

    def follow(self, homes: list[Folder]) -> None:
        """Give each mirror one of the savers' folders."""
        by_store = {home.store: home for home in homes}
        followed = {self._home_of(each, list(by_store)): each for each in self._options}
        if len({each.store.identity for each in followed.values()}) < len(self._options):
            raise ValueError("Each CheckpointMirror needs a folder and a URL of its own.")
        self._folders = {
            each: (by_store[at], Folder(each.store, by_store[at].run, notes=by_store[at].notes))
            for at, each in followed.items()
        }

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

    def read(self, damaged: Collection[str], *, read_only: bool) -> list[Folder]:
        """Read the mirrors that answer, and return them. Call this after the local folders have been read."""
        mirrors = [own for each, (home, own) in self._folders.items() if self._answers_for(each, [home.store])]
        for mirror in mirrors:
            (mirror.look if read_only else mirror.open)(damaged)
        return mirrors

    def have_more(self) -> bool:
        """Whether a mirror has a file of this run that its folder lacks."""
        return any(
            {each.identity for each in own.own_files() if not each.damaged}
            - {each.identity for each in home.own_files()}
            for home, own in self._folders.values()
        )

    def start(
        self, keeps: Callable[[Folder], dict[str, Keep]], last_in: Callable[[Folder, Folder], LastName | None]
    ) -> None:
        """For a folder, `keeps` gives what each owner keeps, and `last_in` its `last.ckpt` there or in its mirror."""
        followers = {}
        for options, (home, mirror) in self._folders.items():
            mirror.join(home.line, home.neighbours)
            pair = Pair(home, mirror, partial(keeps, home), partial(last_in, home))
            pair.fetch_best()
            followers[options] = Follower(pair)
        self._followers = followers
        for follower in followers.values():
            follower.start()

    def lags(self) -> list[dict[str, Any]]:
        """How far each is behind. Any thread may ask."""
        return [{"url": options.url, **follower.lag()} for options, follower in self._followers.items()]

    def end(self, *, finished: bool) -> None:
        """Wait for the mirrors. It is an error if one is still behind."""
        if self._has_ended:
            return
        self._has_ended, faults = True, []
        for options, follower in self._followers.items():
            if missing := follower.end(options.timeout, finished=finished):
                cause = f" Its last error was: {follower.error}" if follower.error else ""
                faults.append(
                    f"The mirror {options.url} still lacks {listed(missing)}, with `timeout` at {options.timeout:g} s. "
                    f"The local files are kept, and the next launch tries again.{cause}"
                )
        if faults:
            raise TimeoutError(" ".join(faults))

    def close(self) -> None:
        if not self._followers:  # Each closes its own folder.
            for _, mirror in self._folders.values():
                mirror.close()
        try:
            self.end(finished=False)
        except TimeoutError as error:
            warn(str(error))  # The exception that ends the run is another one.
