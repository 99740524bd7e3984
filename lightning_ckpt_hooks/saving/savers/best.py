"""The checkpoints with the best scores."""

from collections.abc import Iterable
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep, KeepBest
from lightning_ckpt_hooks.directory.series import Kind
from lightning_ckpt_hooks.formats.metadata import Measure
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.saved_files import SavedFiles, View
from lightning_ckpt_hooks.saving.savers.base import Saver, SaverOptions
from lightning_ckpt_hooks.saving.savers.judge import ScoreJudge


class BestSaver(Saver):
    commit_order = 1

    def __init__(
        self, run: Run, options: SaverOptions, files: SavedFiles, *, keep: KeepBest, template: Template
    ) -> None:
        super().__init__(options)
        self._files, self._template, self._judge = files, template, ScoreJudge(run, keep)
        self.files = files
        self.monitor = self._monitor = keep.monitor
        self.names_metrics = bool(template.metrics)
        self._lost: list[Any] | None = None
        """The best score whose file has vanished with the folder, and its measure."""
        files.forget_files()
        run.keep(f"lost {options.kind}", Part(lambda: self._lost, self._restore_lost))
        if run.is_global_zero:
            run.on(Event.TRAIN_DONE, self._name_the_best, Order.SAVE)

    def keeps(self) -> dict[str, Keep]:
        return {self.owner: self._judge.keep}

    def is_due(self, at: SavePoint) -> bool:
        return self._judge.candidate is not None

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        assert self._judge.candidate is not None
        score, earned_by = self._judge.candidate
        again = folder.series(self.owner, self._judge.measure_in(folder, self.owner)).at(at.step)
        if any((each.epoch, each.score) == (at.epoch, score) and folder.exists(each) for each in again):
            return []  # A resumed run has come by the same point again.
        if not (outlook := self._judge.outlook(folder, self.owner)):
            return []
        stem = self._template.render(at.epoch, at.step, {**at.values, self._monitor.name: score})
        return [SaveRequest(self.owner, f"{stem}.ckpt", score, earned_by, outlook=outlook)]

    def clear_due(self, at: SavePoint) -> None:
        self._judge.restart()

    def unserved(self) -> dict[str, Any]:
        return {"candidate": self._judge.stored()} if self._judge.candidate else {}

    def restore_due(self, unserved: dict[str, Any]) -> None:
        self._judge.restart(unserved["candidate"])

    def expect(self, request: SaveRequest) -> None:
        assert request.score is not None and request.outlook is not None
        best = self._better(request.outlook.best, request.outlook.lost, self._lost_by(request.outlook.measure))
        self._files.expect(newest=request.score, best=best)
        self._judge.expect(request.outlook)

    def view(self, folder: Folder, changed: Iterable[str]) -> View:
        kind = Kind(self.owner, self._judge.measure_in(folder, self.owner))
        series, best = folder.series(self.owner, kind.measure), None
        if kind.measure != self._files.view.measure:
            changed = folder.entries.keys() | set(changed)
        entries = {name: folder.index.by_name.get(name) for name in sorted(changed)}
        for entry in series.by_rank:  # Skip better files that were deleted by hand.
            best = entries[entry.name] = entry if folder.exists(entry) else None
            if best:
                break
        files = {name: (folder.path(e), e.score) if e and Kind.of(e) == kind else None for name, e in entries.items()}
        lost = self._better(folder.lost_score(kind), self._lost_by(kind.measure))
        view = View(files, measure=kind.measure, best_score=self._better(best and best.score, lost), lost_score=lost)
        if best is None:
            return view
        return view._replace(
            best_path=folder.path(best),
            best_epoch=best.epoch,
            worst_path=folder.path(series.by_rank[-1]),
            newest_score=series.by_age[-1].score,
            newest_step=series.by_age[-1].step,
        )

    def _better(self, *scores: Any) -> Any:
        return max(
            (each for each in scores if each is not None), key=lambda each: self._monitor.gain(each, 0), default=None
        )

    def _lost_by(self, measure: Measure) -> float | None:
        return self._lost[0] if self._lost and Measure(*self._lost[1:]) == measure else None

    def _restore_lost(self, stored: list[Any] | None) -> None:
        self._lost = stored

    def show(self, view: View | None) -> None:
        assert view is not None
        self._files.show(view)
        self._judge.expect(None)
        if view.lost_score is not None and view.measure:
            self._lost = [view.lost_score, *view.measure]

    def _name_the_best(self) -> None:
        best, score = self._files.view, self._files.best_score
        if score is not None and score != (kept := self._files.scores.get(best.best_path)):
            other = f" The best that is left has {kept:.6g}: {best.best_path}" if kept is not None else ""
            log.info(f"Best {self._monitor.name}: {score:.6g}, whose file has vanished with the folder.{other}")
        elif score is not None:
            log.info(f"Best {self._monitor.name}: {score:.6g} at epoch {best.best_epoch}, in {best.best_path}")
