"""What `ckpt_path="last"` and `ckpt_path="best"` mean, and the check of any file that a Trainer loads.

Lightning picks "last" by modification time, and "best" from the first checkpoint callback.
"""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks, builtin_last_checkpoints
from lightning_ckpt_hooks.bridge.ckpt_path import hpc_checkpoint
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import has_own_writer
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.resume.loading import Loading
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.checkpointer import Checkpointer
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.mirrors import Mirrors
from lightning_ckpt_hooks.saving.savers.base import SavedFiles
from lightning_ckpt_hooks.storage import catalog
from lightning_ckpt_hooks.storage.catalog import Choice, Located
from lightning_ckpt_hooks.storage.formats.examine import is_foreign_format, require_intact
from lightning_ckpt_hooks.storage.scanning import age_rank, entry_for, scan, unfinished_run
from lightning_ckpt_hooks.storage.stores.base import Store
from lightning_ckpt_hooks.storage.stores.locate import split, store_at
from lightning_ckpt_hooks.storage.stores.retry import retrying


class Source(NamedTuple):
    """A callback's checkpoints."""

    dirpath: Callable[[], str]
    keeps_last: bool
    monitor: str | None
    mode: str
    run_id: str | None
    files: SavedFiles


class Resolver:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._request = run, run.trainer, run.load_request
        self.sources: list[Source] = []
        self._choice = Choice()
        self._notice: str | None = None
        self._unresolved = bool(self._request.alias or self._request.path)
        if self._unresolved:
            run.use(Loading)
            self._ranks = run.ranks
            run.on(Event.LOAD_CHECKPOINT, self._load)

    def _load(self, load: Callable[[Any], None], weights_only: bool | None) -> None:
        self.resolve()
        load(self._request.path)

    def resolve(self) -> None:
        """On all ranks. This comes after every `setup` hook, since one of them may change a `dirpath`."""
        if not self._unresolved:
            return
        self._unresolved = False
        reports = self._ranks.on_each(self._resolve_here)
        for rank, (identity, path) in enumerate(reports):
            if identity != reports[0][0]:
                raise RuntimeError(
                    f"The ranks would load different checkpoints: rank 0 found {reports[0][1]}, and rank {rank} "
                    f"found {path}. All ranks must see the same folder."
                )
        if self._run.is_global_zero:
            self._choice.warn()
            if self._notice:
                warn(self._notice)
        if checkpointer := self._run.find(Checkpointer):
            checkpointer.damaged.update(self._choice.skipped)
            self._run.use(Divergence).in_loaded_file = self._choice.found[1].diverged if self._choice.found else None

    def _resolve_here(self) -> tuple[Any, str]:
        """What tells this rank's file from another, and its path."""
        request = self._request
        if request.alias:
            request.path = self._last(resumable=self._run.is_fit) if request.alias == "last" else self._best()
        if request.path and not self._choice.found:
            self._choice = self._verified(request.path)
        found = self._choice.found
        return (found[1].order, found[1].step) if found else bool(request.path), str(request.path or "nothing")

    def _last(self, *, resumable: bool) -> str | None:
        sources = self.sources
        if self._request.implied and self._run.is_fit and not any(each.keeps_last for each in sources):
            sources = []  # As in Lightning, a best file alone does not make a plain `fit` go on.
        stores = {store.identity: store for store in (store_at(source.dirpath()) for source in sources)}
        stores |= {store.identity: store for store in self._run.use(Mirrors).reachable(stores.values())}
        found = {store.path(e.name): (store, e) for store in stores.values() for e in scan(store).values()}
        if sources and (requeued := self._requeued(stores.values(), found.values())):
            found[requeued[0].path(requeued[1].name)] = requeued
        after_errors = [each.ckpt_path for each in builtin_callbacks(self._trainer, "OnExceptionCheckpoint")]
        for path in *after_errors, *builtin_last_checkpoints(self._trainer):
            if located := _locate(path):
                found[located[0].path(located[1].name)] = _by_step(located, found) if path in after_errors else located
        self._choice = catalog.first_intact(catalog.newest_first(found.values(), resumable=resumable))
        folders = " and ".join(store.url for store in stores.values())
        if self._choice.path is None and not resumable:
            raise ValueError(f'`ckpt_path="{self._request.alias}"` found no checkpoint in {folders}.')
        if self._choice.path is None and any(e.is_checkpoint and e.is_good and e.step >= 0 for _, e in found.values()):
            self._notice = (
                f"No checkpoint in {folders} has both the optimizer state and the training weights to resume from. "
                "Starting afresh."
            )
        return self._choice.path

    def _requeued(self, stores: Collection[Store], found: Collection[Located]) -> Located | None:
        """The file of Lightning's SLURM handler. Experiments may share its folder, so it must be of this run."""
        path = hpc_checkpoint(self._trainer)
        if not (located := path and _locate(path)):
            return None
        runs = {entry.run for _, entry in found} | set(map(unfinished_run, stores))
        on_new_disk = not found and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return located if on_new_disk or located[1].run in runs - {None} else None

    def _best(self) -> str | None:
        if source := next((each for each in self.sources if each.monitor), None):
            return self._best_of(source)
        ranking = [each for each in builtin_callbacks(self._trainer, "ModelCheckpoint") if each.monitor]
        if not ranking:
            return self._last(resumable=False)  # As in Lightning, without a monitor.
        if path := next((each.best_model_path for each in ranking if each.best_model_path), None):
            return str(path)
        raise ValueError(
            f'`ckpt_path="best"` means the best file of ModelCheckpoint(monitor={ranking[0].monitor!r}), which knows '
            "of none: it remembers only what it has saved itself. Pass the file's path, or rank with BestCheckpoint."
        )

    def _best_of(self, source: Source) -> str:
        store = store_at(source.dirpath())
        stores = store, *self._run.use(Mirrors).reachable([store])
        located = [(each, e) for each in stores for e in scan(each).values() if e.mode in (None, source.mode)]
        self._choice = catalog.choose_best_of(located, source.monitor, source.run_id)
        if self._choice.found is None:
            cause = "`fast_dev_run` saves none" if self._run.is_dev_run else "this run has saved none"
            raise ValueError(
                f'`ckpt_path="best"` found no checkpoint ranked by {source.monitor!r} in {store.url}: {cause}.'
            )
        path = source.files.best_path = str(self._choice.path)
        source.files.scores[path] = self._choice.found[1].score
        return path

    def _verified(self, path: Any) -> Choice:
        """Verify a file that was asked for by name, if it is in a format that we can verify."""
        if str(path).startswith(("http://", "https://")):
            return Choice()
        store, name = split(path)
        stat = retrying(store, partial(store.stat, name))
        if stat is None or stat.is_folder or (has_own_writer(self._trainer) and is_foreign_format(store, name)):
            return Choice()
        require_intact(store, name)
        return Choice(_locate(path))


def _locate(path: Any) -> Located | None:
    store, name = split(path)
    stat = retrying(store, partial(store.stat, name))
    entry = retrying(store, partial(entry_for, store, name, stat)) if stat else None
    return (store, entry) if entry else None


def _by_step(located: Located, others: dict[str, Located]) -> Located:
    """`OnExceptionCheckpoint` removes its file when a run succeeds, so one without our order is no leftover."""
    store, entry = located
    newest = max((each for _, each in others.values() if each.resumable), key=age_rank, default=entry)
    if entry.order or entry.step <= newest.step:
        return located
    return store, replace(entry, order=newest.order + 1)
