"""Let a strategy that shards load any folder of ours: from a mirror, without optimizers, or without frozen weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import (
    is_strategy,
    shards_with_torch,
    takes_local_paths_only,
    without_optimizers,
)
from lightning_ckpt_hooks.filesystems.locate import is_local, split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import require_intact
from lightning_ckpt_hooks.formats.left_out import NOTE, note_in
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.frozen.sharded_loading import loading_without
from lightning_ckpt_hooks.loading.sharded.optimizers import ShardedOptimizers
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import reshard


class _Found(NamedTuple):
    path: str
    frozen: dict[str, str]
    has_optimizers: bool = True
    with_state: set[str] | None = None
    """The parameters that have optimizer state. None unless it is a sharded folder."""


class ShardedLoading:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._verifier = run, run.trainer, run.use(Verifier)
        self._optimizers = None
        if run.is_fit and is_strategy(run.trainer, "ModelParallelStrategy"):
            self._optimizers = ShardedOptimizers(run)
            run.on(Event.EVAL_HOOKS_DONE, self._reshard_after_sanity_check, Order.EXIT)

    def read(self, read: Callable[..., Any], path: Any) -> Any:
        """All ranks call this, as they do the strategy's `load_checkpoint`."""
        found = self._verifier.on_rank_zero(partial(self._find, str(path)))
        if self._run.is_fit and not found.has_optimizers:
            raise ValueError(f"{path} has no optimizer state to resume from. CheckpointLoader loads its weights.")
        with ExitStack() as stack:
            if found.frozen:
                stack.enter_context(loading_without(self._run, found.frozen, str(path)))
            if found.with_state is not None and not self._run.is_fit:
                stack.enter_context(without_optimizers(self._trainer))
            elif found.with_state is not None and self._optimizers:
                stack.enter_context(self._optimizers.expecting(found.with_state))
            checkpoint = read(found.path)
        if found.frozen:
            del checkpoint[KEY][NOTE]  # The module is complete.
        return checkpoint

    def _reshard_after_sanity_check(self) -> None:
        """Reshard as at the save: a hook that unfreezes gathered parameters has no lasting effect."""
        if self._trainer.sanity_checking and self._run.state.source:
            reshard(self._trainer.strategy.model or self._trainer.lightning_module)

    def _find(self, path: str) -> _Found:
        if not (is_local(path) or takes_local_paths_only(self._trainer)):
            return _Found(path, {})
        store, name = split(path)
        stat = retrying(store, partial(store.stat, name))
        if stat is None and not is_local(path):
            raise FileNotFoundError(f"There is no checkpoint {path}.")
        head = retrying(store, partial(shards.head_of, store.inner(name))) if stat and stat.is_folder else None
        if not head and is_local(path):
            return _Found(path, {})
        path = require_intact(store, name, self._verifier.make_loadable)
        if head != shards.HEAD or not shards_with_torch(self._trainer):
            return _Found(path, {})
        store, name = split(path)
        folder = store.inner(name)
        note = note_in(shards.skim_head(folder))
        return _Found(path, note, shards.has_optimizers(folder), shards.parameters_with_state(folder))
