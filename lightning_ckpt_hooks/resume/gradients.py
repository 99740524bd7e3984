"""Gradients that no optimizer step has used yet, as in the middle of an accumulation."""

from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.bridge.strategies import is_sharded
from lightning_ckpt_hooks.resume.part import MAX_BYTES, ResumePart, SavedState, copied_to
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name


class PendingGradients(ResumePart):
    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._used: dict[int, tuple[int, int]] = {}
        if not self._module.automatic_optimization:
            for optimizer in run.trainer.optimizers:
                if hasattr(optimizer, "_optimizer_step_post_hooks"):  # A wrapper may skip `Optimizer.__init__`.
                    run.on_close(optimizer.register_step_post_hook(self._see_step).remove)

    def _see_step(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._used[id(weight)] = id(weight.grad), weight.grad._version

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        are_used = phase in AFTER_EPOCH or not self._run.progress.accumulating
        if self._module.automatic_optimization and are_used and not self._swa_uses_them_again(phase):
            return {"gradients": {}}
        pending = {
            name: weight.grad
            for name, weight in self._module.named_parameters()
            if weight.grad is not None and self._used.get(id(weight)) != (id(weight.grad), weight.grad._version)
        }
        size = self._run.trainer.world_size * sum(each.numel() * each.element_size() for each in pending.values())
        if pending and (is_sharded(self._run.trainer) or size > MAX_BYTES):
            reasons.append("it was saved with gradients pending, which were sharded or too large to keep")
            return {"gradients": {}}
        return {"gradients": {name: gradient.detach() for name, gradient in pending.items()}}

    def _swa_uses_them_again(self, phase: Phase) -> bool:
        """Its extra epoch for BatchNorm has no backward pass, and ends with a step all the same."""
        trainer = self._run.trainer
        ends = (each.swa_end for each in builtin_callbacks(trainer, "StochasticWeightAveraging"))
        is_over = phase in AFTER_EPOCH or self._run.progress.last_batch
        return is_over and any(trainer.current_epoch == end == (trainer.max_epochs or 0) - 2 for end in ends)

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        return {"gradients": copied_to(captured["gradients"], "cpu")}

    def restore(self, saved: SavedState) -> None:
        pending = {} if saved.is_new_rank else by_uncompiled_name(saved.own["gradients"].items())
        for name, weight in by_uncompiled_name(self._module.named_parameters()).items():
            if name in pending:
                weight.grad = pending[name].to(weight.device, copy=True)
