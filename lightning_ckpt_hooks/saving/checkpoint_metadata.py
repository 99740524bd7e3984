"""What a checkpoint that others save must say, so that a resume from it loses none of our files."""

from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.exact_resume.part import copied_to
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.driver import Checkpointer
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated.kept import validated_weights
from lightning_ckpt_hooks.saving.validated.swaps import Swaps


class CheckpointMetadata:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._checkpointer, self._position = run.use(Checkpointer), run.use(Position)
        self._swaps = run.use(Swaps)
        self._warned = False
        self._loaded: dict[str, Any] = {}
        run.state.on_restored.append(self._load)
        run.on(Event.STAMPED, self._stamp)

    def take_up(self) -> None:
        """Hand the savers what was due, and not yet written, when the loaded checkpoint was saved."""
        loaded, self._loaded = self._loaded, {}
        for saver in self._checkpointer.savers:
            if unserved := loaded.get("savers", {}).get(_key_of(saver)):
                saver.take_up(unserved)
        if "weights" in loaded and self._run.is_global_zero:
            self._checkpointer.keep(lambda: loaded["weights"], swapped=loaded["swapped"])

    def _load(self, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(KEY, {}).get("unserved", {})

    def _stamp(self, checkpoint: dict[str, Any]) -> None:
        checkpointer, stamp = self._checkpointer, checkpoint[KEY]
        if savers := {_key_of(saver): due for saver in checkpointer.savers if (due := saver.unserved())}:
            stamp["unserved"] = {"savers": savers, **self._weights_of_winner()}
        swapped = self._swaps.still_in_place
        if swapped and not self._trainer.validating and not self._run.progress.finished:
            self._warn("Swap back in `on_validation_end`")
        if self._run.use(Dumper).is_dumping or not self._run.is_global_zero:
            return
        checkpointer.wait()  # A resume from this file would not make up for a write that a kill cuts short.
        if diverged := self._run.use(Divergence).in_checkpoint(checkpoint):
            stamp["diverged"] = diverged
            self._run.use(Divergence).warn_once(diverged, self._trainer.global_step)
        if swapped and self._trainer.validating:
            self._mark_swapped(stamp)

    def _weights_of_winner(self) -> dict[str, Any]:
        kept, at = self._checkpointer.kept, SavePoint(self._position.epoch, self._trainer.global_step)
        if not (kept and self._checkpointer.has_winner(at, "validation", "step")):
            return {}
        if not kept.swapped and kept.equal(validated_weights(self._trainer)):
            return {}
        return {"weights": copied_to(kept.snapshot, "cpu"), "swapped": kept.swapped}

    def _mark_swapped(self, stamp: dict[str, Any]) -> None:
        """A module's `on_validation_end` comes after that of a stock saver."""
        if any(saver.resumes_runs for saver in self._checkpointer.savers):
            stamp["swapped"] = True
        else:
            self._warn("Add an IntervalCheckpoint, which saves the training weights")

    def _warn(self, cure: str) -> None:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        if not self._warned and not any("train_mode" in group for group in groups):  # Schedule-free ones swap back.
            self._warned = True
            warn(
                f"A checkpoint of step {self._trainer.global_step} holds weights that a hook has swapped in for a "
                f"validation. A resume trains on them, unless the hook saves what it has swapped out. {cure}."
            )


def _key_of(saver: Saver) -> str:
    return f"{saver.options.kind} {saver.options.arguments}"
