"""Mark the files whose weights have diverged, and say so once."""

from collections.abc import Mapping
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import shards_with_torch
from lightning_ckpt_hooks.formats.left_out import WEIGHTS
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.divergence_check import DivergenceCheck


class Divergence:
    """It acts on rank 0 alone, unless the model is sharded."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._check: DivergenceCheck | None = None
        self._warned = self._agreed = False
        self.in_loaded_file: str | None = None
        if run.is_global_zero or shards_with_torch(run.trainer):
            run.on(Event.BATCH_START, self.prepare)

    def prepare(self) -> None:
        """On the training thread, once the hooks at the start of training have run."""
        self._check = self._check or DivergenceCheck(self._trainer.lightning_module, self.in_loaded_file)

    def agree(self) -> None:
        """All ranks of a sharded model call this. A value that is infinite on purpose may lie in any rank's shard."""
        self.prepare()
        if self._check and not self._agreed:
            self._agreed = True
            self._check.excuse(set().union(*self._run.ranks.gather(self._check.on_purpose)))

    def in_weights(self, weights: Any) -> str | None:
        """The name of a tensor that has diverged. Any thread may call this."""
        return self._check.first_in(weights) if self._check and isinstance(weights, Mapping) else None

    def in_checkpoint(self, checkpoint: Mapping[str, Any]) -> str | None:
        return next(filter(None, (self.in_weights(checkpoint.get(key)) for key in WEIGHTS)), None)

    def warn_once(self, tensor: str, step: int) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"Training has diverged: {tensor!r} is not finite at step {step}. Such checkpoints are marked. They "
                'push no good file out and win no ranking, and `ckpt_path="last"` passes over them.'
            )
