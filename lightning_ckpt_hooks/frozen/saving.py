"""Which parameters a file may leave out: those that are frozen, and still as a relaunch would build them."""

import os
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import is_sharded, require_own_backend, shards_with_torch
from lightning_ckpt_hooks.filesystems.locate import split, store_at
from lightning_ckpt_hooks.formats import left_out
from lightning_ckpt_hooks.frozen.loading import FrozenLoading
from lightning_ckpt_hooks.frozen.sharded_saving import ShardsAsBuilt
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part
from lightning_ckpt_hooks.torch_state.digests import Known, digests, dtype_of, has_digest
from lightning_ckpt_hooks.torch_state.shards import is_shard
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, find_submodule, plain_key, uncompiled

_CAST_BY = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_as_built: "weakref.WeakKeyDictionary[nn.Module, dict[str, str]]" = weakref.WeakKeyDictionary()
"""Each module's initial digests. They outlive a run, since what one `fit` trains may be frozen in the next."""


class FrozenWeights:
    """Acts only on rank 0, whose weights are saved. If the model is sharded, all ranks call it together."""

    def __init__(self, run: Run) -> None:
        if run.is_fit:
            require_own_backend(run.trainer, "`save_frozen=False`")
        self._trainer, self._module = run.trainer, run.trainer.lightning_module
        self._shards = ShardsAsBuilt(run) if run.is_fit and shards_with_torch(run.trainer) else None
        self._acts = bool(self._shards) or (run.is_global_zero and not is_sharded(run.trainer))
        run.keep("frozen", Part(lambda: _as_built.get(self._module), self._restore))
        run.use(FrozenLoading)
        if self._acts:
            run.on(Event.LOAD_CHECKPOINT, self._before_load, Order.SAVE)

    def note_as_built(self) -> None:
        """Record the initial digests before anything is loaded. All parameters count: any may be frozen later."""
        if self._acts and self._module not in _as_built:
            _as_built[self._module] = self._digests(self._parameters())

    def count_as_built(self, names: Collection[str], source: str) -> None:
        """A relaunch can load these parameters from `source` again, unless a saver may replace that file."""
        dirpaths = (vars(each).get("dirpath") for each in callbacks_of(self._trainer))
        folders = [store_at(each).identity for each in dirpaths if isinstance(each, str | os.PathLike)]
        if self._acts and split(source)[0].identity not in folders:
            _as_built.setdefault(self._module, {}).update(self._digests(set(map(uncompiled, names))))

    def unchanged(self, weights: Mapping[str, Any], known: Known) -> dict[str, str]:
        """The keys of a state dict that may be left out, with their digests. This reads all frozen weights."""
        built, frozen = (
            _as_built.get(self._module, {}),
            {n for n, p in self._parameters().items() if not p.requires_grad},
        )
        tensors = (key for key, value in weights.items() if has_digest(value) or is_shard(value))
        names = {key: uncompiled(key) for key in tensors if isinstance(key, str)}
        wanted = {key: built[name] for key, name in names.items() if name in frozen and name in built}
        if self._shards:
            unchanged = self._shards.unchanged({names[key]: weights[key] for key in wanted})
            return {key: digest for key, digest in wanted.items() if names[key] in unchanged}
        found = digests(
            {key: weights[key] for key in wanted if weights[key].dtype == dtype_of(wanted[key])}, known=known
        )
        return {key: digest for key, digest in found.items() if digest == wanted[key]}

    def strip_checkpoint(self, checkpoint: dict[str, Any], known: Known) -> dict[str, Any]:
        notes = [self.unchanged(weights, known) for weights in left_out.sections_of(checkpoint).values()] or [{}]
        in_all = {key: digest for key, digest in notes[0].items() if all(key in note for note in notes)}
        return left_out.checkpoint_without(checkpoint, in_all)

    def strip_export(self, part: dict[str, Any], submodule: str, known: Known) -> dict[str, Any]:
        prefix, module = find_submodule(self._module, submodule)
        keys = {prefix + name: plain_key(module, name) for name, _ in module.named_parameters(remove_duplicate=False)}
        note = self.unchanged({name: part[key] for name, key in keys.items() if key in part}, known)
        return left_out.weights_without(part, {keys[name]: digest for name, digest in note.items()})

    def _parameters(self) -> dict[str, nn.Parameter]:
        return by_uncompiled_name(self._module.named_parameters(remove_duplicate=False))

    def _before_load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        self.note_as_built()
        load()

    def _restore(self, at_first_launch: dict[str, str] | None) -> None:
        """Keep only digests that match the first launch: this one may have built its module from trained weights."""
        if at_first_launch is not None and self._module in _as_built:
            _as_built[self._module] = dict(sorted(_as_built[self._module].items() & at_first_launch.items()))

    def _digests(self, names: Collection[str]) -> dict[str, str]:
        if self._shards:
            return self._shards.note(self._parameters().keys() & set(names))
        own = {name: each for name, each in self._parameters().items() if name in names and has_digest(each)}
        return digests(own, _CAST_BY.get(self._trainer.precision))
