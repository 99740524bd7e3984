"""What `ckpt_path="last"` and `ckpt_path="best"` mean.

Lightning picks "last" by modification time, and "best" from the first checkpoint callback.
"""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks, builtin_last_checkpoints
from lightning_ckpt_hooks.bridge.ckpt_path import hpc_checkpoint
from lightning_ckpt_hooks.bridge.strategies import has_own_reader
from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.catalog import Choice, Located, Verify
from lightning_ckpt_hooks.directory.lineage import standing_among
from lightning_ckpt_hooks.directory.scanning import (
    entry_for,
    is_of_unknown_format,
    scan,
    unfinished_run,
)
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import is_local, split, store_at
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import FileMetadata, Measure
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.run.run import Run

_LOOKS_SAVED = re.compile(r"^(?!\.)(last\b|.*\.(ckpt|pt|pth|bin|tar|pkl)\b)")


class Source(NamedTuple):
    """A callback's checkpoints."""

    dirpath: Callable[[], str]
    saves_regularly: bool
    monitor: str | None
    mode: str
    run_id: str | None
    measure: Measure | None
    """That of its ranking in a `fit` that is over."""
    on_best: Callable[[str, float | None], None]
    """Called with the path and score of the file that "best" resolved to."""


class Aliases:
    def __init__(self, run: Run, sources: list[Source], verifier: Verify) -> None:
        self._run, self._trainer, self._request = run, run.trainer, run.load_request
        self.sources, self._verifier = sources, verifier
        self.choice = Choice()
        self.warning: str | None = None

    def resolve(self) -> str | None:
        return self._last(resumable=self._run.is_fit) if self._request.alias == "last" else self._best()

    def newer_on_own_disk(self, chosen: FileMetadata) -> str | None:
        """For the other ranks: a file that "last" would have meant, if rank 0 had seen it."""
        dirpaths = {source.dirpath() for source in self._sources_of_last()}
        found = [(store, e) for store in map(store_at, filter(is_local, dirpaths)) for e in scan(store).values()]
        standing = standing_among([chosen, *(entry for _, entry in found)])
        for store, entry in catalog.furthest_first(found, resumable=self._run.is_fit):
            is_another = (entry.order, entry.step) != (chosen.order, chosen.step)
            if is_another and standing(entry) > standing(chosen) and entry.is_good:
                with suppress(Damaged):
                    verify(store, entry)
                    return store.path(entry.name)
        return None

    def _sources_of_last(self) -> list[Source]:
        if self._request.implied and self._run.is_fit and not any(each.saves_regularly for each in self.sources):
            return []  # As in Lightning, a best file alone does not make a plain `fit` go on.
        return self.sources

    def _last(self, *, resumable: bool) -> str | None:
        sources = self._sources_of_last()
        stores = {store.identity: store for store in (store_at(source.dirpath()) for source in sources)}
        stores |= {store.identity: store for store in self._run.use(Mirrors).reachable(stores.values())}
        found = {store.path(e.name): (store, e) for store in stores.values() for e in scan(store).values()}
        if sources and (requeued := self._requeued(stores.values(), found.values())):
            found[requeued[0].path(requeued[1].name)] = requeued
        after_errors = [each.ckpt_path for each in builtin_callbacks(self._trainer, "OnExceptionCheckpoint")]
        of_stock_savers = builtin_last_checkpoints(self._trainer)
        for path in *after_errors, *of_stock_savers:
            if located := locate(path):
                found[located[0].path(located[1].name)] = _by_step(located, found) if path in after_errors else located
        self.choice = catalog.first_intact(catalog.furthest_first(found.values(), resumable=resumable), self._verifier)
        self._run.state.note_passed_over(self.choice.passed_over(found.values()))
        if self.choice.path is None and (unranked := self._unranked(of_stock_savers)):
            self.choice = Choice()
            return unranked
        folders = " and ".join(store.url for store in stores.values())
        if self.choice.path is None and not resumable:
            raise ValueError(f'`ckpt_path="{self._request.alias}"` found no checkpoint in {folders}.')
        if self.choice.path is None:
            self.warning = _why_afresh(stores.values(), found, told={*self.choice.foreign})
        return self.choice.path

    def _unranked(self, of_stock_savers: list[str]) -> str | None:
        """Lightning's own choice among files whose step we cannot read: those of a plugin, or with another suffix."""
        times, of_plugin = {}, has_own_reader(self._trainer)
        for path in of_stock_savers:
            store, name = split(path)
            located = locate(path) if of_plugin else None
            is_readable = name.endswith((".ckpt", ".pt", ".pth")) and not (located and is_of_unknown_format(*located))
            if not is_readable and (stat := retrying(store, partial(store.stat, name))):
                times[path] = stat.modified
        return max(times, key=times.__getitem__, default=None)

    def _requeued(self, stores: Collection[Store], found: Collection[Located]) -> Located | None:
        """The file of Lightning's SLURM handler. Experiments may share its folder, so it must be of this run."""
        path = hpc_checkpoint(self._trainer)
        if not (located := path and locate(path)):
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
        self.choice = catalog.choose_best(located, source.monitor, source.run_id, self._verifier, source.measure)
        if self.choice.found is None:
            cause = "`fast_dev_run` saves none" if self._run.is_dev_run else "this run has saved none"
            raise ValueError(
                f'`ckpt_path="best"` found no checkpoint ranked by {source.monitor!r} in {store.url}: {cause}.'
            )
        return str(self.choice.path)


def _why_afresh(stores: Collection[Store], found: dict[str, Located], told: Collection[str]) -> str | None:
    """For a `fit` that has found nothing to resume from, beside files that a user may take for checkpoints."""
    folders = " and ".join(store.url for store in stores)
    if any(
        entry.is_good and entry.step >= 0 and (entry.is_checkpoint or not entry.order) for _, entry in found.values()
    ):
        return (
            f"No checkpoint in {folders} has both the optimizer state and the training weights to resume from. "
            "Starting afresh."
        )
    paths = (store.path(name) for store in stores for name in _all_names(store) if _LOOKS_SAVED.search(name))
    if others := sorted(path for path in paths if path not in told and not path.startswith(tuple(found))):
        return (
            f'Starting afresh beside {listed(others, limit=3)}: `ckpt_path="last"` takes only Lightning checkpoints '
            "that lie in the folder itself and end in .ckpt, .pt or .pth. To go on from another, pass its path."
        )
    return None


def _all_names(store: Store) -> Collection[str]:
    with suppress(OSError):  # A folder inside it may be someone else's.
        return store.files()
    return ()


def locate(path: Any) -> Located | None:
    store, name = split(path)
    stat = retrying(store, partial(store.stat, name))
    entry = retrying(store, partial(entry_for, store, name, stat)) if stat else None
    return (store, entry) if entry else None


def _by_step(located: Located, others: dict[str, Located]) -> Located:
    """Rank an `OnExceptionCheckpoint` file that has no `order` by its step.

    That callback removes its file when a run succeeds, so the file is not from an earlier, finished run.
    """
    store, entry = located
    resumable = [each for _, each in others.values() if each.resumable]
    newest = max(resumable, key=standing_among(resumable), default=entry)
    if entry.order or entry.step <= newest.step:
        return located
    return store, replace(entry, order=newest.order + 1, line=newest.line)
