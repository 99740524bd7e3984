"""The file that a Trainer loads: rank 0 chooses and verifies it, and all ranks get the same."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import has_own_reader, has_own_writer, is_sharded, takes_local_paths_only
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
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.driver import Checkpointer


class _Found(NamedTuple):
    path: str | None
    entry: FileMetadata | None = None
    is_spooled: bool = False

    @property
    def identity(self) -> object:
        return (self.entry.order, self.entry.step) if self.entry else bool(self.path)


class Resolver:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._request = run, run.trainer, run.load_request
        self.sources: list[Source] = []
        self._aliases = Aliases(run, self.sources, self._verify)
        self._spools = not has_own_reader(run.trainer)
        self._spool: InMemoryFile | None = None
        self._unresolved = bool(self._request.alias or self._request.path)
        if run.writes or (run.trainer.world_size > 1 and initialized()):
            # A script that looks for the file itself finds none on the other nodes' disks.
            self._unresolved = run.ranks.any(self._unresolved)
        if self._unresolved:
            self._loading, self._ranks, self._checks = run.use(Loading), run.ranks, run.use(Verifier)
            run.on(Event.LOAD_CHECKPOINT, self._load)

    def _load(self, load: Callable[[Any], None], weights_only: bool | None) -> None:
        self.resolve()
        load(self._request.path)

    def resolve(self) -> None:
        """On all ranks. This comes after every `setup` hook, since one of them may change a `dirpath`."""
        if not self._unresolved:
            return
        self._unresolved = False
        self._checks.places += [each.dirpath for each in self.sources]
        first = self._checks.on_rank_zero(self._choose)
        reports = self._ranks.on_each(partial(self._follow, first))
        for rank, found in enumerate(reports):
            if found.identity != first.identity:
                raise RuntimeError(
                    f"The ranks would load different checkpoints: rank 0 found {first.path or 'nothing'}, and rank "
                    f"{rank} found {found.path or 'nothing'}. Put the file that is meant where rank 0 sees it."
                )
        path = reports[self._ranks.rank].path
        if str(self._request.path) != path:
            self._request.path = path
        spool, self._spool = self._spool, None
        if first.is_spooled:
            self._loading.spooled = str(path), deliver(self._ranks, str(first.path), spool)
        self._announce(first)

    def _announce(self, found: _Found) -> None:
        choice, ranking = self._aliases.choice, next((each for each in self.sources if each.monitor), None)
        if self._request.alias == "best" and ranking and found.entry:
            ranking.files.best_path = str(self._request.path)
            ranking.files.scores[ranking.files.best_path] = found.entry.score
        if self._run.is_global_zero:
            choice.warn()
            if self._aliases.notice:
                warn(self._aliases.notice)
        if checkpointer := self._run.find(Checkpointer):
            checkpointer.damaged.update(choice.skipped)
            is_verified = found.is_spooled or (choice.found and is_sharded(self._trainer))
            checkpointer.verified = found.path if is_verified else checkpointer.verified
            self._run.use(Divergence).in_loaded_file = found.entry.diverged if found.entry else None

    def _choose(self) -> _Found:
        path = self._aliases.resolve() if self._request.alias else self._request.path
        if found := self._aliases.choice.found:
            return _Found(path, found[1], self._spool is not None)
        return self._named(str(path)) if path else _Found(None)

    def _follow(self, first: _Found) -> _Found:
        """What this rank would load, knowing rank 0's choice."""
        request = self._request
        if self._ranks.is_global_zero or is_sharded(self._trainer):  # Those strategies load one path on all ranks.
            return first
        if not first.is_spooled:
            return self._choose()
        if request.alias == "last" and first.entry and (newer := self._aliases.newer_on_own_disk(first.entry)):
            return _Found(newer)
        is_its_own = not request.alias and request.path and str(request.path) != first.path
        try:
            own = self._named(str(request.path)) if is_its_own else first
        except (OSError, RuntimeError):
            if os.path.basename(request.path) != os.path.basename(str(first.path)):
                raise
            return first  # It is this node's copy, and a bad one.
        return own if own.is_spooled else first

    def _verify(self, store: Store, entry: FileMetadata) -> None:
        self._spool = None
        if takes_local_paths_only(self._trainer):
            self._checks.make_loadable(store, entry)
            return None
        stat = store.stat(entry.name)
        if not (self._spools and stat and not stat.is_folder and not entry.delegated):
            return self._checks.verify(store, entry)
        self._spool = InMemoryFile.verified(store, entry)
        return None

    def _named(self, path: str) -> _Found:
        """Verify a file that was asked for by name, if it is in a format that we can verify."""
        self._spool = None
        if path.startswith(("http://", "https://")):
            return _Found(path)
        store, name = split(path)
        stat = retrying(store, partial(store.stat, name))
        if stat and stat.is_folder:  # It is verified as it is read.
            return _Found(path, located[1] if (located := locate(path)) else None)
        if stat is None or (has_own_writer(self._trainer) and is_foreign_format(store, name)):
            return _Found(path)
        if not self._spools:
            require_intact(store, name, verify)
            return _Found(path, located[1] if (located := locate(path)) else None)
        self._spool = InMemoryFile.named(store, name)
        try:
            return _Found(path, describe_open(self._spool.stream(), path, FileMetadata(name)), True)
        except NewerFormat:
            raise
        except Exception:  # It is no checkpoint, which the load will say.
            return _Found(path, None, True)
