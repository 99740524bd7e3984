"""The one save path of a Trainer: decide, snapshot, write, commit, prune, tell the loggers.

Rank 0 alone knows the folders. It decides, and the other ranks learn what it decided.
"""

import copy
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_ckpt_hooks.bridge.compat import builtin_callbacks, lightning_classes
from lightning_ckpt_hooks.bridge.weights import Fingerprint, validated_weights
from lightning_ckpt_hooks.bridge.wishes import Occasion, Wish, outputs_for, without_optimizer
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.naming import free_name, versions
from lightning_ckpt_hooks.storage.commit import Output, Target, Write, commit
from lightning_ckpt_hooks.storage.folder import Folder, with_context
from lightning_ckpt_hooks.storage.formats.examine import description
from lightning_ckpt_hooks.storage.metadata import KEY, FileMetadata
from lightning_ckpt_hooks.storage.staging.stager import Stager, on_host
from lightning_ckpt_hooks.storage.stores.locate import store_at

if TYPE_CHECKING:
    from lightning_ckpt_hooks.bridge.base import Saver
    from lightning_ckpt_hooks.bridge.run import Fit


def is_delegated(trainer: Any) -> bool:
    """Whether the strategy or a `CheckpointIO` plugin has its own way to write a checkpoint."""
    strategy = trainer.strategy
    plain_strategy = any(
        type(strategy).save_checkpoint is each.save_checkpoint for each in lightning_classes("strategies.Strategy")
    )  # type: ignore[attr-defined]
    return not plain_strategy or type(strategy.checkpoint_io) not in lightning_classes("plugins.io.TorchCheckpointIO")


class Saving:
    def __init__(self, run: "Fit", savers: list["Saver"]) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        # Where one step has several files, the file that a resume would pick is committed last.
        self._savers = sorted(savers, key=lambda saver: saver._commit_order)
        self.delegated = is_delegated(run.trainer)
        self._folders: dict[Saver, Folder] = {}
        self._snapshots = Stager()
        self._write: Write | None = None
        self._writing_for: list[Saver] = []
        self._earned: tuple[dict[str, Any], Fingerprint] | None = None
        self._order = 0
        asynchronous = isinstance(run.trainer.strategy.checkpoint_io, lightning_classes("plugins.io.AsyncCheckpointIO"))
        if asynchronous and any(saver._is_checkpoint for saver in savers):
            raise ValueError(
                "AsyncCheckpointIO does not say when a file is whole, so older ones could not be deleted "
                "safely. Remove the plugin: these callbacks write in the background themselves."
            )

    def open(self, *, read_only: bool) -> None:
        stores = {saver: store_at(saver._dirpath_in(self._trainer)) for saver in self._savers}
        folders = {store.identity: Folder(store, self._run.id) for store in stores.values()}
        self._folders = {saver: folders[store.identity] for saver, store in stores.items()}
        claims = {
            saver: [(folder, saver._kind, path) for path in saver._paths] for saver, folder in self._folders.items()
        }
        claimed = Counter(claim for own in claims.values() for claim in own)
        for saver, own in claims.items():
            # A lone saver's files stay its own when its arguments change.
            alone = all(claimed[claim] == 1 for claim in own)
            saver._owner = saver._kind if alone else f"{saver._kind} {saver._arguments}"
        if len({(folder, saver._owner, saver._paths) for saver, folder in self._folders.items()}) < len(self._savers):
            raise ValueError("Two savers have the same folder and the same arguments. Remove one.")
        self._ranks.on_rank_zero(partial(self._open, read_only))
        self._publish()

    def _open(self, read_only: bool) -> None:
        used = []
        for folder in dict.fromkeys(self._folders.values()):
            (folder.look if read_only else folder.open)(self._run.damaged)
            self._order = max([self._order, *(entry.order for entry in folder.entries.values())])
            if folder.entries and self._trainer.global_step == 0 and not self._run.resumed:
                used.append(folder.store.url)
        if read_only:
            return
        if used:
            warn(
                f"{' and '.join(used)} holds files of an earlier run. This run starts afresh and leaves them "
                'alone. To go on from them, pass `ckpt_path="last"`.'
            )
        for saver, folder in self._folders.items():
            if target := saver._inspect(folder):
                folder.repair_last(target, self._spare_last_names(folder))

    def close(self) -> None:
        """Let a write in flight finish. This runs after errors too, so it must not be a collective."""
        try:
            if self._write:
                self._collect()
        except Exception as error:
            warn(str(error))  # The exception that ends the run is another one.
        finally:
            self._snapshots, self._earned = Stager(), None
            for folder in self._folders.values():
                folder.close()

    def next_order(self) -> int:
        """The clock, where it has not gone back: that also orders files from different folders."""
        self._order = max(self._order + 1, time.time_ns() // 1000)
        return self._order

    def has_failed(self) -> bool:
        """On rank 0, whether the write in flight is known to have failed. Tells the loggers of a good one."""
        if self._write is None or not self._write.done:
            return False
        if self._write.error is None:
            self._collect()
        return self._write is not None

    def wait(self) -> None:
        """On rank 0, wait for the write in flight, so that the savers' paths name files that exist."""
        if self._write:
            self._write.wait()
            if self._write.error:
                self._roll_back()

    def finish(self) -> None:
        """All ranks wait for the write in flight, and raise its error."""
        self._together(self._collect)

    def _together(self, work: Callable[[], Any]) -> Any:
        try:
            return self._ranks.on_rank_zero(work)
        except Exception:
            self.wait()
            self._roll_back()
            self._publish()
            raise

    def _collect(self) -> None:
        self.wait()
        write, self._write = self._write, None
        if write is None:
            return
        if write.error:
            raise write.error
        for message in write.warnings:
            warn(message)
        for saver in self._writing_for:
            for logger in self._trainer.loggers if saver._is_checkpoint else ():
                logger.after_save_checkpoint(weakref.proxy(saver))

    def _roll_back(self) -> None:
        for saver, folder in self._folders.items() if self._ranks.is_global_zero else ():
            folder.roll_back()
            saver._show(saver._view(folder))

    def _publish(self) -> None:
        views = [saver._view(folder) for saver, folder in self._folders.items()] if self._ranks.is_global_zero else []
        for saver, view in zip(self._folders, self._ranks.broadcast(views), strict=True):
            saver._show(view)
        for folder in self._folders.values():
            folder.forget_changes()

    def is_due(self, at: Occasion) -> bool:
        return any(saver._is_due(at) for saver in self._savers)

    def _wishes(self, at: Occasion) -> list[tuple["Saver", Wish]]:
        due = (saver for saver in self._savers if saver._is_due(at))
        return [(saver, wish) for saver in due for wish in saver._wishes(self._folders[saver], at)]

    def keep_earned_weights(self, at: Occasion) -> None:
        """A winning score is saved after the epoch's last hooks. Keep its weights, in case those change them."""
        if self._ranks.is_global_zero and not self.delegated and any(wish.early for _, wish in self._wishes(at)):
            self.wait()
            weights = validated_weights(self._trainer)
            snapshot, ready = self._snapshots.take(weights)
            ready()
            self._earned = snapshot, Fingerprint(weights.values())

    def save(self, at: Occasion) -> None:
        planned: list[tuple[Saver, Wish, Target]] = []

        def plan() -> list[tuple[str, bool]]:
            planned.extend(self._plan(at))
            return [(target.path, wish.with_optimizer) for _, wish, target in planned if not wish.select]

        files = self._together(plan)
        for saver in self._savers:
            saver._served(at)
        try:
            checkpoint = dict(self._dump(at)) if files else {}
            if files and self.delegated:
                self._delegate(checkpoint, files, planned)
        except BaseException:
            self._roll_back()
            raise
        self._together(lambda: self._start(planned, checkpoint) if planned else None)
        self._publish()

    def _plan(self, at: Occasion) -> list[tuple["Saver", Wish, Target]]:
        wishes = self._wishes(at)
        earned, self._earned = self._earned, None
        if not wishes:
            return []
        self._collect()  # One write at a time: a slow disk makes training wait, and memory stays flat.
        if earned and not earned[1].matches(Fingerprint(validated_weights(self._trainer).values())):
            self._earned = copy.deepcopy(earned[0]), earned[1]  # Out of the buffers, which are needed again.
        base = FileMetadata("", at.epoch, at.step, self.next_order(), self._run.id)
        return [(saver, wish, self._target(self._folders[saver], wish, base)) for saver, wish in wishes]

    def _target(self, folder: Folder, wish: Wish, base: FileMetadata) -> Target:
        delegated = self.delegated and not wish.select
        # We cannot know that a plugin replaces a file in one act.
        name = free_name(
            wish.stem, wish.suffix, partial(folder.is_free, replaceable=() if delegated else wish.obsolete)
        )
        resumable = wish.with_optimizer and not wish.select and not (wish.early and self._earned)
        entry = replace(base, name=name, owner=wish.owner, resumable=resumable, delegated=delegated)
        if monitor := wish.monitor:
            entry = replace(entry, monitor=monitor.name, mode=monitor.mode, ties=monitor.ties, score=wish.score)
        for old in wish.obsolete:
            folder.owned(wish.owner).discard(old.name)
        folder.owned(wish.owner).add(entry)
        obsolete = [old for old in wish.obsolete if old.name != name]
        return Target(folder, entry, obsolete, self._spare_last_names(folder) if wish.is_last else None)

    def _spare_last_names(self, folder: Folder) -> Any:
        """None where a stock `ModelCheckpoint` writes `last.ckpt`: it would write through our link."""
        for other in builtin_callbacks(self._trainer.callbacks, "ModelCheckpoint"):
            if other.save_last and other.dirpath and store_at(other.dirpath).identity == folder.store.identity:
                return None
        return versions("last", ".ckpt")

    def _dump(self, at: Occasion) -> dict[str, Any]:
        # `trainer.save_checkpoint` would write too. All ranks dump, because hooks may gather.
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        checkpoint["epoch"] = at.epoch
        if "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._run.position.loops()
        return checkpoint

    def _delegate(self, checkpoint: dict[str, Any], files: list[tuple[str, bool]], planned: list[Any]) -> None:
        entries = self._ranks.broadcast([target.entry for _, wish, target in planned if not wish.select])
        for (path, with_optimizer), entry in zip(files, entries, strict=True):
            content = dict(checkpoint) if with_optimizer else without_optimizer(checkpoint)
            content[KEY] = {**checkpoint.get(KEY, {}), "file": description([entry])}
            try:
                self._ranks.on_each(partial(self._trainer.strategy.save_checkpoint, content, path))
            except Exception as error:
                raise with_context(error, f"Could not save {path}") from error

    def _start(self, planned: list[tuple["Saver", Wish, Target]], checkpoint: dict[str, Any]) -> None:
        self._writing_for = list(dict.fromkeys(saver for saver, _, _ in planned))
        background = not self.delegated and all(saver._background for saver in self._writing_for)
        ready: Callable[[], None] = _nothing
        try:
            earned, self._earned = self._earned[0] if self._earned else None, None
            weights = validated_weights(self._trainer) if any(wish.select for _, wish, _ in planned) else {}
            outputs = outputs_for((each[1:] for each in planned), checkpoint, weights, earned)
            if background:
                contents, ready = self._snapshots.take([output.content for output in outputs])
                outputs = [Output(content, each.targets) for content, each in zip(contents, outputs, strict=True)]
                # Freeing a tensor lets go of the GIL, which would be slow to get back from the writer.
                checkpoint.clear()
            else:
                for export in (each for each in outputs if not each.targets[0].entry.is_checkpoint):
                    export.content = on_host(export.content)
        except Exception as error:
            raise with_context(error, f"Could not save {planned[0][2].path}") from error
        remove = self._trainer.strategy.remove_checkpoint if self.delegated else None

        def work() -> list[str]:
            ready()
            return commit(outputs, remove)

        if background:
            self._write = Write(work, background=True)
            return
        for saver, folder in self._folders.items():  # The loggers read these.
            saver._show(saver._view(folder))
        self._write = Write(work, background=False)
        self._collect()


def _nothing() -> None:
    pass
