"""What the next backward pass depends on, beside the weights."""

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.weights import is_sharded

MAX_BYTES = 1 << 30
"""Over all ranks: rank 0 has to hold them all."""


class PendingGradients:
    """Gradients that no optimizer step has used yet, as in the middle of an accumulation."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._used: dict[int, tuple[int, int]] = {}
        manual = () if trainer.lightning_module.automatic_optimization else trainer.optimizers
        self._handles = [
            each.register_step_post_hook(self._see_step)
            for each in manual
            if hasattr(each, "_optimizer_step_post_hooks")
        ]

    def _see_step(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._used[id(weight)] = id(weight.grad), weight.grad._version

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def capture(self, reasons: list[str], *, between_epochs: bool) -> dict[str, torch.Tensor]:
        trainer, module = self._trainer, self._trainer.lightning_module
        if module.automatic_optimization and (between_epochs or not trainer.fit_loop.epoch_loop._should_accumulate()):
            return {}
        pending = {
            name: weight.grad
            for name, weight in module.named_parameters()
            if weight.grad is not None and self._used.get(id(weight)) != (id(weight.grad), weight.grad._version)
        }
        size = trainer.world_size * sum(each.numel() * each.element_size() for each in pending.values())
        if pending and (is_sharded(trainer) or size > MAX_BYTES):
            reasons.append("it was saved with gradients pending, which were sharded or too large to keep")
            return {}
        return {name: gradient.detach() for name, gradient in pending.items()}

    def restore(self, pending: dict[str, torch.Tensor]) -> None:
        for name, weight in self._trainer.lightning_module.named_parameters():
            if name in pending:
                weight.grad = pending[name].to(weight.device, copy=True)


class Buckets:
    """DDP refits its buckets to the order of the first backward pass, and the layout decides the order of
    each sum. So a new process would round its first step differently. Two ranks have only one order."""

    def __init__(self, trainer: Any) -> None:
        self._ddp = ddp = trainer.model
        self._matters = isinstance(ddp, DistributedDataParallel) and trainer.world_size > 2
        self._matters = self._matters and (ddp.static_graph or not ddp.find_unused_parameters)
        named = trainer.lightning_module.named_parameters() if self._matters else ()
        self._weights = {name: weight for name, weight in named if weight.requires_grad}
        self._order: dict[str, None] = {}
        self._hooked = any(w._backward_hooks or w._post_accumulate_grad_hooks for w in self._weights.values())
        self._handles = [
            weight.register_post_accumulate_grad_hook(partial(self._see, name))
            for name, weight in self._weights.items()
        ]

    def _see(self, name: str, weight: torch.Tensor) -> None:
        self._order.setdefault(name)

    def stop_watching(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @property
    def order(self) -> list[str]:
        return list(self._order)

    def restore(self, order: list[str]) -> list[str]:
        """Show DDP a backward pass in the saved order. Returns the reason if that cannot be done."""
        if not self._matters:
            return []
        sparse = any(getattr(module, "sparse", False) is True for module in self._ddp.modules())
        steps_in_backward = self._hooked or any(hasattr(w, "_in_backward_optimizers") for w in self._weights.values())
        if set(order) != set(self._weights) or self._ddp.static_graph or sparse or steps_in_backward:
            return ["DDP's bucket layout cannot be restored for this model, so the first step may round differently"]
        self._ddp.reducer.prepare_for_forward()
        self._ddp.reducer.prepare_for_backward([])
        # Autograd runs the node that was made last first.
        torch.autograd.backward([self._weights[name].sum() for name in reversed(order)])
        self._ddp.zero_grad(set_to_none=True)
        return []
