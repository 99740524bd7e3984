"""The checkpoints with the best scores."""

from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.retention import CHECKED
from lightning_ckpt_hooks.policy.scores import Candidate, Monitor, Observation
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import SavedFiles, Saver, SaverOptions
from lightning_ckpt_hooks.saving.validated.keeper import WeightKeeper


class _View(NamedTuple):
    changed_scores: dict[str, float | None]
    """None stands for a file that is no longer there."""
    best_path: str
    best_epoch: int | None
    newest_score: float | None


class BestSaver(Saver):
    commit_order = 1

    def __init__(
        self,
        run: Run,
        options: SaverOptions,
        files: SavedFiles,
        *,
        monitor: Monitor,
        top_k: int,
        template: Template,
    ) -> None:
        super().__init__(options)
        self._files, self._monitor, self._top_k = files, monitor, top_k
        self._template = template
        self.names_metrics = bool(template.metrics)
        self._candidate: Candidate | None = None
        files.scores = {}  # Opening the folder gives them all.
        run.use(GlobalMetrics).watch(self._observe)
        run.use(WeightKeeper)
        if run.is_global_zero:
            run.on(Event.TRAIN_DONE, self._name_the_best, Order.SAVE)

    def _observe(self, seen: Observation) -> None:
        self._candidate = self._monitor.nominate(seen, self._candidate)

    def is_due(self, at: SavePoint) -> bool:
        return self._candidate is not None

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        assert self._candidate is not None
        score, earned_by = self._candidate
        owned = folder.owned(self.owner)
        ranked = owned.sorted_by(self._monitor.rank)
        if any(each.score == score and folder.exists(each) for each in owned.at(at.epoch, at.step)):
            return []  # A resumed run has come by the same point again.
        gone = [] if self._top_k == -1 else [each for each in ranked[:CHECKED] if not folder.exists(each)]
        kept = [each for each in ranked[:CHECKED] if each not in gone] + ranked[CHECKED:] if gone else ranked
        losers = self._monitor.displaced(score, kept, self._top_k)
        if losers is None:
            return []
        stem = self._template.render(at.epoch, at.step, {**at.values, self._monitor.name: score})
        return [SaveRequest(self.owner, stem, ".ckpt", losers + gone, self._monitor, score, earned_by)]

    def served(self, at: SavePoint) -> None:
        self._candidate = None

    def unserved(self) -> dict[str, Any]:
        return {"candidate": list(self._candidate)} if self._candidate else {}

    def take_up(self, unserved: dict[str, Any]) -> None:
        self._candidate = Candidate(*unserved["candidate"])

    def inspect(self, folder: Folder) -> None:
        # A damaged file must not set the bar, or push a whole one out.
        any(map(folder.holds, folder.owned(self.owner).sorted_by(self._monitor.rank).copy()))

    def surplus(self, folder: Folder) -> list[FileMetadata]:
        return [] if self._top_k <= 0 else folder.owned(self.owner).sorted_by(self._monitor.rank)[self._top_k :]

    def view(self, folder: Folder) -> _View:
        owned, best = folder.owned(self.owner), None
        scores = {name: owned.by_name[name].score if name in owned.by_name else None for name in owned.changed}
        for entry in owned.sorted_by(self._monitor.rank):
            if folder.exists(entry):
                best, scores[entry.name] = entry, entry.score
                break
            scores[entry.name] = None
        by_path = {folder.path(owned.by_name.get(name, FileMetadata(name))): scores[name] for name in sorted(scores)}
        if folder.mirror:  # A file that is gone may have been there.
            by_path |= {folder.mirror.path(name): None for name in scores if scores[name] is None}
        return _View(
            by_path,
            folder.path(best) if best else "",
            best.epoch if best else None,
            owned.newest.score if owned.newest else None,
        )

    def show(self, view: _View) -> None:
        files = self._files
        files.best_path, files.best_epoch, files.newest_score = view.best_path, view.best_epoch, view.newest_score
        for path, score in view.changed_scores.items():
            if score is None:
                files.scores.pop(path, None)
            else:
                files.scores[path] = score

    def _name_the_best(self) -> None:
        path, epoch = self._files.best_path, self._files.best_epoch
        if path:
            log.info(f"Best {self._monitor.name}: {self._files.scores[path]:.6g} at epoch {epoch}, in {path}")
