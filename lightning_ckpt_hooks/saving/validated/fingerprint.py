"""Whether weights have changed, without a copy of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import stable_parameters
from lightning_ckpt_hooks.distributed.fused import floats
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import local

_TAIL = 1024


class Fingerprint:
    """Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        self._marks: list[torch.Tensor] = []
        self._places: list[int] = []
        with torch.no_grad():
            for place, each in enumerate(map(local, weights)):
                dense = type(each) in (torch.Tensor, nn.Parameter) and each.layout == torch.strided
                if dense and each.is_floating_point() and each.element_size() > 1 and not each.is_meta:
                    self._marks += _marks(each)
                    self._places.append(place)

    @classmethod
    def joined(cls, parts: Iterable["Fingerprint"]) -> "Fingerprint":
        whole = cls(())
        whole._marks = [mark for part in parts for mark in part._marks]
        return whole

    def by_name(self, names: Sequence[str]) -> dict[str, str]:
        """Each tensor's own fingerprint. `names` are those of the weights that were given, in their order."""
        values = floats(self._marks)
        places = ((index, place) for index, place in enumerate(self._places) if place < len(names))
        return {names[place]: repr(values[2 * index : 2 * index + 2]) for index, place in places}

    def matches(self, other: "Fingerprint") -> bool:
        return repr(floats(self._marks)) == repr(floats(other._marks))  # As text, NaN equals NaN.


class ParametersBeforeValidation:
    """One fingerprint for each validation, however many ask for it."""

    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer
        self._taken: Fingerprint | None = None
        run.on(Event.BEFORE_VALIDATION, self._forget, Order.TRACK)

    def get(self) -> Fingerprint:
        """Call this at `BEFORE_VALIDATION`."""
        self._taken = self._taken or Fingerprint(stable_parameters(self._trainer))
        return self._taken

    def _forget(self) -> None:
        self._taken = None


def _marks(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide, size = torch.promote_types(tensor.dtype, torch.float32), tensor.element_size()
    in_words = tensor.is_contiguous() and tensor.storage_offset() * size % 8 == 0
    if tensor.numel() <= _TAIL or not in_words:
        return tensor.sum(dtype=wide), torch.linalg.vector_norm(tensor, dtype=wide)
    # One exact pass over the bits. Flipped signs can cancel in it, and then show in the sum of the last values.
    flat = tensor.view(-1)
    return flat[: len(flat) // 4 * 4].view(torch.int64).sum(), flat[-_TAIL:].sum(dtype=wide)
