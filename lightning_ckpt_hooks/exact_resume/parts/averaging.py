"""What Lightning's two callbacks for averaging leave out of a checkpoint."""

from typing import Any

import torch

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.buffers import set_buffer, size_of
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.exact_resume.parts.unsaved_buffers import unsaved_buffers_of
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.copies import copied_to, plain
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name


class Averaging(ResumePart):
    def __init__(self, run: Run) -> None:
        self._trainer, self._progress = run.trainer, run.progress

    def _buffers(self) -> list[dict[str, torch.Tensor]]:
        """Each rank averages its own buffers, and the checkpoint has the persistent ones of rank 0."""
        averages = averaged_modules(self._trainer)
        if self._trainer.is_global_zero:
            return [{}, *(unsaved_buffers_of(each) for each in averages)]
        modules = (self._trainer.lightning_module, *averages) if averages else ()
        return [by_uncompiled_name(each.named_buffers()) for each in modules]

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        buffers = self._buffers()
        if self._trainer.world_size * size_of(each for own in buffers for each in own.values()) > MAX_BYTES:
            reasons.append("the ranks' own averaged buffers were too large to keep")
            buffers = []
        return {"averaged_buffers": copied_to([{name: plain(own[name]) for name in own} for own in buffers], "cpu")}

    def restore(self, saved: SavedState) -> None:
        for buffers, stored in zip(self._buffers(), saved.own["averaged_buffers"], strict=False):
            for name in buffers.keys() & stored.keys():
                if buffers[name].shape == stored[name].shape:
                    buffers[name].copy_(stored[name])
        self.make_swa_scheduler()
        if not saved.after_epoch:
            self._start_swa_epoch()

    def make_swa_scheduler(self) -> None:
        """`StochasticWeightAveraging` drops its scheduler on resume, and rebuilds it only at an epoch's start."""
        trainer = self._trainer
        for swa in builtin_callbacks(trainer, "StochasticWeightAveraging"):
            state = swa.state_dict()
            if not trainer.lr_scheduler_configs and state["latest_update_epoch"] >= 0:
                with self._progress.as_epoch(state["latest_update_epoch"]):
                    swa.on_train_epoch_start(trainer, trainer.lightning_module)

    def _start_swa_epoch(self) -> None:
        """`StochasticWeightAveraging` makes its scheduler, or starts its pass for BatchNorm, as an epoch starts."""
        module = self._trainer.lightning_module
        for swa in builtin_callbacks(self._trainer, "StochasticWeightAveraging"):
            buffers = [
                (own, name, each.clone()) for own in module.modules() for name, each in own.named_buffers(recurse=False)
            ]
            swa.on_train_epoch_start(self._trainer, module)
            for own, name, each in buffers:
                set_buffer(own, name, each, each.device)
