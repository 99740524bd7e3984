"""The checkpoints with the best scores."""

from collections.abc import Iterable
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep, KeepBest
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.run.run import Run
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
        files.forget_files()
        if run.is_global_zero:
            run.on(Event.TRAIN_DONE, self._name_the_best, Order.SAVE)

    def keeps(self) -> dict[str, Keep]:
        return {self.owner: self._judge.keep}

    def is_due(self, at: SavePoint) -> bool:
        return self._judge.candidate is not None

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        assert self._judge.candidate is not None
        score, earned_by = self._judge.candidate
        if any(each.score == score and folder.exists(each) for each in folder.series(self.owner).at(at.epoch, at.step)):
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
        self._files.expect(newest=request.score, best=request.outlook.best)
        self._judge.expect(request.outlook)

    def view(self, folder: Folder, changed: Iterable[str]) -> View:
        series, best = folder.series(self.owner), None
        entries = {name: folder.counted(name) for name in sorted(changed)}
        for entry in series.by_rank:  # Skip better files that were deleted by hand.
            best = entries[entry.name] = entry if folder.exists(entry) else None
            if best:
                break
        own = {name: e if e and e.owner == self.owner else None for name, e in entries.items()}
        files = {name: (folder.path(e), e.score) if e else None for name, e in own.items()}
        newest_score = series.newest.score if series.newest else None
        if best is None:
            return View(files, newest_score=newest_score)
        return View(files, folder.path(best), best.epoch, folder.path(series.by_rank[-1]), newest_score=newest_score)

    def show(self, view: View | None) -> None:
        assert view is not None
        self._files.show(view)
        self._judge.expect(None)

    def _name_the_best(self) -> None:
        best, score = self._files.view, self._files.best_score
        if score is not None:
            log.info(f"Best {self._monitor.name}: {score:.6g} at epoch {best.best_epoch}, in {best.best_path}")
