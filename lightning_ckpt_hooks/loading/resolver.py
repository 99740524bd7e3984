"""The file that a Trainer loads: rank 0 chooses and verifies it, and all ranks get the same."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import has_own_reader, is_sharded, takes_local_paths_only
from lightning_ckpt_hooks.distributed.ranks import initialized
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import (
    describe_open,
    is_foreign_format,
    require_intact,
    verify,
)
from lightning_ckpt_hooks.formats.in_memory import InMemoryFile
from lightning_ckpt_hooks.formats.metadata import FileMetadata, NewerFormat
from lightning_ckpt_hooks.loading.aliases import Aliases, Source, locate
from lightning_ckpt_hooks.loading.delivery import deliver
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run


class _Found(NamedTuple):
    path: str | None
    entry: FileMetadata | None = None
    is_in_memory: bool = False

    @property
    def identity(self) -> object:
        return (self.entry.order, self.entry.step) if self.entry else bool(self.path)


class Resolver:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._request = run, run.trainer, run.load_request
        self._sources: list[Source] = []
        self._aliases = Aliases(run, self._sources, self._verify)
        self._reads_into_memory = not has_own_reader(run.trainer)
        self._file: InMemoryFile | None = None
        self.diverged: str | None = None
        """The name of a tensor that had diverged in the chosen file."""
        self._unresolved = bool(self._request.alias or self._request.path)
        if run.writes or (run.trainer.world_size > 1 and initialized()):
            # A script that looks for the file itself finds none on the other nodes' disks.
            self._unresolved = run.ranks.any(self._unresolved)
        if self._unresolved:
            self._loading, self._ranks, self._verifier = run.use(Loading), run.ranks, run.use(Verifier)
            run.on(Event.LOAD_CHECKPOINT, self._load)

    def add_source(self, source: Source) -> None:
        self._sources.append(source)

    def _load(self, load: Callable[[Any], None], weights_only: bool | None) -> None:
        self.resolve()
        load(self._request.path)

    def resolve(self) -> None:
        """On all ranks. This comes after every `setup` hook, since one of them may change a `dirpath`."""
        if not self._unresolved:
            return
        self._unresolved = False
        for source in self._sources:
            self._verifier.add_place(source.dirpath)
        first = self._verifier.on_rank_zero(self._choose)
        reports = self._ranks.on_each(partial(self._follow, first))
        for rank, found in enumerate(reports):
            if found.identity != first.identity:
                raise RuntimeError(
                    f"The ranks would load different checkpoints: rank 0 found {first.path or 'nothing'}, and rank "
                    f"{rank} found {found.path or 'nothing'}. Put the file that is meant where rank 0 sees it."
                )
        path = reports[self._ranks.rank].path
        if str(self._request.path) != path:
            self._request.resolve_to(path)
        file, self._file = self._file, None
        if first.is_in_memory:
            self._loading.read_from_memory(str(path), deliver(self._ranks, str(first.path), file))
        self._announce(first)

    def _announce(self, found: _Found) -> None:
        choice, ranking = self._aliases.choice, next((each for each in self._sources if each.monitor), None)
        if self._request.alias == "best" and ranking and found.entry:
            ranking.on_best(str(self._request.path), found.entry.score)
        if self._run.is_global_zero:
            choice.warn()
            if self._aliases.warning:
                warn(self._aliases.warning)
        self._verifier.note_damaged(choice.skipped)
        if found.path and (found.is_in_memory or (choice.found and is_sharded(self._trainer))):
            self._verifier.note_intact(found.path)
        self.diverged = found.entry.diverged if found.entry else None

    def _choose(self) -> _Found:
        path = self._aliases.resolve() if self._request.alias else self._request.path
        if found := self._aliases.choice.found:
            return _Found(path, found[1], self._file is not None)
        return self._named(str(path)) if path else _Found(None)

    def _follow(self, first: _Found) -> _Found:
        """What this rank would load, knowing rank 0's choice."""
        request = self._request
        if self._ranks.is_global_zero or is_sharded(self._trainer):  # Those strategies load one path on all ranks.
            return first
        if not first.is_in_memory:
            return self._choose()
        if request.alias == "last" and first.entry and (newer := self._aliases.newer_on_own_disk(first.entry)):
            return _Found(newer)
        is_its_own = not request.alias and request.path and str(request.path) != first.path
        try:
            own = self._named(str(request.path)) if is_its_own else first
        except (OSError, RuntimeError):
            if os.path.basename(request.path) != os.path.basename(str(first.path)):
                raise
            return first  # This node's copy is unreadable, so use rank 0's.
        return own if own.is_in_memory else first

    def _verify(self, store: Store, entry: FileMetadata) -> None:
        self._file = None
        if takes_local_paths_only(self._trainer):
            self._verifier.make_loadable(store, entry)
            return None
        stat = store.stat(entry.name)
        if not (self._reads_into_memory and stat and not stat.is_folder and not entry.delegated):
            return self._verifier.verify(store, entry)
        self._file = InMemoryFile.verified(store, entry)
        return None

    def _named(self, path: str) -> _Found:
        """Verify a file that was asked for by name, if it is in a format that we can verify."""
        self._file = None
        if path.startswith(("http://", "https://")):
            return _Found(path)
        store, name = split(path)
        stat = retrying(store, partial(store.stat, name))
        if stat and stat.is_folder:  # A sharded folder is verified when it is read.
            return _Found(path, located[1] if (located := locate(path)) else None)
        if stat is None or (not self._reads_into_memory and is_foreign_format(store, name)):
            return _Found(path)
        if not self._reads_into_memory:
            require_intact(store, name, verify)
            return _Found(path, located[1] if (located := locate(path)) else None)
        self._file = InMemoryFile.named(store, name)
        try:
            return _Found(path, describe_open(self._file.stream(), path, FileMetadata(name)), True)
        except NewerFormat:
            raise
        except Exception:  # It is no checkpoint, which the load will say.
            return _Found(path, None, True)
