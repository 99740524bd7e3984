"""Lightning's `SpikeDetection`, whose own state lacks its window of losses."""

from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.copies import copied_to
from lightning_ckpt_hooks.torch_state.metric_objects import set_state, state_of


class SpikeWindows(ResumePart):
    def __init__(self, run: Run) -> None:
        self._detectors = builtin_callbacks(run.trainer, "SpikeDetection")
        self._device = run.trainer.strategy.root_device

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        windows = [{"last": each.last_val, "mean": state_of(each.running_mean)} for each in self._detectors]
        return {"spike_windows": copied_to(windows, "cpu")} if windows else {}

    def restore(self, saved: SavedState) -> None:
        windows = copied_to(saved.own["spike_windows"], self._device)
        for detector, window in zip(self._detectors, windows, strict=False):
            detector.last_val = window["last"]
            set_state(detector.running_mean.to(self._device), window["mean"])
