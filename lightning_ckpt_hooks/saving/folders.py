"""The savers' folders. Rank 0 alone knows what is in them, and tells the other ranks what the savers show."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.naming import versions
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.storage.folder import Folder
from lightning_ckpt_hooks.storage.stores.locate import store_at


class Folders:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.of: dict[Saver, Folder] = {}

    @property
    def distinct(self) -> list[Folder]:
        return list(dict.fromkeys(self.of.values()))

    def open(self, savers: list[Saver], damaged: Collection[str], *, read_only: bool) -> None:
        stores = {saver: store_at(saver.options.dirpath()) for saver in savers}
        folders = {store.identity: Folder(store, self._run.state.id) for store in stores.values()}
        self.of = {saver: folders[store.identity] for saver, store in stores.items()}
        self._name_owners()
        self._run.ranks.on_rank_zero(partial(self._read, damaged, read_only))
        self.publish()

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

    def _read(self, damaged: Collection[str], read_only: bool) -> None:
        state = self._run.state
        for folder in self.distinct:
            (folder.look if read_only else folder.open)(damaged)
            state.highest_order = max([state.highest_order, *(entry.order for entry in folder.entries.values())])
        if read_only:
            return
        used = [folder.store.url for folder in self.distinct if folder.entries]
        if used and self._run.trainer.global_step == 0 and not state.source:
            warn(
                f"{' and '.join(used)} holds files of an earlier run. This run starts afresh and leaves them "
                'alone. To go on from them, pass `ckpt_path="last"`.'
            )
        for saver, folder in self.of.items():
            if target := saver.inspect(folder):
                folder.repair_last(target, self.spare_last_names(folder))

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

    def close(self) -> None:
        for folder in self.distinct:
            folder.close()
