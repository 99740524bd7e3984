"""A folder and its mirror. The savers' rules say which of the run's files stay, and each of the two gets those."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, takewhile

from lightning_ckpt_hooks.directory.arrival import place, take_in
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.lineage import age, is_ahead, progress
from lightning_ckpt_hooks.directory.retention import Keep, dispensable, surplus
from lightning_ckpt_hooks.directory.series import Kind, Series, sorted_into_series
from lightning_ckpt_hooks.filesystems import leftovers
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.mirror.transfer import Gone, Transfer

Identity = tuple[str | None, int]
_ROOM_IN_FILES = 4
"""A download leaves the disk room for itself and for a save with all its names."""


class Pair:
    """`push` and `pull` may run beside a save. So what is downloaded joins the folder only at `take_arrivals`."""

    def __init__(
        self,
        home: Folder,
        mirror: Folder,
        keeps: Callable[[], dict[str, Keep]],
        last_in: Callable[[Folder], LastName | None],
    ) -> None:
        """`home` is open. The mirror may be too, or else `push` opens it."""
        self.home, self.mirror, self._keeps = home, mirror, keeps
        self._last_at_home, self._last = last_in(home), last_in(mirror)
        self._arrivals: deque[tuple[FileMetadata, str]] = deque()
        self._gone: set[tuple[str, int]] = set()
        """The files that the folder has recorded, and no longer holds intact."""
        self._reserved = mirror.names - home.names - {LAST}
        self._of_this_run = {each.name for each in mirror.own_files()}
        self._must_look = False
        home.reserve(self._is_reserved)
        home.on_commit(self.take_arrivals)

    # What is to be done. Any thread may ask.

    def uploads(self) -> list[FileMetadata]:
        there = _by_identity(self.mirror.own_files())
        missing = (each for each in self._wanted() if each.identity not in there)
        return [each for each in missing if each.monitor or not each.resumable or each.order < self.home.rescued_at]

    def downloads(self) -> list[FileMetadata]:
        here = {*self._at_home(), *(entry.identity for entry, _ in list(self._arrivals))}
        return [each for each in self._wanted() if each.identity not in here]

    def lacking(self) -> list[str]:
        """The names that the mirror lacks."""
        return [each.name for each in self.uploads()] + [LAST] * bool(self._last and self._last.wanted())

    def _at_home(self) -> dict[Identity, FileMetadata]:
        return _by_identity(each for each in self.home.own_files() if (each.name, each.order) not in self._gone)

    def _wanted(self) -> list[FileMetadata]:
        """The files that stay, most urgent first.

        The best come before the one to resume from, since a resume that has passed their step cannot make them again.
        """
        here = self._at_home()
        files = _by_identity(self.mirror.own_files()) | here
        for identity in self._surplus(files) - self._surplus(here):  # A lowered limit waits for the saver's next save.
            del files[identity]
        rankings = sorted_into_series((each for each in files.values() if each.monitor), self.home.line)
        best = {each.by_rank[0].identity for each in rankings.values()}
        by_progress = sorted(files.values(), key=lambda each: (progress(each.line, each.step), age(each)), reverse=True)
        first = next((each for each in by_progress if each.resumable and each.is_good), None)
        return sorted(by_progress, key=lambda each: (each.identity not in best, each is not first))

    def _surplus(self, files: dict[Identity, FileMetadata]) -> set[Identity]:
        series, keeps = sorted_into_series(files.values(), self.home.line), self._keeps()

        def others() -> Iterable[FileMetadata]:
            return chain(reversed(files.values()), *(each.own_files() for each in self.home.neighbours))

        kinds = {each._replace(diverged=False) for each in series if each.owner in keeps}
        going = (surplus(keeps[str(kind.owner)], kind, series, others, lambda _: True) for kind in kinds)
        return {each.identity for each in chain.from_iterable(going)}

    # The mirror's thread.

    def push(self, transfer: Transfer, is_overtaken: Callable[[], bool]) -> Exception | None:
        """Bring the mirror up to date. Returns what keeps a file from being copied, where waiting would not help."""
        self._look()
        self._must_look, obstacle = True, None  # After an error, a write may have succeeded all the same.
        self._prune()
        for entry in takewhile(lambda _: not is_overtaken(), self.uploads()):
            put = partial(transfer.upload, self.home.store, entry, self.mirror)
            try:
                place(self.mirror, entry, self._replaceable(entry), put)
            except Gone:
                self._gone = self._gone | {(entry.name, entry.order)}
            except Damaged as error:
                obstacle = obstacle or RuntimeError(f"{entry.name} cannot be copied: {error}")
            self._prune()
        leftovers.discard_again(self.mirror.store)
        self._must_look = False
        return obstacle

    def pull(self, transfer: Transfer, is_overtaken: Callable[[], bool]) -> None:
        """Download what only the mirror has."""
        for entry in takewhile(lambda _: not is_overtaken(), self.downloads()):
            self._download(entry, transfer)

    def settle(self) -> None:
        """After the last save: take the downloads in, and let the mirror lose what they have pushed out."""
        if self._arrivals:
            self.take_arrivals()
            self._prune()

    def look_again(self) -> None:
        """Files may have been deleted by hand, on either side."""
        self._must_look = True

    def _look(self) -> None:
        if not self.mirror.is_open:
            self.mirror.open()
            self._warn_of_late_news()
        self.mirror.hold()
        if self._must_look:
            self.mirror.refresh()
            own, names = self.home.own_files(), self.home.store.list()
            self._gone = {(each.name, each.order) for each in own if each.name not in names}

    def _warn_of_late_news(self) -> None:
        step = max((each.step for each in self.home.own_files()), default=0)
        if ahead := [e for e in self.mirror.entries.values() if e.resumable and is_ahead(e, self.home.line, step)]:
            warn(
                f"The mirror {self.mirror.store.url} answers again, and has step {max(each.step for each in ahead)}, "
                'which this run has not reached. That file is kept, and a relaunch with `ckpt_path="last"` takes it.'
            )

    def _replaceable(self, entry: FileMetadata) -> list[FileMetadata]:
        there = self.mirror.index.by_name.get(entry.given_name)
        if there is None or there.owner != entry.owner or there.identity in {e.identity for e in self._wanted()}:
            return []
        return dispensable([there], lambda: chain([entry], self.mirror.stand_ins()))

    def _prune(self) -> None:
        """The mirror loses a file only for what it holds itself, and never one that the folder has kept."""
        if self._last and (entry := self._last.wanted()):
            self._last.follow(entry)
        kept = {*self._at_home(), *(each.identity for each in self._wanted())}
        for owner, keep in self._keeps().items():
            for kind in self.mirror.kinds(owner):
                for entry in self.mirror.surplus(keep, kind):
                    if entry.identity not in kept:
                        self.mirror.prune(entry)

    def _download(self, entry: FileMetadata, transfer: Transfer) -> None:
        home = self.home.store
        if isinstance(home, LocalStore) and shutil.disk_usage(home.url).free < _ROOM_IN_FILES * entry.size:
            return
        try:
            self._arrivals.append((entry, transfer.download(self.mirror.store, entry, home)))
        except Damaged as error:
            self.mirror.mark_damaged(entry, error)
        except (Gone, FileNotFoundError):
            self.mirror.refresh()

    # The thread that writes to the folder.

    def fetch_best(self) -> None:
        """Before the first round. The savers judge by the folder, so it needs the best file of each ranking now."""
        tried: set[Identity] = set()
        while missing := [each for each in self._best_files() if each.identity not in {*tried, *self._at_home()}]:
            for entry in missing:
                tried.add(entry.identity)
                self.mirror.retrying(partial(self._download, entry, Transfer(lambda: False)))
        self.take_arrivals()

    def _best_files(self) -> list[FileMetadata]:
        rankings = sorted_into_series((each for each in self._wanted() if each.monitor), self.home.line)
        return [each.by_rank[0] for each in rankings.values()]

    def take_arrivals(self) -> None:
        home = self.home
        while self._arrivals:
            entry, hidden = self._arrivals[0]
            try:
                going = take_in(home, entry, self._keeps().get(str(entry.owner)), home.store, hidden)
                self._gone = {each for each in self._gone if each[1] != entry.order or not home.store.stat(each[0])}
                if self._last_at_home:
                    self._last_at_home.catch_up()
                for each in going:
                    home.prune(each)
            except Exception as error:
                warn(f"Could not take {self.mirror.path(entry)} into {home.store.url}: {error}")
            finally:
                leftovers.discard(home.store, hidden)
                self._arrivals.popleft()

    def _is_reserved(self, new: FileMetadata) -> bool:
        """A name means the same file in both places, unless the new file pushes the mirror's out."""
        there, keep = self.mirror.index.by_name.get(new.name), self._keeps().get(str(new.owner))
        if new.name not in self._reserved or (new.name in self._of_this_run and new.name not in self.mirror.entries):
            return False
        if not (there and keep and Kind.of(there) == Kind.of(new)):
            return True
        both = {Kind.of(new): Series.of([there, new])}
        return there not in surplus(keep, Kind.of(new), both, tuple, lambda _: True)


def _by_identity(entries: Iterable[FileMetadata]) -> dict[Identity, FileMetadata]:
    return {each.identity: each for each in entries if not each.damaged}
