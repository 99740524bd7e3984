"""The one save path of a Trainer. `after_batch` shows what happens after a batch, and `_save` what a save does."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import delegates_writing, is_asynchronous, sharded_weights_key
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.backends import Backend, DelegatingBackend, FileBackend
from lightning_ckpt_hooks.saving.capabilities import Control, Preemption
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.planner import Planner
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.sharded.placement import require_disk, require_shared
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.saving.validated.keeper import WeightKeeper


class SaveDriver:
    """All ranks call its methods together, unless they say otherwise. A capability that is off is None."""

    def __init__(self, run: Run) -> None:
        self._run, self._ranks, self._flags = run, run.ranks, run.use(BatchFlags)
        self._folders, self._pending, self._planner = run.use(Folders), run.use(PendingSave), run.use(Planner)
        self._dumper, self._snapshots, self._divergence = run.use(Dumper), run.use(Snapshots), run.use(Divergence)
        self._backend, self._mirrors = _backend_for(run), run.use(Mirrors)
        self._keeper: WeightKeeper | None = None
        self._control: Control | None = None
        self._preemption: Preemption | None = None
        self._went_wrong = self._flags.flag(self._pending.went_wrong)
        self._is_staging = self._exiting = self._finished = False
        run.on(Event.RESTORED, self._open, Order.SAVE)
        run.on(Event.SUSPENDING, lambda on_all_ranks: self._pending.finish() if on_all_ranks else self._pending.wait())
        run.on_close(self._close)

    def after_batch(self, point: SavePoint) -> None:
        """`SavePoints` also calls this where a save belongs before a validation, after an epoch or at the end."""
        point = self.agree(point)  # The one collective: signals, requests, a failed write, the clock.
        self._pending.poll()  # Rank 0 tells the loggers of a save that has ended. It does not wait.
        if any(saver.is_due(point) for saver in self._folders.savers):
            self._save(point)
        if self._control:
            self._control.answer(point)
        if self._preemption:
            self._preemption.exit_if_stopped(point)

    def _save(self, point: SavePoint) -> None:
        kept = self._keeper.take() if self._keeper else None  # Scored weights that hooks may have changed since.
        plan = self._planner.plan(point, kept.scores if kept else (), exiting=self._exiting)  # Waits for the last save.
        for saver in self._folders.savers:
            saver.clear_due(point)
        if not plan.files:
            return
        cost, self._is_staging = SaveCost(), True
        try:
            with cost.stalling():
                self._divergence.prepare()
                with self._snapshots.taking(plan, kept):
                    dump = self._dumper.dump(plan, kept)  # On all ranks, since hooks may gather.
                    write = self._backend.stage(plan, dump, self._ranks, cost)  # Copy, or let a plugin write.
                self._pending.start(plan, write, cost)  # Rank 0 runs a `Commit`: name, write, record, prune.
        finally:
            self._is_staging = False
        if not self._exiting and (plan.after_failure or not plan.in_background):
            self._pending.finish()  # When exiting, `end` raises the error instead, so the job is still requeued.

    def agree(self, point: SavePoint) -> SavePoint:
        """Add any rank's signals and requests to the point. The collective began with the batch, so seldom waits."""
        self._flags.agree()
        if self._control:
            point = self._control.add_requests(point)
        if self._preemption:
            point = self._preemption.add_stop(point)
        if self._went_wrong.take() and not self._exiting:
            self._pending.finish()
        return point

    def save_after_error(self, point: SavePoint, loops: dict[str, Any]) -> bool:
        """On rank 0, without the other ranks. Returns whether a file was needed."""
        self.expect_exit()
        plan, cost = self._planner.plan_after_error(point), SaveCost()
        if plan.files:
            self._divergence.prepare()
            dump = self._dumper.dump_after_error(point, loops)
            self._pending.start(plan, self._backend.stage(plan, dump, Ranks(1), cost), cost)
            self._pending.collect()
            self._pending.raise_error()
        return bool(plan.files)

    @property
    def is_saving(self) -> bool:
        """On rank 0. Any thread may ask."""
        return self._is_staging or self._pending.is_writing or self._folders.copier.is_busy

    def expect_exit(self) -> None:
        """A last save is coming, which a failing folder must neither cancel nor hold up."""
        self._exiting = True
        self._folders.stop_remote_retries()

    def end(self, *, finished: bool) -> None:
        """After the last save: wait for it, and then for the mirrors."""
        self._pending.end(partial(self._folders.end, finished=finished))
        self._finished |= finished

    # Setting up and closing.

    def add_saver(self, saver: Saver) -> None:
        run = self._run
        if saver.options.model_checkpoint:
            if is_asynchronous(run.trainer):
                raise ValueError(
                    "AsyncCheckpointIO does not say when a file is whole, so older ones could not be deleted "
                    "safely. Remove the plugin: these callbacks write in the background themselves."
                )
            run.use(Loading)
            require_disk(run, saver.options.dirpath())
        if saver.monitor:
            self._keeper = run.use(WeightKeeper)
        if not delegates_writing(run.trainer):
            self._snapshots.prepare_for(saver)
        self._folders.add(saver)

    def add_control(self, control: Control) -> None:
        self._control = control

    def add_preemption(self, preemption: Preemption) -> None:
        self._preemption = preemption

    def _open(self) -> None:
        self._folders.open()
        self._pending.show_folders()
        if sharded_weights_key(self._run.trainer) and not self._folders.read_only:
            for store in self._folders.checkpoint_stores:
                require_disk(self._run, store.url)  # A `setup` hook may have changed it.
                require_shared(self._run, store)

    def _close(self) -> None:
        """This follows an error on one rank too, so it makes no collective."""
        with ExitStack() as steps:  # Runs them all, last to first, even if one fails.
            steps.callback(lambda: self._folders.close(finished=self._finished))
            if self._control:
                steps.callback(self._control.close)
            steps.callback(self._mirrors.close)
            steps.callback(self._snapshots.release)
            steps.callback(self._pending.close)


def _backend_for(run: Run) -> Backend:
    if sharded_weights_key(run.trainer):
        from lightning_ckpt_hooks.saving.sharded.backend import ShardedBackend  # Its imports are slow.

        return ShardedBackend(run)
    return DelegatingBackend(run) if delegates_writing(run.trainer) else FileBackend(run)
