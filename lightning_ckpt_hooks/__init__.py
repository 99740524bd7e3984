"""Checkpoint and training callbacks for PyTorch Lightning. All that is not named here is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_ckpt_hooks.callbacks.best_checkpoint import BestCheckpoint
    from lightning_ckpt_hooks.callbacks.best_stats_tracker import BestStatsTracker
    from lightning_ckpt_hooks.callbacks.checkpoint_loader import CheckpointLoader
    from lightning_ckpt_hooks.callbacks.checkpoint_mirror import CheckpointMirror
    from lightning_ckpt_hooks.callbacks.early_stopper import EarlyStopper
    from lightning_ckpt_hooks.callbacks.exact_resume import ExactResume
    from lightning_ckpt_hooks.callbacks.exact_validation import ExactValidation
    from lightning_ckpt_hooks.callbacks.function_hook import FunctionHook
    from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
    from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
    from lightning_ckpt_hooks.callbacks.log_reducer import LogReducer
    from lightning_ckpt_hooks.callbacks.periodic_evaluation import PeriodicEvaluation
    from lightning_ckpt_hooks.callbacks.sampler_epoch_setter import SamplerEpochSetter
    from lightning_ckpt_hooks.callbacks.submodule_saver import SubmoduleSaver
    from lightning_ckpt_hooks.callbacks.tensorboard_stats import TensorBoardStats
    from lightning_ckpt_hooks.config.build import build_callbacks, register_callback
    from lightning_ckpt_hooks.config.describe import describe_callbacks
    from lightning_ckpt_hooks.directory.catalog import best_checkpoint, latest_checkpoint, list_checkpoints
    from lightning_ckpt_hooks.distributed.tree import reduce_tree

__all__ = [
    "BestCheckpoint",
    "BestStatsTracker",
    "CheckpointLoader",
    "CheckpointMirror",
    "EarlyStopper",
    "ExactResume",
    "ExactValidation",
    "FunctionHook",
    "IntervalCheckpoint",
    "LogPrinter",
    "LogReducer",
    "PeriodicEvaluation",
    "SamplerEpochSetter",
    "SubmoduleSaver",
    "TensorBoardStats",
    "best_checkpoint",
    "build_callbacks",
    "describe_callbacks",
    "latest_checkpoint",
    "list_checkpoints",
    "reduce_tree",
    "register_callback",
]

# Each name is imported when it is first used, so that reading a folder does not import torch.
_HOMES = {
    "BestCheckpoint": "callbacks.best_checkpoint",
    "BestStatsTracker": "callbacks.best_stats_tracker",
    "CheckpointLoader": "callbacks.checkpoint_loader",
    "CheckpointMirror": "callbacks.checkpoint_mirror",
    "EarlyStopper": "callbacks.early_stopper",
    "ExactResume": "callbacks.exact_resume",
    "ExactValidation": "callbacks.exact_validation",
    "FunctionHook": "callbacks.function_hook",
    "IntervalCheckpoint": "callbacks.interval_checkpoint",
    "LogPrinter": "callbacks.log_printer",
    "LogReducer": "callbacks.log_reducer",
    "PeriodicEvaluation": "callbacks.periodic_evaluation",
    "SamplerEpochSetter": "callbacks.sampler_epoch_setter",
    "SubmoduleSaver": "callbacks.submodule_saver",
    "TensorBoardStats": "callbacks.tensorboard_stats",
    "best_checkpoint": "directory.catalog",
    "build_callbacks": "config.build",
    "describe_callbacks": "config.describe",
    "latest_checkpoint": "directory.catalog",
    "list_checkpoints": "directory.catalog",
    "reduce_tree": "distributed.tree",
    "register_callback": "config.build",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
