"""Keep a second folder equal to one that a run saves to, from a thread that nothing waits for."""

import posixpath
import threading
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.scanning import age_rank, entry_for
from lightning_ckpt_hooks.filesystems import retry, subfolders
from lightning_ckpt_hooks.filesystems.base import COPY_BYTES, SizedFill, Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import check, read_description, stored_description, verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.mirror.folder import MirroredFolder

_DELEGATED: dict[str, Any] = {"names": ()}
"""Stands in for the description of what a strategy or plugin wrote."""


class Uploader:
    """It compares the two folders after each commit, so it needs no queue, and skips what is obsolete by then."""

    def __init__(self, home: MirroredFolder, *, is_open: bool) -> None:
        """`is_open` is False where the mirror has not answered yet."""
        self._home, self._mirror = home, home.mirror
        self.error: Exception | None = None
        """Why the latest round has failed."""
        self._last = LastName(home.mirror) if is_open else None
        self._warned = self._finished = False
        self._seen = {(entry.name, entry.order) for entry in home.mirror.own_files()}
        """The files that `home` has counted. Only those are ever deleted from the mirror."""
        self._gone: set[tuple[str, int]] = set()
        self._ending, self._stopped = threading.Event(), threading.Event()
        # A daemon, since a server that does not answer must not keep the process alive past the timeout.
        self._thread = threading.Thread(target=self._follow, name="ckpt-hooks-mirror", daemon=True)

    def start(self) -> None:
        self._mirror.stop_retrying()  # A round is tried again as a whole, since its files may be obsolete by then.
        self._wanted()
        self._thread.start()

    def end(self, timeout: float, *, finished: bool) -> list[str]:
        """Wait for the mirror to catch up, and stop. Returns the names that it lacks."""
        self._finished = finished
        self._ending.set()
        self._home.end_commit()
        try:
            self._thread.join(timeout)
        finally:
            self._stopped.set()
        last = [LAST] if self._file_for_last() else []
        return [entry.name for entry in self._missing()] + last

    def lag(self) -> dict[str, Any]:
        """Any thread may ask."""
        missing, here, there = self._missing(), _newest_step(self._home), _newest_step(self._mirror)
        return {
            "missing": [each.name for each in missing],
            "steps_behind": max(here - there, 0),
            "error": str(self.error) if self.error and missing else None,
        }

    def _wanted(self) -> list[FileMetadata]:
        wanted = [entry for entry in self._home.own_files() if not entry.damaged]
        self._seen.update((entry.name, entry.order) for entry in wanted)
        return wanted

    def _missing(self) -> list[FileMetadata]:
        """The newest file that a run can go on from comes first, then the others from new to old."""
        there = {name: entry.order for name, entry in dict(self._mirror.entries).items() if not entry.damaged}
        behind = (each for each in self._wanted() if there.get(each.name, -1) < each.order)
        missing = sorted((e for e in behind if (e.name, e.order) not in self._gone), key=age_rank, reverse=True)
        first = next((each for each in missing if each.resumable and each.is_good), None)
        return sorted(missing, key=lambda each: each is not first)

    def _follow(self) -> None:
        failures = 0
        while not self._stopped.is_set():
            is_last_round = self._ending.is_set()
            try:
                obstacle = self._round()
            except Exception as error:
                self._note_failure(error)
                pauses, failures = retry.PAUSES, failures + 1
                (self._stopped if is_last_round else self._ending).wait(pauses[min(failures, len(pauses)) - 1])
                continue
            self.error, failures = None, 0
            if obstacle:
                self._note_failure(obstacle)
            if is_last_round:
                break
            self._home.wait_for_commit()
        self._mirror.close(finished=self._finished and self.error is None and not self._stopped.is_set())

    def _note_failure(self, error: Exception) -> None:
        self.error = error
        if not (self._warned or self._stopped.is_set()):
            self._warned = True
            warn(
                f"The mirror {self._mirror.store.url} has failed with {type(error).__name__}: {error}. "
                "Training and local saves go on, and it is tried again until they end."
            )

    def _round(self) -> Exception | None:
        """Returns what keeps a file from being copied, where waiting would not help."""
        if self.error:
            self._mirror.store.reconnect()
        if self._last is None:
            self._mirror.open()
            self._last = LastName(self._mirror)
        obstacles, is_ending = [], self._ending.is_set()
        if is_ending:  # Files may have been deleted there.
            for name in self._mirror.entries.keys() - self._mirror.store.list().keys():
                self._mirror.forget(name)
        for entry in self._missing():
            if self._ending.is_set() != is_ending:
                return None  # The last round starts with the newest file.
            try:
                self._upload(entry)
            except (Damaged, FileExistsError) as error:  # These concern one file only.
                obstacles.append(RuntimeError(f"{entry.name} cannot be copied: {error}"))
            self._prune()
        self._prune()
        return obstacles[0] if obstacles else None

    def _upload(self, entry: FileMetadata) -> None:
        name, there = entry.name, self._mirror.entries
        if self._home.entries.get(name) != entry:
            return
        if (name not in there or there[name].run != entry.run) and self._belongs_to_other_run(name):
            raise FileExistsError("the mirror has another file of that name")
        try:
            is_sharded = shards.is_folder(self._home.store, name)
            is_there = self._upload_folder(entry) if is_sharded else self._upload_file(entry)
        except FileNotFoundError:
            if self._home.store.stat(name):  # It is the mirror's error.
                raise
            is_there = False
        if is_there:
            self._mirror.record(entry)
        else:
            self._gone.add((name, entry.order))

    def _upload_file(self, entry: FileMetadata) -> bool:
        """False if it has been replaced, by a later save or by hand."""
        with self._home.store.open(entry.name) as stream:  # Pruning cannot take an open file away.
            own = _DELEGATED if entry.delegated else read_description(stream)
            if own is None or own.get("order", entry.order) != entry.order:
                return False
            if not self._copy_on_server(entry, own):
                check(stream, entry)
                self._mirror.store.write(entry.name, SizedFill(partial(self._copy, stream), entry.size))
        return True

    def _upload_folder(self, entry: FileMetadata) -> bool:
        home, name = self._home.store, entry.name
        with ExitStack() as stack:
            if isinstance(home, LocalStore):  # Hard-link the files, so that pruning cannot remove them.
                source, home = home.inner(name), stack.enter_context(subfolders.scratch(home))
                subfolders.copy_files(source, shards.in_order_of_writing(source), home.inner(name))
                if not source.files():
                    return False
            own = _DELEGATED if entry.delegated else stored_description(home, name)
            if own is None or own.get("order", entry.order) != entry.order:
                return False
            if not self._copy_on_server(entry, own):
                verify(home, entry)
                subfolders.put(self._mirror.store, name, partial(self._copy_folder, home.inner(name)))
        return True

    def _copy_on_server(self, entry: FileMetadata, own: dict[str, Any]) -> bool:
        """If the mirror has the content under another name, its server makes the copy."""
        store, there = self._mirror.store, self._mirror.entries
        copies = (there[each] for each in own["names"] if each in there and not there[each].damaged)
        if same := next((each for each in copies if (each.order, each.size) == (entry.order, entry.size)), None):
            names.duplicate(store, entry.name, store, same.name)
        return same is not None

    def _copy_folder(self, source: Store, target: Store) -> None:
        stats = source.files()
        for name in shards.in_order_of_writing(source):
            folder, file = posixpath.split(name)
            with source.open(name) as stream:
                fill = SizedFill(partial(self._copy, stream), stats[name].size)
                (target.inner(folder) if folder else target).write(file, fill)

    def _belongs_to_other_run(self, name: str) -> bool:
        """Whether another run owns this name. An upload of ours may have succeeded although its response was lost."""
        stat = self._mirror.store.stat(name)
        if stat and stat.is_folder and subfolders.is_partial(self._mirror.store, name):
            return False
        found = entry_for(self._mirror.store, name, stat) if stat else None
        return stat is not None and (found is None or found.run != self._mirror.run)

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        source.seek(0)
        while data := source.read(COPY_BYTES):
            if self._stopped.is_set():
                raise TimeoutError("the run has ended")
            target.write(data)

    def _file_for_last(self) -> FileMetadata | None:
        """The file that the mirror's `last.ckpt` should point to, if it does not yet."""
        own = (each for each in self._mirror.own_files() if each.is_good and str(each.owner).startswith("interval"))
        newest, last = max(own, key=age_rank, default=None), self._mirror.entries.get(LAST)
        return newest if newest and (last is None or last.order < newest.order) else None

    def _prune(self) -> None:
        """A file is deleted only while its series has more in the mirror than the saver keeps."""
        if self._last and (newest := self._file_for_last()):
            self._last.point_at(newest)
        wanted, own = self._wanted(), sorted(self._mirror.own_files(), key=age_rank)
        kept = {entry.name for entry in wanted}
        surplus = Counter(map(_series, own)) - Counter(map(_series, wanted))
        for entry in own:
            if surplus[_series(entry)] and entry.name not in kept and (entry.name, entry.order) in self._seen:
                self._mirror.prune(entry)
                surplus[_series(entry)] -= 1


def _series(entry: FileMetadata) -> tuple[str | None, bool]:
    return entry.owner, entry.is_good


def _newest_step(folder: Folder) -> int:
    usable = [entry for entry in folder.own_files() if entry.resumable and entry.is_good]
    return max(usable, key=age_rank).step if usable else 0
