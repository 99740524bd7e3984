"""The content of our checkpoints: the Trainer's present state, or that with the weights that earned a score."""

import copy
from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.bridge.strategies import dump_checkpoint, require_dump
from lightning_ckpt_hooks.exact_resume.point import ResumePoint
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint
from lightning_ckpt_hooks.saving.validated.kept import validated_weights


class Dumper:
    def __init__(self, run: Run) -> None:
        require_dump(run.trainer)
        self._trainer, self._point = run.trainer, run.use(ResumePoint)
        self.is_dumping = False
        self._weights_to_dump: dict[str, Any] | None = None

    def weights_for_dump(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        weights = own()  # The module's `state_dict` may be a collective.
        return weights if self._weights_to_dump is None else self._weights_to_dump

    def dump(self, at: SavePoint, weights: dict[str, Any] | None = None) -> dict[str, Any]:
        """All ranks dump, because hooks may gather."""
        self._weights_to_dump, self.is_dumping = weights, True
        try:
            checkpoint = dump_checkpoint(self._trainer)
        finally:
            self._weights_to_dump, self.is_dumping = None, False
        checkpoint["epoch"] = at.epoch
        if "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._point.loops()
        return checkpoint

    def compare_kept(self, plan: SavePlan, checkpoint: dict[str, Any]) -> bool:
        """Returns whether the kept weights need a checkpoint of their own."""
        assert plan.kept is not None
        if not plan.kept.swapped and plan.kept.equal(validated_weights(self._trainer)):
            plan.kept, plan.weights_are_staged = None, True
            return False
        # An averaging callback may have put the same weights there, and the training ones under another key.
        return bool(plan.kept_checkpoints) and not plan.kept.equal(checkpoint.get("state_dict", {}))

    def dump_kept(self, plan: SavePlan, at: SavePoint, ordinary: dict[str, Any]) -> None:
        """A second dump, so that what `on_save_checkpoint` does to the weights holds for these too."""
        checkpoint = self.dump(at, copy.copy(plan.kept.snapshot) if plan.kept else None)
        if plan.kept:
            checkpoint["state_dict"] = plan.kept.in_place_of_live(checkpoint["state_dict"], self._trainer)
            plan.use_for_kept(checkpoint)
            if Fingerprint(checkpoint["state_dict"].values()).matches(Fingerprint(ordinary["state_dict"].values())):
                warn(
                    "The best files may lack the weights that earned their score: hooks have changed those since, and "
                    "`on_save_checkpoint` reads the module. Let it read `checkpoint['state_dict']`."
                )
