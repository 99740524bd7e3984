"""Which parameters a file may leave out: those that are frozen, and still as a relaunch would build them."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import refuse_sharded
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.storage.formats import left_out
from lightning_ckpt_hooks.storage.stores.locate import split, store_at
from lightning_ckpt_hooks.torch_state.digests import Known, digests, dtype_of, has_digest
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, find_submodule, plain_key, uncompiled

_CAST_BY = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_as_built: "weakref.WeakKeyDictionary[nn.Module, dict[str, str]]" = weakref.WeakKeyDictionary()
"""It outlives a run, since what one `fit` has trained may be frozen for the next."""


class FrozenWeights:
    """It acts on rank 0 alone, whose weights are saved."""

    def __init__(self, run: Run) -> None:
        if run.is_fit:
            refuse_sharded(run.trainer, "`save_frozen=False`")
        self._trainer, self._module = run.trainer, run.trainer.lightning_module
        self._is_global_zero = run.is_global_zero
        self.dirpaths: list[Callable[[], str]] = []
        if run.is_global_zero:
            run.on(Event.LOAD_CHECKPOINT, self._before_load, Order.SAVE)

    def count_as_built(self, submodule: str | None, source: str) -> None:
        """A relaunch can load these weights from `source` again, unless a saver may replace that file."""
        if self._is_global_zero and split(source)[0].identity not in [
            store_at(each()).identity for each in self.dirpaths
        ]:
            prefix = uncompiled(find_submodule(self._module, submodule)[0]) if submodule else ""
            _as_built.setdefault(self._module, {}).update(self._digests(prefix))

    def unchanged(self, weights: Mapping[str, Any], known: Known) -> dict[str, str]:
        """The keys of a state dict that may be left out, with their digests. This reads each frozen weight once."""
        built, frozen = (
            _as_built.get(self._module, {}),
            {n for n, p in self._parameters().items() if not p.requires_grad},
        )
        names = {key: uncompiled(key) for key, value in weights.items() if isinstance(key, str) and has_digest(value)}
        wanted = {key: built[name] for key, name in names.items() if name in frozen and name in built}
        found = digests(
            {key: weights[key] for key in wanted if weights[key].dtype == dtype_of(wanted[key])}, known=known
        )
        return {key: digest for key, digest in found.items() if digest == wanted[key]}

    def slim_checkpoint(self, checkpoint: dict[str, Any], known: Known) -> dict[str, Any]:
        notes = [self.unchanged(weights, known) for weights in left_out.sections_of(checkpoint).values()] or [{}]
        in_all = {key: digest for key, digest in notes[0].items() if all(key in note for note in notes)}
        return left_out.checkpoint_without(checkpoint, in_all)

    def slim_export(self, part: dict[str, Any], submodule: str, known: Known) -> dict[str, Any]:
        prefix, module = find_submodule(self._module, submodule)
        keys = {prefix + name: plain_key(module, name) for name, _ in module.named_parameters(remove_duplicate=False)}
        note = self.unchanged({name: part[key] for name, key in keys.items() if key in part}, known)
        return left_out.weights_without(part, {keys[name]: digest for name, digest in note.items()})

    def _parameters(self) -> dict[str, nn.Parameter]:
        return by_uncompiled_name(self._module.named_parameters(remove_duplicate=False))

    def _before_load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        """Here a relaunch will have just what this launch has. Any parameter may be frozen later."""
        if self._module not in _as_built:
            _as_built[self._module] = self._digests("")
        load()

    def _digests(self, prefix: str) -> dict[str, str]:
        own = {name: each for name, each in self._parameters().items() if name.startswith(prefix) and has_digest(each)}
        return digests(own, _CAST_BY.get(self._trainer.precision))
