"""The state dicts of submodules: by epoch, the best, and the final one."""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.series import Series
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy.naming import safe
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.policy.scores import Candidate, Monitor, Observation
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver, SaverOptions
from lightning_ckpt_hooks.saving.validated.keeper import WeightKeeper


class ExportSaver(Saver):
    def __init__(
        self,
        run: Run,
        options: SaverOptions,
        *,
        submodules: tuple[str, ...],
        suffix: str,
        every: Every,
        retention: Retention,
        final: bool,
        monitor: Monitor | None,
    ) -> None:
        super().__init__(options)
        self.submodules, self._suffix = submodules, suffix
        self._every, self._retention, self._final, self._monitor = every, retention, final, monitor
        self._best_series = f"best {monitor.mode} {monitor.name}" if monitor else "best"
        self._position = run.use(Position)
        self._epoch_due = self._final_done = False
        self._candidate: Candidate | None = None
        run.on(Event.EPOCH_DONE, self._end_epoch)
        if monitor:
            run.use(GlobalMetrics).watch(partial(self._observe, monitor))
            run.use(WeightKeeper)

    def _end_epoch(self) -> None:
        self._epoch_due |= self._position.epoch_is_due(self._every)

    def _observe(self, monitor: Monitor, seen: Observation) -> None:
        self._candidate = monitor.nominate(seen, self._candidate)

    def _final_due(self, at: SavePoint) -> bool:
        return self._final and at.final and (at.weights_changed or not self._final_done)

    def is_due(self, at: SavePoint) -> bool:
        return self._epoch_due or self._candidate is not None or self._final_due(at)

    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        return [request for path in self.submodules for request in self._requests_for(path, folder, at)]

    def _requests_for(self, path: str, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        def request(series: str, ending: str) -> tuple[SaveRequest, Series]:
            owner = f"{self.owner} {path} {series}"
            return SaveRequest(owner, safe(f"{path}-{ending}"), self._suffix, submodule=path), folder.owned(owner)

        requests = []
        if self._epoch_due:
            new, owned = request("epochs", f"epoch={at.epoch}")
            redone = owned.at(at.epoch)
            expired = self._retention.expired(owned.without(redone), folder.exists)
            requests.append(replace(new, obsolete=redone + expired, keep=self._retention.last))
        if self._monitor and self._candidate:
            score, earned_by = self._candidate
            new, owned = request(self._best_series, "best")
            ranked = owned.sorted_by(self._monitor.rank)
            if self._monitor.displaced(score, list(filter(folder.exists, ranked)), 1) is not None:
                requests.append(
                    replace(new, obsolete=ranked.copy(), monitor=self._monitor, score=score, earned_by=earned_by)
                )
        if self._final_due(at):
            new, owned = request("final", "final")
            requests.append(replace(new, obsolete=owned.by_age.copy(), keep=1))
        return requests

    def served(self, at: SavePoint) -> None:
        self._epoch_due, self._candidate, self._final_done = False, None, at.final

    def unserved(self) -> dict[str, Any]:
        epoch_due = self._epoch_due or (self._position.in_epoch_hooks and self._position.epoch_is_due(self._every))
        if not (epoch_due or self._candidate):
            return {}
        return {"epoch": epoch_due, "candidate": self._candidate and list(self._candidate)}

    def take_up(self, unserved: dict[str, Any]) -> None:
        self._epoch_due = unserved["epoch"]
        self._candidate = unserved["candidate"] and Candidate(*unserved["candidate"])

    def inspect(self, folder: Folder) -> None:
        for path in self.submodules:
            for entry in folder.owned(f"{self.owner} {path} {self._best_series}").by_age.copy():
                folder.holds(entry)

    def surplus(self, folder: Folder) -> list[FileMetadata]:
        """The best and the final export replace their forerunners under one name."""
        series = (folder.owned(f"{self.owner} {path} epochs") for path in self.submodules)
        return [each for owned in series for each in self._retention.expired(owned.by_age[:-1], folder.exists)]
