"""What a checkpoint must say under our key, whoever saves it, so that a resume from it loses none of our files."""

from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.validated.keeper import WeightKeeper
from lightning_ckpt_hooks.saving.validated.swaps import Swaps


class CheckpointMetadata:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._folders, self._swaps = run, run.trainer, run.use(Folders), run.use(Swaps)
        self._warned = False
        self._loaded: dict[str, Any] = {}
        run.state.after_errors_order_by(self._order_after_error)
        run.on(Event.STATE_LOADED, self._load)
        run.on(Event.STATE_SAVED, self._add_to)

    def restore_due(self) -> None:
        """Hand the savers what was due, and not yet written, when the loaded checkpoint was saved."""
        loaded, self._loaded = self._loaded, {}
        for saver in self._folders.savers:
            if unserved := loaded.get("savers", {}).get(saver.key):
                saver.restore_due(unserved)
        if keeper := self._run.find(WeightKeeper):
            keeper.restore_due(loaded)

    def _load(self, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(KEY, {}).get("unserved", {})

    def _add_to(self, checkpoint: dict[str, Any]) -> None:
        run, own, keeper = self._run, checkpoint[KEY], self._run.find(WeightKeeper)
        if savers := {saver.key: due for saver in self._folders.savers if (due := saver.unserved())}:
            own["unserved"] = {"savers": savers, **(keeper.unserved() if keeper else {})}
        swapped = self._swaps.are_still_in_place()
        if swapped and not self._trainer.validating and not run.progress.finished:
            self._warn("Swap back in `on_validation_end`")
        if run.use(Dumper).is_dumping or not run.is_global_zero:
            return
        run.use(PendingSave).wait()  # A resume from this file would not redo our write, if a kill interrupted it.
        if diverged := run.use(Divergence).in_checkpoint(checkpoint):
            own["diverged"] = diverged
            run.use(Divergence).warn_once(diverged, self._trainer.global_step)
        if swapped and self._trainer.validating:  # A module's `on_validation_end` comes after that of a stock saver.
            if any(saver.saves_regularly and saver.options.with_optimizer for saver in self._folders.savers):
                own["swapped"] = True
            else:
                self._warn("Add an IntervalCheckpoint, which saves the training weights")

    def _order_after_error(self) -> int:
        """A file that others save after an error is the newest, unless we have its step from before the error."""
        if not self._folders.store_of:
            return 0  # The Trainer may not even have loaded its checkpoint.
        if self._run.is_global_zero:
            self._run.use(PendingSave).wait()
        newest = (folder.series(saver.owner).newest for saver, folder in self._folders.of.items())
        orders = [each.order for each in newest if each and each.resumable and each.step == self._trainer.global_step]
        return max(orders) - 1 if orders else self._run.state.next_order()

    def _warn(self, cure: str) -> None:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        if not self._warned and not any("train_mode" in group for group in groups):  # Schedule-free ones swap back.
            self._warned = True
            warn(
                f"A checkpoint of step {self._trainer.global_step} holds weights that a hook has swapped in for a "
                f"validation. A resume trains on them, unless the hook saves what it has swapped out. {cure}."
            )
