"""What the Trainer's strategy and plugins mean for us."""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.compat import lightning_classes, require
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.bridge.seams import without_seam

_SHARDED = "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"
_WEIGHTS_KEYS = {"FSDPStrategy": "model", "ModelParallelStrategy": "state_dict"}


def is_sharded(trainer: Trainer) -> bool:
    return any(is_strategy(trainer, name) for name in _SHARDED)


def refuse_sharded(trainer: Trainer, what: str) -> None:
    if is_sharded(trainer):
        raise ValueError(f"{what} does not work under {type(trainer.strategy).__name__}, which shards the model.")


def require_torch_shards(trainer: Trainer, what: str) -> None:
    if not shards_with_torch(trainer):
        refuse_sharded(trainer, what)


def require_own_backend(trainer: Trainer, what: str) -> None:
    """For what leaves something out of a checkpoint. The strategies cannot load such a single file."""
    if shards_with_torch(trainer) and not sharded_weights_key(trainer):
        raise ValueError(
            f"{what} needs sharded checkpoints under {type(trainer.strategy).__name__}: "
            "FSDP's `state_dict_type=\"sharded\"`, or ModelParallel's `save_distributed_checkpoint=True`."
        )
    require_torch_shards(trainer, what)


def stable_parameters(trainer: Trainer) -> Iterable[torch.Tensor]:
    """The module's parameters. A sharded module swaps in gathered ones as it runs, so use the optimizers' there."""
    if not is_sharded(trainer):
        return trainer.lightning_module.parameters()
    return (each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"])


def is_strategy(trainer: Trainer, name: str) -> bool:
    return isinstance(trainer.strategy, lightning_classes(f"strategies.{name}"))


def shards_with_torch(trainer: Trainer) -> bool:
    """Whether `torch.distributed.checkpoint` can get at the shards, whatever the strategy writes."""
    return any(is_strategy(trainer, name) for name in _WEIGHTS_KEYS)


def sharded_weights_key(trainer: Trainer) -> str | None:
    """Where the strategy puts the weights in a sharded folder. None unless it writes one, in Lightning's own way."""
    strategy: Any = trainer.strategy
    for name, key in _WEIGHTS_KEYS.items():
        writers = [each.save_checkpoint for each in lightning_classes(f"strategies.{name}")]
        if type(strategy).save_checkpoint in writers:
            # The strategies have no accessors for these arguments.
            is_fsdp = is_strategy(trainer, "FSDPStrategy")
            require(strategy, "_state_dict_type" if is_fsdp else "_save_distributed_checkpoint")
            is_folder = strategy._state_dict_type == "sharded" if is_fsdp else strategy._save_distributed_checkpoint
            return key if is_folder else None
    return None


def takes_local_paths_only(trainer: Trainer) -> bool:
    """Whether it saves as one of Lightning's sharding strategies does. A subclass may have learnt to take URLs."""
    stock = (each.save_checkpoint for name in _SHARDED for each in lightning_classes(f"strategies.{name}"))
    return type(trainer.strategy).save_checkpoint in stock


def dumps_through_host(trainer: Trainer) -> bool:
    """Whether the strategy dumps as ModelParallelStrategy does, which waits for a copy of each shard to the CPU."""
    stock = lightning_classes("strategies.ModelParallelStrategy")
    names = "lightning_module_state_dict", "optimizer_state"
    return any(all(getattr(type(trainer.strategy), name) is getattr(each, name) for name in names) for each in stock)


@contextmanager
def without_optimizers(trainer: Trainer) -> Iterator[None]:
    """After a `fit`, ModelParallelStrategy wants the optimizers' state from any checkpoint that it loads."""
    patches = Patches()
    require(trainer.strategy, "_optimizers")
    patches.set(trainer.strategy, "_optimizers", [])  # The public setter would also replace their wrappers.
    try:
        yield
    finally:
        patches.undo()


def default_weights_only(trainer: Trainer) -> bool | None:
    """What a strategy that shards passes to `torch.load`. The Trainer does not tell it what `fit` was given."""
    return None if "weights_only" in inspect.signature(type(trainer.strategy).load_checkpoint).parameters else False


def has_own_writer(trainer: Trainer) -> bool:
    """Whether the strategy or a `CheckpointIO` plugin has its own way to write a checkpoint."""
    plain = [each.save_checkpoint for each in lightning_classes("strategies.Strategy")]
    return type(trainer.strategy).save_checkpoint not in plain or has_writing_plugin(trainer)


def has_writing_plugin(trainer: Trainer) -> bool:
    """False for a plugin that changes only loading, as that of darts does."""
    plugin, plain = trainer.strategy.checkpoint_io, lightning_classes("plugins.io.TorchCheckpointIO")
    return any(
        getattr(getattr(plugin, name), "__func__", None) not in [getattr(each, name) for each in plain]
        for name in ("save_checkpoint", "remove_checkpoint")
    )


def delegates_writing(trainer: Trainer) -> bool:
    """Whether the strategy or a plugin writes the checkpoints. Sharded folders we write ourselves."""
    return has_own_writer(trainer) and not sharded_weights_key(trainer)


def is_asynchronous(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy.checkpoint_io, lightning_classes("plugins.io.AsyncCheckpointIO"))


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
