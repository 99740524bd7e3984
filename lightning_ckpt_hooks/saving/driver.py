"""The one save path of a Trainer. Rank 0 plans, all ranks dump, and a backend writes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import has_own_writer, sharded_weights_key, shards_with_torch
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.preemption.second_signal import SecondSignal
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.backends import Backend, DelegatingBackend, FileBackend
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import Flight
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.sharded.exports import gather_exports
from lightning_ckpt_hooks.saving.sharded.placement import require_disk, require_shared
from lightning_ckpt_hooks.saving.snapshots import Staging
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights

T = TypeVar("T")


class Checkpointer:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        run.state.new_id = run.ranks.broadcast(run.state.new_id)
        self.savers: list[Saver] = []
        self.damaged: set[str] = set()
        """The files that were passed over in choosing the one to load."""
        self.verified: str | None = None
        self.folders, self._dumper, self._staging = Folders(run), run.use(Dumper), run.use(Staging)
        self.flight, self._divergence = Flight(run, self.folders), run.use(Divergence)
        self._is_sharded = shards_with_torch(run.trainer)
        self.is_saving = self._finished = self._exiting = False
        self.kept: KeptWeights | None = None
        self.before_unlocking: list[Callable[[], None]] = []
        """Called at the end, when nothing is being written any more and the folders are still this run's."""
        run.state.order_after_error = self._order_after_error
        run.use(BatchFlags).add(self.flight.has_news, lambda _: None if self._exiting else self.finish())
        run.on(Event.RESTORED, self._open, Order.SAVE)
        run.on(Event.SUSPENDING, lambda on_all_ranks: self.finish() if on_all_ranks else self.wait())
        run.use(SecondSignal)  # It closes after this, so that a signal can end the wait for a write.
        self.backend = _backend_for(run)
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
            require_disk(self._run, saver.options.dirpath())
        if not self.backend.delegates:
            self._staging.prepare_for(saver)
        self.savers = sorted([*self.savers, saver], key=lambda each: each.commit_order)

    def is_due(self, at: SavePoint) -> bool:
        return any(saver.is_due(at) for saver in self.savers)

    def has_winner(self, at: SavePoint, *earned_by: str) -> bool:
        """On rank 0: whether such a score is waiting for its file."""
        return any(request.earned_by in earned_by for _, request in self._requests(at))

    def keep(self, weights: Callable[[], dict[str, Any]], *, swapped: bool) -> None:
        """On rank 0: these are the weights for the scores of the next save."""
        if not (self.backend.delegates or self._is_sharded):  # There, a state dict is a collective.
            self.wait()
            self.kept = self._staging.keep(weights(), swapped=swapped)

    def save(self, at: SavePoint) -> None:
        plan = SavePlan(exiting=at.exiting)
        has_checkpoints, has_kept = self._together(lambda: self._plan(plan, at))
        for saver in self.savers:
            saver.served(at)
        try:
            self.is_saving = True
            if self._is_sharded:
                self._divergence.agree()
                gather_exports(self._run, plan)
            checkpoint = self._dumper.dump(at) if has_checkpoints else {}
            if checkpoint and not self.backend.delegates:
                self._run.use(Loading).warn_if_unloadable(checkpoint)
            if has_kept and self._ranks.on_rank_zero(lambda: self._dumper.compare_kept(plan, checkpoint)):
                self._dumper.dump_kept(plan, at, checkpoint)
            self.flight.pending = self.backend.start(plan, checkpoint, self._ranks) or self.flight.pending
            plan.stall.seconds += time.monotonic() - plan.made_at
        except BaseException:
            self.wait()
            self.folders.roll_back()
            raise
        finally:
            self.is_saving = False
            if has_checkpoints:
                self.flight.count_save()
        if not self._exiting:  # Otherwise `end` raises any error, and the job is still requeued.
            self._together(self.flight.collect_foreground)
        self.folders.publish()

    def save_after_error(self, at: SavePoint, loops: dict[str, Any]) -> bool:
        """On rank 0, without the other ranks. Returns whether a file was needed."""
        plan, kept = SavePlan(exiting=True, after_error=True), self.kept
        self.expect_exit()
        self._plan(plan, at, [saver for saver in self.savers if saver.options.on_exception])
        self.kept = kept
        try:
            if plan.files:
                checkpoint = self._dumper.dump(at)
                checkpoint.setdefault("loops", {})["fit_loop"] = loops
                self.flight.pending = self.backend.start(plan, checkpoint, Ranks(1))
                self.flight.collect()
        finally:
            self.wait()
            self.folders.roll_back()
        return bool(plan.files)

    def expect_exit(self) -> None:
        """All ranks call this before a last save, which a failing folder must neither cancel nor hold up."""
        self._exiting = True
        self.folders.hurry()

    def wait(self) -> None:
        """On rank 0, wait for the write in flight, so that the savers' paths name files that exist."""
        self.flight.wait()

    def finish(self) -> None:
        """All ranks wait for the write in flight, and raise its error."""
        if self._together(self.flight.collect):
            self.folders.publish()

    def end(self, *, finished: bool) -> None:
        """After the last save: all ranks wait for it, and then for the mirrors."""
        try:
            self.finish()
        finally:
            if self.folders.mirrors.options:
                self._ranks.on_rank_zero(partial(self.folders.mirrors.end, finished=finished))
        self._finished |= finished

    def _open(self) -> None:
        self.folders.open(self.savers, self.damaged, self.verified)
        if sharded_weights_key(self._trainer) and not self.folders.read_only:
            for folder in dict.fromkeys(
                own for saver, own in self.folders.of.items() if saver.options.model_checkpoint
            ):
                require_disk(self._run, folder.store.url)  # A `setup` hook may have changed it.
                require_shared(self._run, folder.store)

    def _close(self) -> None:
        """Let a write in flight finish."""
        try:
            self.flight.collect()
        except Exception as error:
            warn(str(error))  # The exception that ends the run is another one.
        finally:
            self.kept = None
            self._staging.release()
            self.folders.close(self.before_unlocking, finished=self._finished)

    def _order_after_error(self) -> int:
        """A file that others save after an error is the newest, unless we have its step from before the error."""
        if not self.folders.of:
            return 0  # The Trainer may not even have loaded its checkpoint.
        step = self._trainer.global_step
        newest = (folder.owned(saver.owner).newest for saver, folder in self.folders.of.items())
        orders = [entry.order for entry in newest if entry and entry.resumable and entry.step == step]
        return max(orders) - 1 if orders else self._run.state.next_order()

    def _requests(self, at: SavePoint, among: list[Saver] | None = None) -> list[tuple[Saver, SaveRequest]]:
        due = (saver for saver in among or self.savers if saver.is_due(at))
        return [(saver, request) for saver in due for request in saver.requests(self.folders.of[saver], at)]

    def _plan(self, plan: SavePlan, at: SavePoint, among: list[Saver] | None = None) -> tuple[bool, bool]:
        """Returns whether the plan has a checkpoint, and not only exports, and whether it has kept weights."""
        requests, kept, self.kept = self._requests(at, among), self.kept, None
        if not (requests or at.exiting):
            return False, False
        if self.flight.wait():  # One write at a time: a slow disk makes training wait, and memory stays flat.
            requests = self._requests(at, among)
        if not (self._exiting or len(self.folders.distinct) > 1):
            self.flight.collect()
        elif self.flight.put_error_off():  # It ends the run, once the folders that work have this save.
            self.folders.hurry()
            plan.exiting = True
        self._divergence.prepare()
        plan.made_at = time.monotonic()
        plan.kept = kept if kept and any(kept.serve(request) for _, request in requests) else None
        state = self._run.state
        base = FileMetadata("", at.epoch, at.step, state.next_order(), state.id, delegated=self.backend.delegates)
        for saver, request in requests:
            plan.add(saver, request, self.folders, base)
        return bool(plan.checkpoints), plan.kept is not None

    def _together(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. If it fails, all ranks show the committed files, and raise."""
        try:
            return self._ranks.on_rank_zero(work)
        except Exception:
            self.wait()
            self.folders.roll_back()
            self.folders.publish()
            raise


def _backend_for(run: Run) -> Backend:
    if sharded_weights_key(run.trainer):
        from lightning_ckpt_hooks.saving.sharded.backend import ShardedBackend  # Its imports are slow.

        return ShardedBackend(run)
    return DelegatingBackend(run) if has_own_writer(run.trainer) else FileBackend(run)
