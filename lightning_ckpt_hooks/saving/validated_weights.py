"""The weights that a validation ran on, which hooks may have changed by the time of a save."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.distributed.fused import floats
from lightning_ckpt_hooks.storage.staging.stager import Stager


def validated_weights(trainer: Trainer) -> dict[str, Any]:
    """The state dict that validation runs on: the average, where `WeightAveraging` keeps one."""
    return [trainer.lightning_module, *averaged_modules(trainer)][-1].state_dict()


class Fingerprint:
    """Tells whether weights have changed, without a copy of them. Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        plain = [each for each in weights if type(each) in (torch.Tensor, nn.Parameter)]
        dense = [each for each in plain if each.layout == torch.strided and each.is_floating_point()]
        self._marks: list[torch.Tensor] = []
        with torch.no_grad():
            for each in dense:
                if each.element_size() > 1 and not each.is_meta:
                    wide = torch.promote_types(each.dtype, torch.float32)
                    self._marks += each.sum(dtype=wide), torch.linalg.vector_norm(each, dtype=wide)

    def matches(self, other: "Fingerprint") -> bool:
        return repr(floats(self._marks)) == repr(floats(other._marks))  # As text, NaN equals NaN.


class KeptWeights:
    """A winning score is saved after the epoch's last hooks. This keeps its weights, in case those change them."""

    def __init__(self, trainer: Trainer, stager: Stager) -> None:
        self._trainer = trainer
        weights = validated_weights(trainer)
        self._snapshot, ready = stager.take(weights)
        ready()
        self._fingerprint = Fingerprint(weights.values())

    def if_changed(self) -> dict[str, Any] | None:
        if self._fingerprint.matches(Fingerprint(validated_weights(self._trainer).values())):
            return None
        weights: dict[str, Any] = copy.deepcopy(self._snapshot)  # Copy out of the staging pool, which this save reuses.
        return weights
