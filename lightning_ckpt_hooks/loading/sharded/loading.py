"""Let a strategy that shards load any folder of ours: from a mirror, without optimizers, or without frozen weights."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.patches import Patches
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
from lightning_ckpt_hooks.frozen.loading import Completion, differing_shards, other_frozen_weights
from lightning_ckpt_hooks.loading.sharded.optimizers import ShardedOptimizers
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import reshard, sharded_weights
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


class _Found(NamedTuple):
    path: str
    frozen: dict[str, str]
    has_optimizers: bool = True
    with_state: set[str] | None = None
    """The parameters that have optimizer state. None unless it is a sharded folder."""


class ShardedLoading:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._checks = run, run.trainer, run.use(Verifier)
        self._completion = run.use(Completion)
        self._optimizers = None
        if run.is_fit and is_strategy(run.trainer, "ModelParallelStrategy"):
            self._optimizers = ShardedOptimizers(run)
            run.on(Event.EVAL_HOOKS_DONE, self._reshard_after_sanity_check, Order.EXIT)

    def read(self, read: Callable[..., Any], path: Any) -> Any:
        """All ranks call this, as they do the strategy's own."""
        found = self._checks.on_rank_zero(partial(self._find, str(path)))
        if self._run.is_fit and not found.has_optimizers:
            raise ValueError(f"{path} has no optimizer state to resume from. CheckpointLoader loads its weights.")
        with ExitStack() as stack:
            if found.frozen:
                self._require_frozen(found.frozen, str(path))
                stack.enter_context(_hiding(self._model, found.frozen))
            if found.with_state is not None and not self._run.is_fit:
                stack.enter_context(without_optimizers(self._trainer))
            elif found.with_state is not None and self._optimizers:
                stack.enter_context(self._optimizers.expecting(found.with_state))
            checkpoint = read(found.path)
        if found.frozen:
            del checkpoint[KEY][NOTE]  # The module is complete.
        return checkpoint

    def _reshard_after_sanity_check(self) -> None:
        """The save left the parameters sharded. A hook that unfreezes gathered ones has no lasting effect."""
        if self._trainer.sanity_checking and self._run.state.source:
            reshard(self._model)

    @property
    def _model(self) -> nn.Module:
        return self._trainer.strategy.model or self._trainer.lightning_module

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
        path = require_intact(store, name, self._checks.make_loadable)
        if head != shards.HEAD or not shards_with_torch(self._trainer):
            return _Found(path, {})
        store, name = split(path)
        folder = store.inner(name)
        note = note_in(shards.skim_head(folder))
        return _Found(path, note, shards.has_optimizers(folder), shards.parameters_with_state(folder))

    def _require_frozen(self, note: dict[str, str], path: str) -> None:
        if (differing := self._differing(note)) and self._completion.suppliers:
            for supply in self._completion.suppliers:
                supply()
            differing = self._differing(note)
        if differing:
            raise other_frozen_weights(path, differing)

    def _differing(self, note: dict[str, str]) -> list[str]:
        module = self._trainer.lightning_module
        own = sharded_weights(self._model, module, None).own
        note = {uncompiled(key): digest for key, digest in note.items()}
        differing = [key for key in differing_shards(note, own) if key in own or module.strict_loading]
        return self._run.ranks.broadcast(differing)


@contextmanager
def _hiding(model: nn.Module, keys: Collection[str]) -> Iterator[None]:
    """In the block, the model's state dict lacks these keys, and it loads one without them."""
    names, hidden, patches = set(map(uncompiled, keys)), {}, Patches()
    dump, load = model.state_dict, model.load_state_dict

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        weights = dump(*args, **kwargs)
        hidden.update({key: weights.pop(key) for key in list(weights) if uncompiled(key) in names})
        return weights

    def load_state_dict(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        patches.undo()
        whole = copy.copy(state_dict)
        whole.update(hidden)
        return load(whole, *args, **kwargs)

    patches.set(model, "state_dict", state_dict)
    patches.set(model, "load_state_dict", load_state_dict)
    try:
        yield
    finally:
        patches.undo()
