"""What the Trainer's strategy and plugins mean for us."""

import importlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.compat import lightning_classes, require
from lightning_ckpt_hooks.bridge.seams import without_seam

_SHARDED = "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"


def is_sharded(trainer: Trainer) -> bool:
    return any(isinstance(trainer.strategy, lightning_classes(f"strategies.{name}")) for name in _SHARDED)


def refuse_sharded(trainer: Trainer, what: str) -> None:
    if is_sharded(trainer):
        raise ValueError(f"{what} does not work under {type(trainer.strategy).__name__}, which shards the model.")


def has_own_writer(trainer: Trainer) -> bool:
    """Whether the strategy or a `CheckpointIO` plugin has its own way to write a checkpoint."""
    strategy = trainer.strategy
    plain = [each.save_checkpoint for each in lightning_classes("strategies.Strategy")]
    plain_io = lightning_classes("plugins.io.TorchCheckpointIO")
    return type(strategy).save_checkpoint not in plain or type(strategy.checkpoint_io) not in plain_io


def has_own_reader(trainer: Trainer) -> bool:
    """Whether the strategy or a plugin needs a checkpoint's path in order to load it."""
    readers = without_seam(trainer.strategy.load_checkpoint), trainer.strategy.checkpoint_io.load_checkpoint
    packages = "lightning.", "pytorch_lightning.", "lightning_fabric."
    is_patched = any(
        hasattr(each, "__wrapped__") or not str(getattr(each, "__module__", "")).startswith(packages)
        for each in readers
    )
    return has_own_writer(trainer) or is_patched


def collective_timeout(trainer: Trainer) -> timedelta | None:
    """What the user gave the strategy, which has no accessor for it. Not every strategy has one."""
    return getattr(trainer.strategy, "_timeout", None)


def require_dump(trainer: Trainer) -> None:
    require(trainer, "_checkpoint_connector.dump_checkpoint")
    with suppress(ImportError):  # Lightning would import it at the first save, which is often a pre-emption's.
        importlib.import_module("omegaconf")


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The content of a checkpoint. `trainer.save_checkpoint` would write it too."""
    return dict(trainer._checkpoint_connector.dump_checkpoint(False))
