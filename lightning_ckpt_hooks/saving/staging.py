"""The snapshots of one `fit`: buffers that are ready for the first, and copies that overlap with training."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, may_edit_checkpoints
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.frozen import FrozenWeights
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated_weights import KeptWeights
from lightning_ckpt_hooks.storage.staging.copies import Copies
from lightning_ckpt_hooks.storage.staging.stager import SnapshotPart, Stager
from lightning_ckpt_hooks.torch_state.digests import has_digest
from lightning_ckpt_hooks.torch_state.optimizer_guard import Guard, unshared_state
from lightning_ckpt_hooks.torch_state.submodules import find_submodule


class Staging:
    """It acts on rank 0 alone."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._stager = Stager()
        self._savers: list[Saver] = []
        self._batches = 0
        self._next_look: int | None = 0
        """The batch after which to size the buffers again. None once a checkpoint has done so."""

    def prepare_for(self, saver: Saver) -> None:
        if self._run.is_global_zero and not self._savers:
            self._run.on(Event.BATCH_END, self._end_batch, Order.TRACK)
        self._savers.append(saver)

    def release(self) -> None:
        self._stager.release()

    def keep(self, weights: dict[str, Any], *, swapped: bool) -> KeptWeights:
        is_slim = not any(saver.options.with_frozen for saver in self._savers)
        left_out = self._run.use(FrozenWeights).unchanged(weights, {}) if is_slim else {}
        return KeptWeights(weights, self._stager, left_out, swapped=swapped)

    def lay_out(self, plan: SavePlan, contents: list[Any]) -> tuple[list[Any], Copies]:
        if any(saver.options.with_optimizer for saver in plan.savers):
            self._next_look = None
        part: SnapshotPart = "rest of unchanged" if plan.weights_are_staged else "rest" if plan.kept else "whole"
        return self._stager.lay_out(contents, part=part)

    def start(self, plan: SavePlan, copies: Copies) -> Callable[[], None]:
        """Call this once the dump is freed, or all its tensors count as shared. Returns the wait for the copies.

        Only optimizer state is deferred. Any layer or hook may change a weight, and torch cannot tell us before.
        """
        optimizers = self._trainer.optimizers if self._batches and not plan.exiting else []
        unshared = {optimizer: ids for optimizer in optimizers if (ids := unshared_state(optimizer))}
        has_deferred = copies.start(set().union(*unshared.values()))
        guards = [Guard(optimizer, copies.fence) for optimizer in unshared if has_deferred]

        def wait() -> None:
            try:
                copies.wait()
            finally:
                for guard in guards:
                    guard.lift()

        return wait

    def _end_batch(self) -> None:
        """An optimizer makes its state at its first step, and a layer may be unfrozen later."""
        self._batches += 1
        if self._next_look is not None and self._batches > self._next_look:
            self._next_look = self._batches + min(self._batches // 2, 64)
            tensors = [each for saver in self._savers if saver.options.background for each in self._expected(saver)]
            storages = [each.untyped_storage() for each in tensors if has_digest(each)]
            storages = [each for each in storages if each.device.type in ("cpu", "cuda")]
            gpu = next((each.device for each in storages if each.device.type == "cuda"), None)
            self._stager.warm_up(sum({each._cdata: each.nbytes() for each in storages}.values()), gpu)

    def _expected(self, saver: Saver) -> Iterator[Any]:
        """Less rather than more: projects drop a large frozen model from their checkpoints in a hook."""
        trainer, options = self._trainer, saver.options
        for root in trainer.lightning_module, *averaged_modules(trainer):
            may_drop = may_edit_checkpoints(trainer) or _edits_state_dict(root)
            for path in saver.submodules:
                module = find_submodule(root, path)[1] if path else root
                if options.with_frozen and not may_drop:
                    yield from module.parameters()
                    yield from _persistent_buffers(module)
                else:
                    yield from (each for each in module.parameters() if each.requires_grad)
        for optimizer in trainer.optimizers if options.with_optimizer else ():
            for own in getattr(optimizer, "state", {}).values():
                yield from own.values() if isinstance(own, dict) else ()


def _edits_state_dict(root: nn.Module) -> bool:
    return any(type(each).state_dict is not nn.Module.state_dict or each._state_dict_hooks for each in root.modules())


def _persistent_buffers(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        named = module.named_buffers(recurse=False)
        yield from (each for name, each in named if name not in module._non_persistent_buffers_set)
