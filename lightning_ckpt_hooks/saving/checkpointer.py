"""The one save path of a Trainer. Rank 0 plans, all ranks dump, and a backend writes."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import dump_checkpoint, has_own_writer, require_dump
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.resume.loading import Loading
from lightning_ckpt_hooks.resume.point import ResumePoint
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.backends import Backend, DelegatingBackend, FileBackend, PendingSave
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated_weights import KeptWeights, validated_weights
from lightning_ckpt_hooks.storage.metadata import FileMetadata
from lightning_ckpt_hooks.storage.staging.stager import Stager

T = TypeVar("T")


class Checkpointer:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        require_dump(run.trainer)
        self.savers: list[Saver] = []
        self.damaged: set[str] = set()
        """The files that were passed over in choosing the one to load."""
        self._point, self._folders, self._stager = run.use(ResumePoint), Folders(run), Stager()
        self.backend: Backend = FileBackend(run.trainer, self._stager)
        if has_own_writer(run.trainer):
            self.backend = DelegatingBackend(run.trainer, run.ranks)
        self._pending: PendingSave | None = None
        self.kept: KeptWeights | None = None
        self._weights_to_dump: dict[str, Any] | None = None
        run.state.new_id = run.ranks.broadcast(run.state.new_id)
        run.state.order_after_error = self._order_after_error
        run.use(BatchFlags).add(self._has_failed, lambda _: self.finish())
        run.on(Event.RESTORED, self._open, Order.SAVE)
        run.on(Event.SUSPENDING, lambda on_all_ranks: self.finish() if on_all_ranks else self.wait())
        run.on_close(self._close)

    def add(self, saver: Saver) -> None:
        asynchronous = isinstance(
            self._trainer.strategy.checkpoint_io, lightning_classes("plugins.io.AsyncCheckpointIO")
        )
        if asynchronous and saver.options.model_checkpoint:
            raise ValueError(
                "AsyncCheckpointIO does not say when a file is whole, so older ones could not be deleted "
                "safely. Remove the plugin: these callbacks write in the background themselves."
            )
        if saver.options.model_checkpoint:
            self._run.use(Loading)
        self.savers = sorted([*self.savers, saver], key=lambda each: each.commit_order)

    def is_due(self, at: SavePoint) -> bool:
        return any(saver.is_due(at) for saver in self.savers)

    def has_winner(self, at: SavePoint, *earned_by: str) -> bool:
        """On rank 0: whether such a score is waiting for its file."""
        return any(request.earned_by in earned_by for _, request in self._requests(at))

    def keep(self, weights: Callable[[], dict[str, Any]], *, swapped: bool) -> None:
        """On rank 0: these are the weights for the scores of the next save."""
        if not self.backend.delegates:  # Under a strategy that shards, a state dict is a collective.
            self.wait()
            self.kept = KeptWeights(weights(), self._stager, swapped=swapped)

    def weights_for_dump(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        weights = own()  # The module's `state_dict` may be a collective.
        return weights if self._weights_to_dump is None else self._weights_to_dump

    def save(self, at: SavePoint) -> None:
        plan = SavePlan()
        has_checkpoints, has_kept = self._together(lambda: self._plan(plan, at))
        for saver in self.savers:
            saver.served(at)
        try:
            checkpoint = self._dump(at) if has_checkpoints else {}
            if checkpoint and not self.backend.delegates:
                self._run.use(Loading).warn_if_unloadable(checkpoint)
            if has_kept and self._ranks.on_rank_zero(lambda: self._compare_kept(plan, checkpoint)):
                self._dump_kept(plan, at)
            self._pending = self.backend.start(plan, checkpoint) or self._pending
        except BaseException:
            self._folders.roll_back()
            raise
        self._together(self._collect_foreground)
        self._folders.publish()

    def wait(self) -> None:
        """On rank 0, wait for the write in flight, so that the savers' paths name files that exist."""
        if self._pending and self._pending.committed.exception():
            self._folders.roll_back()

    def finish(self) -> None:
        """All ranks wait for the write in flight, and raise its error."""
        self._together(self._collect)

    def _open(self) -> None:
        self._folders.open(self.savers, self.damaged, read_only=self._run.progress.finished)

    def _close(self) -> None:
        """Let a write in flight finish."""
        try:
            self._collect()
        except Exception as error:
            warn(str(error))  # The exception that ends the run is another one.
        finally:
            self.kept = None
            self._stager.release()
            self._folders.close()

    def _order_after_error(self) -> int:
        """A file that others save after an error is the newest, unless we have its step from before the error."""
        if not self._folders.of:
            return 0  # The Trainer may not even have loaded its checkpoint.
        step = self._trainer.global_step
        newest = (folder.owned(saver.owner).newest for saver, folder in self._folders.of.items())
        orders = [entry.order for entry in newest if entry and entry.resumable and entry.step == step]
        return max(orders) - 1 if orders else self._run.state.next_order()

    def _requests(self, at: SavePoint) -> list[tuple[Saver, SaveRequest]]:
        due = (saver for saver in self.savers if saver.is_due(at))
        return [(saver, request) for saver in due for request in saver.requests(self._folders.of[saver], at)]

    def _plan(self, plan: SavePlan, at: SavePoint) -> tuple[bool, bool]:
        """Returns whether the plan has a checkpoint, and not only exports, and whether it has kept weights."""
        requests, kept, self.kept = self._requests(at), self.kept, None
        if not requests:
            return False, False
        self._collect()  # One write at a time: a slow disk makes training wait, and memory stays flat.
        plan.kept = kept if kept and any(kept.serve(request) for _, request in requests) else None
        state = self._run.state
        base = FileMetadata("", at.epoch, at.step, state.next_order(), state.id, delegated=self.backend.delegates)
        for saver, request in requests:
            plan.add(saver, request, self._folders, base)
        return bool(plan.checkpoints), plan.kept is not None

    def _dump(self, at: SavePoint, weights: dict[str, Any] | None = None) -> dict[str, Any]:
        """All ranks dump, because hooks may gather."""
        self._weights_to_dump = weights
        try:
            checkpoint = dump_checkpoint(self._trainer)
        finally:
            self._weights_to_dump = None
        checkpoint["epoch"] = at.epoch
        if "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._point.loops()
        return checkpoint

    def _compare_kept(self, plan: SavePlan, checkpoint: dict[str, Any]) -> bool:
        """Returns whether the kept weights need a checkpoint of their own."""
        assert plan.kept is not None
        if not plan.kept.swapped and plan.kept.equal(validated_weights(self._trainer)):
            plan.kept, plan.weights_are_staged = None, True
            return False
        # An averaging callback may have put the same weights there, and the training ones under another key.
        return bool(plan.kept_checkpoints) and not plan.kept.equal(checkpoint.get("state_dict", {}))

    def _dump_kept(self, plan: SavePlan, at: SavePoint) -> None:
        """A second dump, so that what `on_save_checkpoint` does to the weights holds for these too."""
        checkpoint = self._dump(at, copy.copy(plan.kept.snapshot) if plan.kept else None)
        if plan.kept:
            checkpoint["state_dict"] = plan.kept.in_place_of_live(checkpoint["state_dict"], self._trainer)
            plan.use_for_kept(checkpoint)

    def _together(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. If it fails, all ranks show the committed files, and raise."""
        try:
            return self._ranks.on_rank_zero(work)
        except Exception:
            self.wait()
            self._folders.roll_back()
            self._folders.publish()
            raise

    def _has_failed(self) -> bool:
        """On rank 0, whether the write in flight is known to have failed. Reports a good one."""
        if self._pending is None or not self._pending.committed.done():
            return False
        if self._pending.committed.exception() is None:
            self._collect()
        return self._pending is not None

    def _collect_foreground(self) -> None:
        if self._pending and not self._pending.in_background:
            self._folders.show_on_rank_zero()  # The loggers read this.
            self._collect()

    def _collect(self) -> None:
        self.wait()
        pending, self._pending = self._pending, None
        if pending is None:
            return
        report = pending.committed.result()
        for message in report.warnings:
            warn(message)
        for saver in report.savers:
            if saver.options.model_checkpoint:
                callback: Any = weakref.proxy(saver.options.model_checkpoint)
                for logger in self._trainer.loggers:
                    logger.after_save_checkpoint(callback)
