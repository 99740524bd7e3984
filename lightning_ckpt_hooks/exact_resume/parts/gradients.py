"""Gradients that no optimizer step has used yet, as in the middle of an accumulation."""

from collections.abc import Iterable
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.bridge.strategies import is_sharded, is_strategy
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.copies import copied_to
from lightning_ckpt_hooks.torch_state.shards import is_shard, local
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name


class PendingGradients(ResumePart):
    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._shards = list(self._module.named_parameters()) if is_sharded(run.trainer) else []
        """The sharded parameters, listed now: later the module may hold gathered ones instead."""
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
        if is_strategy(self._run.trainer, "DeepSpeedStrategy"):
            # DeepSpeed accumulates by its own batch count, which does not reset between epochs.
            engine: Any = self._run.trainer.strategy.model
            if engine.micro_steps % engine.gradient_accumulation_steps():
                reasons.append("it was saved in the middle of one of DeepSpeed's gradient accumulations")
            return {"gradients": {}}
        are_used = phase in AFTER_EPOCH or not self._run.progress.accumulating
        if self._module.automatic_optimization and are_used and not self._swa_uses_them_again(phase):
            return {"gradients": {}}
        pending = [
            (name, weight, weight.grad)
            for name, weight in self._weights()
            if weight.grad is not None and self._used.get(id(weight)) != (id(weight.grad), weight.grad._version)
        ]
        own = {name: local(gradient).detach() for name, _, gradient in pending}
        size = self._run.trainer.world_size * sum(each.numel() * each.element_size() for each in own.values())
        if size > MAX_BYTES or self._are_out_of_reach(pending):
            reasons.append("it was saved with gradients pending, which were sharded or too large to keep")
            return {"gradients": {}}
        return {"gradients": own}

    def _weights(self) -> Iterable[tuple[str, Any]]:
        return self._shards or self._module.named_parameters()

    def _are_out_of_reach(self, pending: list[tuple[str, Any, Any]]) -> bool:
        """FSDP hides gradients in its own buffers under `no_sync`, and tensor parallelism may leave partial sums."""
        if not self._shards:
            return False
        if not pending:
            return self._module.automatic_optimization
        is_laid_out = (getattr(w, "placements", None) == getattr(g, "placements", None) for _, w, g in pending)
        return not (is_strategy(self._run.trainer, "ModelParallelStrategy") and all(is_laid_out))

    def _swa_uses_them_again(self, phase: Phase) -> bool:
        """SWA's extra epoch for BatchNorm has no backward pass, so its optimizer step reuses the last gradients."""
        trainer = self._run.trainer
        ends = (each.swa_end for each in builtin_callbacks(trainer, "StochasticWeightAveraging"))
        is_over = phase in AFTER_EPOCH or self._run.progress.last_batch
        return is_over and any(trainer.current_epoch == end == (trainer.max_epochs or 0) - 2 for end in ends)

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        return {"gradients": copied_to(captured["gradients"], "cpu")}

    def restore(self, saved: SavedState) -> None:
        pending = {} if saved.is_new_rank else by_uncompiled_name(saved.own["gradients"].items())
        if pending and self._shards and len(saved.shared["ranks"]) != self._run.ranks.size:
            return  # The shards have changed. The warning already names the new world size.
        for name, weight in by_uncompiled_name(self._weights()).items():
            if name in pending and is_shard(weight):
                weight.grad = torch.zeros_like(weight)
                local(weight.grad).copy_(pending[name])
            elif name in pending:
                weight.grad = pending[name].to(weight.device, copy=True)
