"""Parameters that DDP ignores, such as a rank's own experts. The checkpoint has only those of rank 0."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, swa_modules
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.buffers import size_of
from lightning_ckpt_hooks.exact_resume.packing import is_plain
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.formats.serialize import tensors_in
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.copies import copied_to, plain
from lightning_ckpt_hooks.torch_state.digests import has_plain_memory
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, uncompiled

_LARGE_BYTES = 1 << 16


class OwnParameters(ResumePart):
    """Each other rank keeps its own, with optimizer state and averages. A large frozen one is a shared base."""

    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer

    def _ignored(self) -> dict[str, nn.Parameter]:
        ddp = self._trainer.model
        if self._trainer.is_global_zero or not (isinstance(ddp, DistributedDataParallel) and ddp.parameters_to_ignore):
            return {}
        # To DDP's reducer, the names of the root module's own parameters begin with a dot.
        ignored = {uncompiled(name).lstrip(".") for name in ddp.parameters_to_ignore}
        named = by_uncompiled_name(self._trainer.lightning_module.named_parameters())
        return {name: each for name, each in named.items() if name in ignored and has_plain_memory(each)}

    def _averages(self) -> list[dict[str, nn.Parameter]]:
        modules = *averaged_modules(self._trainer), *swa_modules(self._trainer)
        return [by_uncompiled_name(each.named_parameters()) for each in modules]

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        own, ignored = {}, self._ignored()
        averages = self._averages() if ignored else []
        for name, weight in ignored.items():
            states = [dict(each.state.get(weight, {})) for each in self._trainer.optimizers]
            if weight.requires_grad or any(states) or weight.nbytes <= _LARGE_BYTES:
                own[name] = [list(map(plain, _versions(name, weight, averages))), states]
        if own and (self._trainer.world_size * size_of(tensors_in(own)) > MAX_BYTES or not is_plain(own)):
            reasons.append("the parameters that DDP ignores were too large to keep, or their state is not plain data")
            own = {}
        return {"own_parameters": own}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        return {"own_parameters": copied_to(captured["own_parameters"], "cpu")}

    def restore(self, saved: SavedState) -> None:
        stored, averages = saved.own["own_parameters"], self._averages()
        for name, weight in self._ignored().items():
            if name in stored and stored[name][0][0].shape == weight.shape:
                values, states = stored[name]
                for each, value in zip(_versions(name, weight, averages), values, strict=False):
                    each.detach().copy_(value)
                for optimizer, state in zip(self._trainer.optimizers, states, strict=False):
                    loaded = optimizer.state.pop(weight, {})
                    if state:
                        optimizer.state[weight] = {
                            key: _placed(key, each, loaded, weight) for key, each in state.items()
                        }


def _versions(name: str, weight: nn.Parameter, averages: list[dict[str, nn.Parameter]]) -> list[nn.Parameter]:
    return [weight, *(each[name] for each in averages if name in each)]


def _placed(key: str, value: Any, loaded: dict[str, Any], weight: nn.Parameter) -> Any:
    """On the device where the optimizer has put rank 0's. Without that, most keep a count of steps on the host."""
    if torch.is_tensor(loaded.get(key)):
        return copied_to(value, loaded[key].device)
    return copied_to(value, "cpu" if key == "step" else weight.device)
