"""Other trainers' hooks as ours. Each function has the foreign signature and defaults. See docs/configs.md."""

from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.callbacks.best_stats_tracker import BestStatsTracker
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.sampler_epoch_setter import SamplerEpochSetter
from lightning_ckpt_hooks.callbacks.submodule_saver import SubmoduleSaver
from lightning_ckpt_hooks.config.foreign import di_engine, mindspore, modelscope, towhee

FORMS: dict[str, Callable[..., Any]] = {
    **modelscope.FORMS,
    **mindspore.FORMS,
    **towhee.FORMS,
    **di_engine.LONG_FORMS,
    # EGG
    "VisionModelSaver": lambda: SubmoduleSaver(submodule="vision_module.encoder"),
    "DistributedSamplerEpochSetter": SamplerEpochSetter,
}
WITHOUT_ARGUMENTS: dict[str, Callable[[], Any]] = {
    "BestStatsTracker": lambda: BestStatsTracker(monitor="acc", mode="max", also="loss"),  # EGG
}

_TIMERS = "TimeMonitor", "IterTimerHook"


def joined(built: list[tuple[str, Any]]) -> list[Any]:
    """Merge foreign hooks that map to the same callback, which would otherwise save or print twice."""
    savers = [callback for kind, callback in built if kind == "save_ckpt"]
    by_step = next((each for each in savers if not each._save_final), None)
    spare = [each for each in savers if each._save_final] if by_step else []
    if by_step and spare:
        by_step._save_final_too()
    if any(isinstance(callback, LogPrinter) and kind not in _TIMERS for kind, callback in built):
        spare += [callback for kind, callback in built if kind in _TIMERS]
    return [callback for _, callback in built if callback not in spare]
