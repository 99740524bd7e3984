"""DDP sends rank 0's buffers at each step, but not at the one after a validation, in which the ranks' may part."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.exact_resume.buffers import made_buffers
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.fingerprint import Mark, marks_of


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
            buffers = made_buffers(self._trainer.lightning_module) if is_needed else {}
            self._of_rank_zero = self._ranks.broadcast(marks_of(buffers))

    def own(self) -> dict[str, Any]:
        """This rank's buffers that differ from those of rank 0."""
        if self._ranks.is_global_zero or not self._of_rank_zero:
            return {}
        buffers = made_buffers(self._trainer.lightning_module)
        return {name: buffers[name] for name, mark in marks_of(buffers).items() if mark != self._of_rank_zero.get(name)}
