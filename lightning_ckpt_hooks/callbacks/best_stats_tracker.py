import json
import math
import os
from collections.abc import Sequence
from typing import Any

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.messages import show, warn
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Moment
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.storage.folder import with_context
from lightning_ckpt_hooks.storage.stores.locate import split


class BestStatsTracker(Hook):
    """Remember the best and the latest value of a metric, and print both as JSON at the end.

    `best` and `latest` are dicts with "epoch", "step", the monitor and the `also` metrics, or None.

    >>> tracker = BestStatsTracker(monitor="val/acc", mode="max", also=["val/loss"])

    Args:
        monitor: The name of a logged value.
        mode: "max" or "min".
        also: Other logged values to keep from the same moment.
        path: A file or URL to write the JSON to as well. It is replaced if it exists.
    """

    _monitor: Monitor
    _results = ("best", "latest")

    def __init__(
        self, *, monitor: str, mode: str, also: str | Sequence[str] = (), path: str | os.PathLike[str] | None = None
    ) -> None:
        self._monitor = Monitor(monitor, mode)
        self._also = arguments.texts("also", also)
        self._path = None if path is None else arguments.location("path", path)
        self._reset()

    @property
    def _kind(self) -> str:
        return f"tracker {self._monitor.mode} {self._monitor.name}"

    def _reset(self) -> None:
        self.best: dict[str, Any] | None = None
        self.latest: dict[str, Any] | None = None

    def _state(self, fit: Fit) -> Any:
        return {"best": self.best, "latest": self.latest}

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        if state:
            self.best, self.latest = state["best"], state["latest"]

    def _begin(self, fit: Fit) -> None:
        if fit.position.finished:
            self._report(fit, write=False)
        elif self._path and fit.writes:
            fit.ranks.on_rank_zero(lambda: self._write(None))

    def _on(self, fit: Fit, moment: Moment) -> None:
        name = self._monitor.name
        if (score := self._monitor.fresh(moment)) is not None:
            also = {each: fit.latest.get(each) for each in self._also}
            self.latest = {"epoch": moment.epoch, "step": moment.step, **also, name: score}
            if self._monitor.beats(score, self.best[name] if self.best else None):
                self.best = dict(self.latest)
        for stats in self.best, self.latest:
            # A training metric is known only at the epoch's end, after the validation of the same step.
            if stats and moment.kind == "epoch" and stats["step"] == moment.step:
                stats.update({each: fit.latest.get(each) for each in self._also if each != name})

    def _end(self, fit: Fit) -> None:
        for name in self._also:
            if (problem := fit.spelling.problem("BestStatsTracker also", name)) and fit.ranks.is_global_zero:
                warn(problem)
        self._report(fit, write=fit.writes)

    def _report(self, fit: Fit, *, write: bool) -> None:
        stats = {"best": _valid_json(self.best), "latest": _valid_json(self.latest)}
        line = json.dumps({"monitor": self._monitor.name, "mode": self._monitor.mode, **stats})
        if fit.ranks.is_global_zero:
            show(line)
        if self._path and write:
            fit.ranks.on_rank_zero(lambda: self._write(line))

    def _write(self, line: str | None) -> None:
        """Without a line, only find out whether the folder can be written to."""
        store, name = split(str(self._path))
        try:
            if line is None:
                store.write(f".{name}.probe", lambda stream: None)
                store.remove(f".{name}.probe")
            else:
                store.write(name, lambda stream: stream.write(f"{line}\n".encode()))
        except OSError as error:
            raise with_context(error, f"Cannot write {self._path}") from error


def _valid_json(stats: dict[str, Any] | None) -> dict[str, Any] | None:
    """JSON has no NaN or infinity."""
    return stats and {
        key: value if value is not None and math.isfinite(value) else None for key, value in stats.items()
    }
