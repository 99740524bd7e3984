"""DDP sends rank 0's buffers at each step, but not at the one after a validation, in which the ranks' may part."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint, Mark


class PartedBuffers:
    """Most buffers stay alike, as those of BatchNorm do, and a file should not hold them once for each rank."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._ranks = run.trainer, run.ranks
        self._of_rank_zero: dict[str, Mark] = {}

    def compare(self) -> None:
        """A collective at each save of a run that could need it, since a signal may find the ranks at other points."""
        ddp: Any = self._trainer.model
        sends = isinstance(ddp, DistributedDataParallel) and ddp.broadcast_buffers and ddp.modules_buffers
        if sends and self._trainer.enable_validation:
            is_needed = self._ranks.is_global_zero and not ddp.require_forward_param_sync
            self._of_rank_zero = self._ranks.broadcast(_marks(self._buffers()) if is_needed else {})

    def own(self) -> dict[str, Any]:
        """This rank's buffers that differ from those of rank 0."""
        buffers = self._buffers() if self._of_rank_zero and not self._ranks.is_global_zero else {}
        return {name: buffers[name] for name, mark in _marks(buffers).items() if mark != self._of_rank_zero.get(name)}

    def _buffers(self) -> dict[str, Any]:
        named = self._trainer.lightning_module.named_buffers()
        return {name: each for name, each in named if not nn.parameter.is_lazy(each)}


def _marks(buffers: dict[str, Any]) -> dict[str, Mark]:
    return Fingerprint(buffers.values()).by_name(list(buffers))
