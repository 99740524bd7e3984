import json
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.callbacks.exact_validation import bring_exact_validation
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.messages import show, warn
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.scores import Monitor, Observation
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class BestStatsTracker(RunCallback):
    """Remember the best and the latest value of a metric, and print both as JSON at the end.

    `best` and `latest` are dicts with "epoch", "step", the monitor and the `also` metrics, or None.

    >>> tracker = BestStatsTracker(monitor="val/acc", mode="max", also=["val/loss"])

    Args:
        monitor: The name of a logged value.
        mode: "max" or "min".
        also: Other logged values to keep from the same moment.
        path: A file or URL to write the JSON to as well. It is replaced if it exists.
    """

    _spawn_results = ("best", "latest")
    _reported = False

    _of_a_run = ("_reported",)

    def __init__(
        self, *, monitor: str, mode: str, also: str | Sequence[str] = (), path: str | os.PathLike[str] | None = None
    ) -> None:
        self._monitor = Monitor(monitor, mode)
        self._also = arguments.texts("also", also)
        self._path = None if path is None else arguments.location("path", path)
        self.best: dict[str, Any] | None = None
        self.latest: dict[str, Any] | None = None
        self._wrap_classes()

    def _arguments(self) -> dict[str, Any]:
        return {"monitor": self._monitor.name, "mode": self._monitor.mode, "also": self._also, "path": self._path}

    def _attach(self, run: Run) -> None:
        bring_exact_validation(run)
        if not run.is_fit:
            return
        if run.is_first_fit:
            self._restore(None)
        metrics = run.use(GlobalMetrics)
        metrics.add_monitor(self, self._monitor)
        metrics.watch(partial(self._observe, metrics))
        run.keep(f"tracker {self._monitor.mode} {self._monitor.name}", Part(self._capture, self._restore))
        run.on(Event.RESTORED, partial(self._start, run), Order.SAVE)
        run.on(Event.TRAIN_END, partial(self._end, run, metrics))
        run.on(Event.FIT_LOOP_DONE, partial(self._end_finished_job, run), Order.EXIT)

    def _capture(self) -> dict[str, Any]:
        return {"best": self.best, "latest": self.latest}

    def _restore(self, state: dict[str, Any] | None) -> None:
        self.best, self.latest = (state["best"], state["latest"]) if state else (None, None)

    def _start(self, run: Run) -> None:
        self._reported = False
        if self._path and run.writes and not run.progress.finished:
            run.ranks.on_rank_zero(lambda: self._write(None))

    def _observe(self, metrics: GlobalMetrics, seen: Observation) -> None:
        name = self._monitor.name
        if (score := self._monitor.fresh(seen)) is not None:
            also = {each: metrics.latest.get(each) for each in self._also}
            self.latest = {"epoch": seen.epoch, "step": seen.step, **also, name: score}
            if self._monitor.beats(score, self.best[name] if self.best else None):
                self.best = dict(self.latest)
        for stats in self.best, self.latest:
            # A training metric is known only at the epoch's end, after the validation of the same step.
            if stats and seen.kind == "epoch" and stats["step"] == seen.step:
                stats.update({each: metrics.latest.get(each) for each in self._also if each != name})

    def _end(self, run: Run, metrics: GlobalMetrics) -> None:
        for name in self._also:
            if (problem := metrics.check.problem("BestStatsTracker also", name)) and run.is_global_zero:
                warn(problem)
        self._report(run, write=run.writes)

    def _end_finished_job(self, run: Run) -> None:
        if run.progress.finished and not self._reported:
            self._report(run, write=run.state.interrupted)

    def _report(self, run: Run, *, write: bool) -> None:
        self._reported = True
        stats = {"best": _valid_json(self.best), "latest": _valid_json(self.latest)}
        line = json.dumps({"monitor": self._monitor.name, "mode": self._monitor.mode, **stats})
        if run.is_global_zero:
            show(line)
        if self._path and write:
            run.ranks.on_rank_zero(lambda: self._write(line))

    def _write(self, line: str | None) -> None:
        """Without a line, only find out whether the folder can be written to."""
        store, name = split(str(self._path))
        try:
            if line is None:
                retrying(store, partial(store.write, f".{name}.probe", lambda stream: None))
                store.remove(f".{name}.probe")
            else:
                retrying(store, partial(store.write, name, lambda stream: stream.write(f"{line}\n".encode())))
        except OSError as error:
            raise with_context(error, f"Cannot write {self._path}") from error


def _valid_json(stats: dict[str, Any] | None) -> dict[str, Any] | None:
    """JSON has no NaN or infinity."""
    return stats and {
        key: value if value is not None and math.isfinite(value) else None for key, value in stats.items()
    }
