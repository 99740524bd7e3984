"""The content of a save: the current checkpoint, and if needed a second with the weights that earned a score."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.bridge.strategies import dump_checkpoint, require_dump, shards_with_torch
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.sharded.exports import Gathered, gather_exports
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights, validated_weights, with_extra_state
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint


@dataclass(frozen=True)
class Dump:
    checkpoint: dict[str, Any]
    """Empty where a save has only exports."""
    gathered: Gathered = field(default_factory=dict)
    """The exports of a sharded model."""
    kept: KeptWeights | None = None
    """The weights of a score, where they are no longer the ones at hand."""
    kept_checkpoint: dict[str, Any] = field(default_factory=dict)
    """The checkpoint with those weights, where the ordinary one has others."""
    weights_are_staged: bool = False
    """Weights were kept and are still the ones at hand, so they need no second copy."""

    def release(self) -> None:
        """Drop our references to the optimizer state. Its copy is deferred only if nothing else holds it."""
        self.checkpoint.clear()
        self.kept_checkpoint.clear()


class Dumper:
    def __init__(self, run: Run) -> None:
        require_dump(run.trainer)
        self._run, self._trainer, self._point = run, run.trainer, run.use(ResumePoint)
        self.is_dumping = False
        self._weights_to_dump: dict[str, Any] | None = None

    def dump(self, plan: SavePlan, kept: KeptWeights | None) -> Dump:
        """All ranks call this. Only rank 0 has `kept` weights."""
        gathered = gather_exports(self._run, plan) if shards_with_torch(self._trainer) else {}
        checkpoint = self._checkpoint(plan.point) if plan.checkpoints else {}
        if checkpoint and not plan.is_delegated:
            self._run.use(Loading).warn_if_unloadable(checkpoint)
        if not plan.uses_kept:
            return Dump(checkpoint, gathered)
        match self._run.ranks.on_rank_zero(partial(self._compare, plan, kept, checkpoint)):
            case "unchanged":
                return Dump(checkpoint, weights_are_staged=True)
            case "need a checkpoint":
                return Dump(checkpoint, kept=kept, kept_checkpoint=self._with_kept(plan.point, kept, checkpoint))
        return Dump(checkpoint, kept=kept)

    def dump_after_error(self, point: SavePoint, loops: dict[str, Any]) -> Dump:
        checkpoint = self._checkpoint(point)
        checkpoint.setdefault("loops", {})["fit_loop"] = loops
        return Dump(checkpoint)

    def weights_for_dump(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A subscriber to `DUMP_WEIGHTS`."""
        weights = own()  # The module's `state_dict` may be a collective.
        return weights if self._weights_to_dump is None else self._weights_to_dump

    def _checkpoint(self, point: SavePoint, weights: dict[str, Any] | None = None) -> dict[str, Any]:
        self._weights_to_dump, self.is_dumping = weights, True
        try:
            checkpoint = dump_checkpoint(self._trainer)
        finally:
            self._weights_to_dump, self.is_dumping = None, False
        checkpoint["epoch"] = point.epoch
        if averaged_modules(self._trainer) and checkpoint.keys() >= {"state_dict", "current_model_state"}:
            with_extra_state(checkpoint["state_dict"], of=checkpoint["current_model_state"])
        if "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._point.loops()
        return checkpoint

    def _compare(
        self, plan: SavePlan, kept: KeptWeights | None, checkpoint: dict[str, Any]
    ) -> Literal["unchanged", "need a checkpoint", "changed"]:
        assert kept is not None
        now = kept.snapshot if kept.swapped else validated_weights(self._trainer)
        has_all = kept.are_all_in(now)
        if has_all and not kept.swapped and kept.equal(now):
            return "unchanged"
        is_wanted = any(request.earned_by in kept.scores for _, request in plan.checkpoints)
        # An averaging callback may have put the same weights there, and the training ones under another key.
        is_served = not is_wanted or (has_all and kept.equal(checkpoint.get("state_dict", {})))
        return "changed" if is_served else "need a checkpoint"

    def _with_kept(self, point: SavePoint, kept: KeptWeights | None, ordinary: dict[str, Any]) -> dict[str, Any]:
        """A second dump, so that what `on_save_checkpoint` does to the weights holds for these too."""
        checkpoint = self._checkpoint(point, copy.copy(kept.snapshot) if kept else None)
        if kept:
            checkpoint[KEY] = {**checkpoint.get(KEY, {}), "swapped": True}
            checkpoint["state_dict"] = kept.in_place_of_live(checkpoint["state_dict"], self._trainer)
            if Fingerprint(checkpoint["state_dict"].values()).matches(Fingerprint(ordinary["state_dict"].values())):
                warn(
                    "The best files may lack the weights that earned their score: hooks have changed those since, and "
                    "`on_save_checkpoint` reads the module. Let it read `checkpoint['state_dict']`."
                )
        return checkpoint
