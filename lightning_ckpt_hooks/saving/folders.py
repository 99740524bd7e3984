"""The savers and their folders. Rank 0 alone knows what is in those."""

from collections import Counter
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.directory.copier import Copier
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.lease import InUse
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.formats.metadata import LAST, Line
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.continuity import choose_line, choose_run, warn_of_earlier_run
from lightning_ckpt_hooks.saving.repair import repair
from lightning_ckpt_hooks.saving.savers.base import Saver


class Folders:
    def __init__(self, run: Run) -> None:
        run.state.agree_on_id(run.ranks)
        self._run, self._mirrors, self._verifier = run, run.use(Mirrors), run.use(Verifier)
        self.savers: list[Saver] = []
        self.store_of: dict[Saver, Store] = {}
        """Empty until the folders are open."""
        self.of: dict[Saver, Folder] = {}
        """On rank 0."""
        self.last_in: dict[Folder, LastName] = {}
        """Omits folders where no saver of ours wants a `last.ckpt`, or where a stock `ModelCheckpoint` writes it."""
        self._notes: dict[str, Any] = {}
        self.copier = Copier(self._note_error)
        self.copy_error: Exception | None = None
        """Why a `last.ckpt` could not be written."""
        self.read_only = False
        """The folders are only read, as when the job is already finished."""

    @property
    def distinct(self) -> list[Folder]:
        return list(dict.fromkeys(self.of.values()))

    @property
    def checkpoint_stores(self) -> list[Store]:
        """The savers' stores, without those that get only exports."""
        return list(dict.fromkeys(store for saver, store in self.store_of.items() if saver.options.model_checkpoint))

    def add(self, saver: Saver) -> None:
        self.savers = sorted([*self.savers, saver], key=lambda each: each.commit_order)

    def note(self, **notes: Any) -> None:
        """Leave plain data in the manifests for the run's next launch."""
        self._notes.update(notes)

    def open(self) -> None:
        """All ranks call this. A fresh run whose default folder is in use takes one of its own."""
        try:
            self._open()
        except InUse:
            movable = [saver.options.move_aside for saver in self.savers]
            is_fresh = self._run.is_first_fit and not (self._run.state.source or self._run.load_request.alias)
            if not (is_fresh and any([move(self._run.state.launch_id[:8]) for move in movable])):  # noqa: C419
                raise
            for folder in self.distinct:
                folder.close()
            self._open()
            if self._run.is_global_zero:
                log.info(f"The default folder is in use, so this run saves to {self.distinct[0].store.url}.")

    def _open(self) -> None:
        state, stores = self._run.state, dict[str, Store]()
        for saver in self.savers:
            store = store_at(saver.options.dirpath())
            self.store_of[saver] = stores.setdefault(store.identity, store)
        choose_run(self._run, stores.values())
        self._name_owners()
        self.note(folder=next((without_secrets(each.identity) for each in self.checkpoint_stores), None))
        self.read_only, line = self._verifier.on_rank_zero(partial(self._open_on_rank_zero, list(stores.values())))
        state.take_line(line)
        if self.read_only:
            state.note_unfinished(())

    def stop_remote_retries(self) -> None:
        """Retries in one folder would keep a last save from the others. Any thread may call this."""
        if len(self.distinct) > 1:
            for folder in self.distinct:
                if not isinstance(folder.store, LocalStore):
                    folder.stop_retrying()

    def end(self, *, finished: bool) -> None:
        """On rank 0, after the last save."""
        if finished:
            self.note(ended=self._run.trainer.global_step)
        for folder in self.distinct:
            if finished:
                folder.hold()
            elif "stopped" in self._notes:  # The launcher may end this process as soon as another rank has exited.
                folder.write_notes()
        self._mirrors.end(finished=finished)

    def take_copy_error(self) -> Exception | None:
        error, self.copy_error = self.copy_error, None
        return error

    def _note_error(self, error: Exception) -> None:
        self.copy_error = self.copy_error or error

    def close(self, *, finished: bool) -> None:
        self.copier.close()
        for folder in self.distinct:
            folder.close(finished=finished)

    def _name_owners(self) -> None:
        claims = {
            saver: [(store, saver.options.kind, path) for path in saver.submodules]
            for saver, store in self.store_of.items()
        }
        claimed = Counter(claim for own in claims.values() for claim in own)
        for saver, own in claims.items():
            if any(claimed[claim] > 1 for claim in own):
                saver.share_folder()
        if len({(store, saver.owner, saver.submodules) for saver, store in self.store_of.items()}) < len(self.savers):
            raise ValueError("Two savers have the same folder and the same arguments. Remove one.")

    def _open_on_rank_zero(self, stores: list[Store]) -> tuple[bool, Line]:
        """Returns whether the folders are only read, and this launch's line."""
        state, finished = self._run.state, self._run.progress.finished
        folders = {
            each: Folder(each, state.id, number, self._verifier.verify_once, self._notes)
            for number, each in enumerate(stores)
        }
        self.of = {saver: folders[store] for saver, store in self.store_of.items()}
        self._mirrors.follow(self.distinct)
        read_only = finished and not state.interrupted
        places = self._read(read_only=True) if read_only else []
        if not read_only or self._mirrors.have_more():
            try:
                places, read_only = self._read(read_only=False), False
            except (OSError, RuntimeError):
                if not finished:
                    raise
                places, read_only = self._read(read_only=True), True  # Those who cannot write may read a job's results.
        state.note_order(max(each.highest_order for each in places))
        line = state.line if read_only else choose_line(self._run, self.distinct, places[len(self.distinct) :])
        for folder in self.distinct:
            folder.join(line, [each for each in self.distinct if each is not folder])
        if not read_only:
            warn_of_earlier_run(self._run, places)
            lasts = {
                each: self._last_name(each, each) for each in self.distinct if not self._has_stock_last(each.store)
            }
            self.last_in = {folder: last for folder, last in lasts.items() if last}
            repair(self._run, self.of, self._keeps_in, self.last_in.values())
            self._mirrors.start(self._keeps_in, self._last_in_or_beside)
        return read_only, line

    def _read(self, *, read_only: bool) -> list[Folder]:
        """Returns the folders, and the mirrors that answer."""
        for folder in self.distinct:
            (folder.look if read_only else folder.open)(self._verifier.damaged)
        return self.distinct + self._mirrors.read(self._verifier.damaged, read_only=read_only)

    def _last_name(self, home: Folder, place: Folder) -> LastName | None:
        """For a folder or its mirror."""
        savers = [saver for saver, own in self.of.items() if own is home and saver.save_last]
        if not savers:
            if place.is_open and any(each.saves_regularly for each in self.of) and place.store.is_pointer(LAST):
                place.store.remove(LAST)  # It would soon lead nowhere.
            return None
        link, copier = all(each.save_last == "link" for each in savers), self.copier if place is home else None
        return LastName(place, [each.owner for each in savers], link=link, copier=copier)

    def _last_in_or_beside(self, home: Folder, place: Folder) -> LastName | None:
        return self.last_in.get(home) if place is home else self._last_name(home, place)

    def _has_stock_last(self, store: Store) -> bool:
        stock = builtin_callbacks(self._run.trainer, "ModelCheckpoint")
        return any(
            each.save_last and each.dirpath and store_at(each.dirpath).identity == store.identity for each in stock
        )

    def _keeps_in(self, folder: Folder) -> dict[str, Keep]:
        return {owner: keep for saver, own in self.of.items() if own is folder for owner, keep in saver.keeps().items()}
