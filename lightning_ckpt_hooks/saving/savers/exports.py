"""The state dicts of submodules: by epoch, the best, and the final one."""

from dataclasses import replace
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep, KeepBest, KeepLatest
from lightning_ckpt_hooks.policy.naming import safe
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.saved_files import View
from lightning_ckpt_hooks.saving.savers.base import Saver, SaverOptions
from lightning_ckpt_hooks.saving.savers.judge import ScoreJudge


class ExportSaver(Saver):
    def __init__(
        self,
        run: Run,
        options: SaverOptions,
        *,
        submodules: tuple[str, ...],
        suffix: str,
        every: Every,
        keep_last: int | None,
        final: bool,
        monitor: Monitor | None,
    ) -> None:
        super().__init__(options)
        self.submodules, self.monitor = submodules, monitor
        self._suffix, self._every, self._final = suffix, every, final
        self._judge = ScoreJudge(run, KeepBest(monitor, top_k=1)) if monitor else None
        self._best = f"best {monitor.mode} {monitor.name}" if monitor else ""
        self._keeps: dict[str, Keep] = {"epochs": KeepLatest(keep_last, one_per_epoch=True), "final": KeepLatest(1)}
        if self._judge:
            self._keeps[self._best] = self._judge.keep
        self._position = run.use(Position)
        self._epoch_due = self._final_done = False
        run.on(Event.EPOCH_DONE, self._end_epoch)

    def _end_epoch(self) -> None:
        self._epoch_due |= self._position.epoch_is_due(self._every)

    def _final_due(self, at: SavePoint) -> bool:
        return self._final and at.final and (at.weights_changed or not self._final_done)

    def _owner_of(self, path: str, series: str) -> str:
        return f"{self.owner} {path} {series}"

    def keeps(self) -> dict[str, Keep]:
        return {self._owner_of(path, series): keep for path in self.submodules for series, keep in self._keeps.items()}

    def is_due(self, at: SavePoint) -> bool:
        return self._epoch_due or bool(self._judge and self._judge.candidate) or self._final_due(at)

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        requests, judge = [], self._judge
        for path in self.submodules:
            if self._epoch_due:
                requests.append(self._request(path, "epochs", f"epoch={at.epoch}"))
            if judge and judge.candidate and (outlook := judge.outlook(folder, self._owner_of(path, self._best))):
                score, earned_by = judge.candidate
                request = self._request(path, self._best, "best")
                requests.append(replace(request, score=score, earned_by=earned_by, outlook=outlook))
            if self._final_due(at):
                requests.append(self._request(path, "final", "final"))
        return requests

    def _request(self, path: str, series: str, ending: str) -> SaveRequest:
        return SaveRequest(self._owner_of(path, series), safe(f"{path}-{ending}") + self._suffix, submodule=path)

    def clear_due(self, at: SavePoint) -> None:
        self._epoch_due, self._final_done = False, at.final
        if self._judge:
            self._judge.restart()

    def unserved(self) -> dict[str, Any]:
        epoch_due = self._epoch_due or (self._position.in_epoch_hooks and self._position.epoch_is_due(self._every))
        candidate = self._judge and self._judge.stored()
        return {"epoch": epoch_due, "candidate": candidate} if epoch_due or candidate else {}

    def restore_due(self, unserved: dict[str, Any]) -> None:
        self._epoch_due = unserved["epoch"]
        if self._judge:
            self._judge.restart(unserved["candidate"])

    def expect(self, request: SaveRequest) -> None:
        if self._judge and request.outlook:
            self._judge.expect(request.outlook)

    def show(self, view: View | None) -> None:
        if self._judge:
            self._judge.expect(None)
