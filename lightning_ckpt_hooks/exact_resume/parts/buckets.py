"""DDP refits its buckets to the order of the first backward pass, and the layout decides the order of each sum.

So a new process would round its first step differently. With two ranks, the order of a sum does not matter.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


class Buckets(ResumePart):
    def __init__(self, run: Run) -> None:
        self._trainer = trainer = run.trainer
        self._ddp: Any = trainer.model
        self._matters = (
            isinstance(self._ddp, DistributedDataParallel)
            and trainer.world_size > 2
            and (self._ddp.static_graph or not self._ddp.find_unused_parameters)
        )
        named = trainer.lightning_module.named_parameters() if self._matters else ()
        self._weights = {uncompiled(name): weight for name, weight in named if weight.requires_grad}
        self._order: dict[str, None] = {}
        self._hooked = any(w._backward_hooks or w._post_accumulate_grad_hooks for w in self._weights.values())
        self._handles = [
            weight.register_post_accumulate_grad_hook(partial(self._see, name))
            for name, weight in self._weights.items()
        ]
        run.on(Event.BATCH_LOGGED, self._stop_watching)
        run.on_close(self._stop_watching)

    @property
    def order(self) -> list[str]:
        return list(self._order)

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        return {}  # The order is the same on all ranks, and is stored once.

    def restore(self, saved: SavedState) -> None:
        """Show DDP a backward pass in the saved order."""
        if not self._matters or self._trainer.global_step == 0:
            return
        order = list(map(uncompiled, saved.shared["buckets"]))
        sparse = any(getattr(module, "sparse", False) is True for module in self._ddp.modules())
        steps_in_backward = self._hooked or any(hasattr(w, "_in_backward_optimizers") for w in self._weights.values())
        if set(order) != set(self._weights) or self._ddp.static_graph or sparse or steps_in_backward:
            saved.inexact(
                "DDP's bucket layout cannot be restored for this model, so the first step may round differently"
            )
            return
        self._ddp.reducer.prepare_for_forward()
        self._ddp.reducer.prepare_for_backward([])
        # Autograd runs the node that was made last first.
        torch.autograd.backward([self._weights[name].sum() for name in reversed(order)])
        self._ddp.zero_grad(set_to_none=True)

    def _see(self, name: str, weight: torch.Tensor) -> None:
        self._order.setdefault(name)

    def _stop_watching(self) -> None:
        while self._handles:
            self._handles.pop().remove()
