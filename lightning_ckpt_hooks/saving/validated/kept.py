"""The weights that earned a score, which hooks may have changed by the time of the save."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.policy.scores import EarnedBy
from lightning_ckpt_hooks.staging.stager import Stager
from lightning_ckpt_hooks.torch_state.digests import Known, place_of
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint


def validated_weights(trainer: Trainer) -> dict[str, Any]:
    """The state dict that validation runs on: the average, where `WeightAveraging` keeps one."""
    weights = trainer.lightning_module.state_dict()
    if averages := averaged_modules(trainer):
        return with_extra_state(averages[-1].state_dict(), of=weights)
    return weights


def with_extra_state(average: dict[str, Any], *, of: Mapping[str, Any]) -> dict[str, Any]:
    """`WeightAveraging` never updates the extra state of its copy, and validates with the module's."""
    average.update({key: of[key] for key in average if key.endswith("_extra_state") and key in of})
    return average


class KeptWeights:
    """A copy in the staging pool. If the weights turn out not to change, it is the save's own snapshot of them."""

    def __init__(self, weights: dict[str, Any], stager: Stager, left_out: dict[str, str], *, swapped: bool) -> None:
        """`swapped` says that they are in the module for a validation only. What files will leave out is not copied."""
        self.swapped = swapped
        self.snapshot = copy.copy(weights)
        staged, copies = stager.lay_out({k: v for k, v in weights.items() if k not in left_out}, part="first")
        entries = set(map(id, weights.values()))
        self._others = [each for each in copies.sources if id(each) not in entries]
        """What else has been copied, and would be reused: tensors in extra state, and the whole storages of views."""
        with copies.under_way():
            self._fingerprint, self._of_others = Fingerprint(weights.values()), Fingerprint(self._others)
            self._places = {key: place for place, key in enumerate(weights)}
        copies.wait()
        self.snapshot.update(staged)
        self.digests: Known = {place_of(weights[key]): digest for key, digest in left_out.items()}

    @property
    def scores(self) -> tuple[EarnedBy, ...]:
        """The kinds of score that these weights have earned."""
        return ("validation",) if self.swapped else ("validation", "step")

    def note_swap(self) -> None:
        """They have turned out to be in the module for a validation only."""
        self.swapped = True

    def are_just(self, weights: Mapping[str, Any]) -> bool:
        return self.are_all_in(weights) and self.equal(weights)

    def are_all_in(self, weights: Mapping[str, Any]) -> bool:
        """By their keys. A hook may have removed some from the module."""
        return self._places.keys() <= weights.keys()

    def equal(self, weights: Mapping[str, Any]) -> bool:
        """Whether `weights` holds these, or a part of them. False if it has keys of its own."""
        if not weights.keys() <= self._places.keys() or not self._of_others.matches(Fingerprint(self._others)):
            return False
        return self._fingerprint.has(map(self._places.__getitem__, weights), Fingerprint(weights.values()))

    def in_place_of_live(self, node: Any, trainer: Trainer) -> Any:
        """A copy of a state dict, in which what a hook has taken from a module, or a cast of it, is the kept tensor."""
        modules = trainer.lightning_module, *averaged_modules(trainer)
        dicts = [module.state_dict() for module in modules]
        live = [
            (key, value) for own in dicts for key, value in own.items() if key in self.snapshot and _is_dense(value)
        ]
        kept, by_key = {_identity(value): self.snapshot[key] for key, value in live}, dict(reversed(live))
        replaced = copy.copy(node)
        for key, value in node.items():
            if _is_dense(value) and _identity(value) in kept:
                replaced[key] = kept[_identity(value)]
            elif key in by_key and value is not self.snapshot[key] and _is_cast(value, by_key[key]):
                replaced[key] = self.snapshot[key].to(value.dtype)
            elif f"{key}_orig" in dicts[0] and f"{key}_mask" in dicts[0]:  # `ModelPruning` saves their product.
                own = self.snapshot
                replaced[key] = own[key] if key in own else own[f"{key}_orig"] * own[f"{key}_mask"].to(value.dtype)
        return replaced


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _is_cast(value: Any, original: torch.Tensor) -> bool:
    return _is_dense(value) and torch.equal(value, original.to(value))


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype
