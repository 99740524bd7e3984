"""The savers' folders. Rank 0 alone knows what is in them, and tells the other ranks what the savers show."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.directory.commit import Commit, Target
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.recovery import recover
from lightning_ckpt_hooks.directory.scanning import unfinished_run
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling
from lightning_ckpt_hooks.formats.left_out import note_in
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.weights import load
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.policy.naming import versions
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.savers.base import Saver


class Folders:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.of: dict[Saver, Folder] = {}
        self.read_only = False
        self.mirrors, self._checks = run.use(Mirrors), run.use(Verifier)

    @property
    def distinct(self) -> list[Folder]:
        return list(dict.fromkeys(self.of.values()))

    def open(self, savers: list[Saver], damaged: Collection[str], verified: str | None) -> None:
        state, ranks = self._run.state, self._run.ranks
        stores = {saver: store_at(saver.options.dirpath()) for saver in savers}
        distinct = {store.identity: store for store in stores.values()}
        unfinished = ranks.on_rank_zero(partial(self._unfinished_runs, distinct.values()))
        if unfinished and self._run.is_first_fit and self._run.load_request.alias == "last" and not state.source:
            state.adopt(unfinished[0])  # That attempt was killed before its first resumable file.
        state.interrupted = state.id in unfinished
        folders = {
            key: Folder(store, state.id, number, verified) for number, (key, store) in enumerate(distinct.items())
        }
        self.of = {saver: folders[store.identity] for saver, store in stores.items()}
        self._name_owners()
        self.read_only = self._checks.on_rank_zero(partial(self._read, damaged))
        state.interrupted &= not self.read_only
        self.publish()

    def _unfinished_runs(self, stores: Collection[Store]) -> list[str]:
        found = [unfinished_run(store) for store in (*stores, *self.mirrors.reachable(stores))]
        return list(filter(None, found))

    def _name_owners(self) -> None:
        claims = {
            saver: [(folder, saver.options.kind, path) for path in saver.submodules]
            for saver, folder in self.of.items()
        }
        claimed = Counter(claim for own in claims.values() for claim in own)
        for saver, own in claims.items():
            if any(claimed[claim] > 1 for claim in own):  # A lone saver's files stay its own when its arguments change.
                saver.owner = f"{saver.options.kind} {saver.options.arguments}"
        if len({(folder, saver.owner, saver.submodules) for saver, folder in self.of.items()}) < len(self.of):
            raise ValueError("Two savers have the same folder and the same arguments. Remove one.")

    def _read(self, damaged: Collection[str]) -> bool:
        """Returns whether the folders are only read, as for a job that is finished."""
        state, finished = self._run.state, self._run.progress.finished
        read_only = finished and not state.interrupted
        for folder in self.distinct:
            folder.verify = self._checks.verify
            try:
                (folder.look if read_only else folder.open)(damaged)
            except (OSError, RuntimeError):
                if read_only or not finished:
                    raise
                read_only = True  # The results of a job may be read by those who cannot write there.
                folder.look(damaged)
        self.mirrors.join(self.distinct, read_only=read_only)
        known = (entry for folder in self.distinct for entry in (*folder.entries.values(), *folder.mirrored.values()))
        state.highest_order = max([state.highest_order, *(entry.order for entry in known)])
        if not read_only:
            self._warn_of_earlier_run()
            self._repair()
            self.mirrors.start()
        return read_only

    def _warn_of_earlier_run(self) -> None:
        state = self._run.state
        used = [folder.store.url for folder in self.distinct if folder.entries]
        if used and self._run.trainer.global_step == 0 and not (state.source or state.interrupted):
            advice = "" if self._run.load_request.alias else ' To go on from them, pass `ckpt_path="last"`.'
            warn(
                f"{' and '.join(used)} holds files of an earlier run. "
                f"This run starts afresh and leaves them alone.{advice}"
            )

    def _repair(self) -> None:
        state, commit = self._run.state, Commit()
        targets = recover(self.distinct, self._expects, [state.source], self._slim) if state.interrupted else []
        for folder in self.distinct:
            folder.roll_back()
        for saver, folder in self.of.items():
            if newest := saver.inspect(folder):
                folder.repair_last(newest, self.spare_last_names(folder))
        for target in targets:
            commit.prune(target)
            target.folder.roll_back()
        for saver, folder in self.of.items():
            if surplus := folder.mirrored and [each for each in saver.surplus(folder) if each.name in folder.mirrored]:
                commit.prune(Target(folder, FileMetadata(""), obsolete=surplus))
                folder.roll_back()
        for folder in self.distinct:
            folder.settle(state.highest_order)
        for message in commit.warnings:
            warn(message)

    def _slim(self, path: str) -> dict[str, Any] | None:
        if frozen := self._run.find(FrozenWeights):
            with suppress(NeedsUnpickling):
                whole = load(path)
                if not note_in(whole) and note_in(slim := frozen.slim_checkpoint(whole, {})):
                    return slim
        return None

    def _expects(self, folder: Folder, owner: str) -> bool:
        return any(owner.startswith(saver.owner) for saver, own in self.of.items() if own is folder)

    def hurry(self) -> None:
        """Retries in one folder would keep a last save from the others."""
        if len(self.distinct) > 1:
            for folder in self.distinct:
                if not isinstance(folder.store, LocalStore):
                    folder.give_up.set()

    def spare_last_names(self, folder: Folder) -> Iterator[str] | None:
        """None where a stock `ModelCheckpoint` writes `last.ckpt`: it would write through our link."""
        for other in builtin_callbacks(self._run.trainer, "ModelCheckpoint"):
            if other.save_last and other.dirpath and store_at(other.dirpath).identity == folder.store.identity:
                return None
        return versions("last", ".ckpt")

    def show_on_rank_zero(self) -> None:
        if self._run.is_global_zero:
            for saver, folder in self.of.items():
                saver.show(saver.view(folder))

    def roll_back(self) -> None:
        """Forget what was planned and not committed."""
        for folder in self.distinct:
            folder.roll_back()
        self.show_on_rank_zero()

    def publish(self) -> None:
        """A collective."""
        views = [saver.view(folder) for saver, folder in self.of.items()] if self._run.is_global_zero else []
        for saver, view in zip(self.of, self._run.ranks.broadcast(views), strict=True):
            saver.show(view)
        for folder in self.distinct:
            folder.forget_changes()

    def close(self, before_unlocking: list[Callable[[], None]], *, finished: bool) -> None:
        try:
            self.mirrors.close()
        finally:
            for action in before_unlocking:
                action()
            for folder in self.distinct:
                folder.close(finished=finished)
