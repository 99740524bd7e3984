"""`ModelPruning` saves the product of each weight and its mask, and nothing of the weights that it resets to."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks, lottery_tickets
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name


class Pruning(ResumePart):
    """Only rank 0 saves this state."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._is_used = bool(builtin_callbacks(run.trainer, "ModelPruning"))

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        # Pruning uses the masked weights of the last forward pass, and none runs between a resume and the epoch's end.
        return {"pruning": phase not in AFTER_EPOCH and self._run.progress.last_batch} if self._is_used else {}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        if not (self._is_used and self._run.is_global_zero):
            return {"pruning": {}} if self._is_used else {}
        masks = [
            (path, name, *_pruned(module, name), getattr(module, name).detach() if captured["pruning"] else None)
            for path, module in by_uncompiled_name(self._trainer.lightning_module.named_modules()).items()
            for name in _pruned_names(module)
        ]
        # On the CPU, a reset makes the weight share memory with its initial copy, so both are trained.
        tickets = [None if _is_shared(*each) else each[1].detach() for each in self._tickets()]
        tensors = [each for own in (tickets, *masks) for each in own if torch.is_tensor(each)]
        is_kept = sum(each.nbytes for each in tensors) <= MAX_BYTES
        return {"pruning": {"masks": masks, "tickets": tickets} if is_kept else None}

    def _tickets(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each weight, with the one that it is reset to."""
        return [
            (getattr(module, f"{name}_orig" if name in _pruned_names(module) else name), getattr(first, name))
            for module, first, name in lottery_tickets(self._trainer)
        ]

    def restore(self, saved: SavedState) -> None:
        if not self._is_used:
            return
        if not (stored := saved.shared["ranks"][0].get("pruning")):
            saved.inexact("ModelPruning's masks are not in the file, or were too large to keep")
            return
        modules = by_uncompiled_name(self._trainer.lightning_module.named_modules())
        for path, name, weight, mask, product in stored["masks"]:
            module = modules[path]
            if name not in _pruned_names(module):
                prune.identity(module, name)
            getattr(module, f"{name}_orig").data.copy_(weight)
            getattr(module, f"{name}_mask").copy_(mask)
            setattr(module, name, (weight * mask if product is None else product).to(getattr(module, name)))
        for (weight, first), ticket in zip(self._tickets(), stored["tickets"], strict=False):
            first.data = weight.data if ticket is None else ticket.to(first, copy=True)


def _pruned_names(module: nn.Module) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return [each._tensor_name for each in hooks if isinstance(each, prune.BasePruningMethod)]


def _pruned(module: nn.Module, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    return getattr(module, f"{name}_orig").detach(), getattr(module, f"{name}_mask").bool()


def _is_shared(weight: torch.Tensor, first: torch.Tensor) -> bool:
    return weight.data_ptr() == first.data_ptr()
