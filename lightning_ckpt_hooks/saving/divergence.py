"""Mark the files whose weights or optimizer state have diverged, and say so once."""

from collections.abc import Mapping
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import shards_with_torch
from lightning_ckpt_hooks.directory.commit import Output
from lightning_ckpt_hooks.formats.left_out import WEIGHTS
from lightning_ckpt_hooks.loading.resolver import Resolver
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.divergence_check import DivergenceCheck, first_nan_in
from lightning_ckpt_hooks.staging.collector import without_collections


class Divergence:
    """It acts on rank 0 alone, unless the model is sharded."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._check: DivergenceCheck | None = None
        self._warned = False
        self._is_sharded = shards_with_torch(run.trainer)
        run.on(Event.BATCH_START, self.prepare)

    def prepare(self) -> None:
        """All ranks call this, on the training thread, once the hooks at the start of training have run."""
        if self._check or not (self._run.is_global_zero or self._is_sharded):
            return
        resolver = self._run.find(Resolver)
        self._check = DivergenceCheck(self._trainer.lightning_module, resolver.diverged if resolver else None)
        if self._is_sharded:  # A value that is infinite on purpose may lie in any rank's shard.
            self._check.excuse(set().union(*self._run.ranks.gather(self._check.on_purpose)))

    def in_output(self, output: Output) -> str | None:
        if output.content is None:
            return None
        return (self.in_checkpoint if output.files[0].entry.is_checkpoint else self.in_weights)(output.content)

    def in_weights(self, weights: Any) -> str | None:
        """The name of a tensor that has diverged. Any thread may call this."""
        return self._check.first_in(weights) if self._check and isinstance(weights, Mapping) else None

    @without_collections()
    def in_checkpoint(self, checkpoint: Mapping[str, Any]) -> str | None:
        in_weights = next(filter(None, (self.in_weights(checkpoint.get(key)) for key in WEIGHTS)), None)
        return in_weights or first_nan_in(_optimizer_state(checkpoint))

    def warn_once(self, tensor: str, step: int) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"Training has diverged: {tensor!r} is not finite at step {step}. Such checkpoints are marked. They "
                'push no good file out and win no ranking, and `ckpt_path="last"` passes over them.'
            )


def _optimizer_state(checkpoint: Mapping[str, Any]) -> dict[tuple[Any, ...], Any]:
    """Wrappers and hooks may store an optimizer in a form of their own, which is passed over."""
    found = {}
    for number, optimizer in enumerate(checkpoint.get("optimizer_states") or ()):
        state, start = optimizer.get("state") if isinstance(optimizer, Mapping) else None, f"optimizer_{number}.state"
        for parameter, own in state.items() if isinstance(state, Mapping) else ():
            for key, each in own.items() if isinstance(own, dict) else ():
                found[start, parameter, key] = each
    return found
