"""How much the savers will stage, before any checkpoint has been made."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, may_edit_checkpoints
from lightning_ckpt_hooks.bridge.strategies import is_sharded, stable_parameters
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.torch_state.digests import has_digest
from lightning_ckpt_hooks.torch_state.shards import local
from lightning_ckpt_hooks.torch_state.submodules import find_submodule


def expected_size(trainer: Trainer, savers: list[Saver]) -> tuple[int, torch.device | None]:
    """The bytes, and a GPU that some of them come from."""
    tensors = [local(each) for saver in savers if saver.options.background for each in _expected(trainer, saver)]
    storages = [each.untyped_storage() for each in tensors if has_digest(each) and (each.is_cpu or each.is_cuda)]
    gpu = next((each.device for each in storages if each.device.type == "cuda"), None)
    return sum({each._cdata: each.nbytes() for each in storages}.values()), gpu


def _expected(trainer: Trainer, saver: Saver) -> Iterator[Any]:
    """The tensors that a saver will stage. Underestimates, since a hook may drop a large frozen model."""
    options = saver.options
    if not is_sharded(trainer):
        for root in trainer.lightning_module, *averaged_modules(trainer):
            yield from _weights(trainer, root, saver)
    elif options.model_checkpoint:  # A sharded model's exports are gathered, not staged.
        yield from (each for each in stable_parameters(trainer) if each.requires_grad)
    if options.with_optimizer:
        for optimizer in trainer.optimizers:
            for own in getattr(optimizer, "state", {}).values():
                yield from own.values() if isinstance(own, dict) else ()


def _weights(trainer: Trainer, root: nn.Module, saver: Saver) -> Iterator[torch.Tensor]:
    may_drop = may_edit_checkpoints(trainer) or _edits_state_dict(root)
    for path in saver.submodules:
        module = find_submodule(root, path)[1] if path else root
        if saver.options.with_frozen and not may_drop:
            yield from module.parameters()
            yield from _persistent_buffers(module)
        else:
            yield from (each for each in module.parameters() if each.requires_grad)


def _edits_state_dict(root: nn.Module) -> bool:
    return any(type(each).state_dict is not nn.Module.state_dict or each._state_dict_hooks for each in root.modules())


def _persistent_buffers(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        named = module.named_buffers(recurse=False)
        yield from (each for name, each in named if name not in module._non_persistent_buffers_set)
