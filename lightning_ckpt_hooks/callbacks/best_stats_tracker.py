import json
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.callbacks.exact_validation import bring_exact_validation
from lightning_ckpt_hooks.directory.measures import alike
from lightning_ckpt_hooks.formats.metadata import WHOLE, Measure
from lightning_ckpt_hooks.messages import show, warn
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.metrics.measure import Measures
from lightning_ckpt_hooks.metrics.report_file import ReportFile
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
        path: A file or URL to write the JSON to as well. If another run has written there, this one gets `-v1`.
    """

    _spawn_results = ("best", "latest", "_reports", "_measure", "_apart")
    _reported = _has_measured = False
    _of_a_run = ("_reported", "_has_measured")

    def __init__(
        self, *, monitor: str, mode: str, also: str | Sequence[str] = (), path: str | os.PathLike[str] | None = None
    ) -> None:
        self._monitor = Monitor(monitor, mode)
        self._also = arguments.texts("also", also)
        self._path = None if path is None else arguments.location("path", path)
        self.best: dict[str, Any] | None = None
        self.latest: dict[str, Any] | None = None
        self._reports: list[str] = []
        """The lines that this run has written to `path`, or may have. A file with any other content is not its own."""
        self._measure: Measure | None = None
        self._apart: list[Any] = []
        """For each other way in which the run has measured its scores: that measure, the best, and its lines."""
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
        metrics.watch(partial(self._note_measure, run.use(Measures)))
        metrics.watch(partial(self._observe, metrics))
        run.keep(f"tracker {self._monitor.mode} {self._monitor.name}", Part(self._capture, self._restore))
        run.on(Event.RESTORED, partial(self._start, run), Order.SAVE)
        run.on(Event.TRAIN_END, partial(self._end, run, metrics))
        run.on(Event.FIT_LOOP_DONE, partial(self._end_finished_job, run), Order.EXIT)

    def _capture(self) -> dict[str, Any]:
        own = {"reports": list(self._reports), "measure": self._measure and list(self._measure), "apart": self._apart}
        return {"best": self.best, "latest": self.latest, **own}

    def _restore(self, state: dict[str, Any] | None) -> None:
        self.best, self.latest = (state["best"], state["latest"]) if state else (None, None)
        self._reports, self._apart = (state["reports"], state["apart"]) if state else ([], [])
        self._measure = Measure(*state["measure"]) if state and state["measure"] else None

    def _start(self, run: Run) -> None:
        self._reported = self._has_measured = False
        if self._path and run.writes:
            # A launch that ended at the loaded step has written this line after its last checkpoint.
            lines = [self._line(), *self._reports] if run.trainer.global_step else []
            self._reports = run.ranks.on_rank_zero(partial(ReportFile(self._path).find, lines))
            if not run.progress.finished:
                run.ranks.on_rank_zero(ReportFile(self._path).require_writable)

    def _note_measure(self, measures: Measures, seen: Observation) -> None:
        """A launch's first score tells which of the run's bests it competes with."""
        if self._has_measured or self._monitor.fresh(seen) is None:
            return
        self._has_measured, now = True, self._measure or WHOLE
        known: dict[Measure, Any] = {Measure(*each[0]): each for each in self._apart}
        known[now] = [list(now), self.best, self._reports]
        self._measure = alike(measures.of(self._monitor.name, seen), known)
        _, self.best, self._reports = known.pop(self._measure, (None, None, []))
        self._apart = [each for each in known.values() if each[1]]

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

    def _line(self) -> str:
        stats = {"best": _valid_json(self.best), "latest": _valid_json(self.latest)}
        return json.dumps({"monitor": self._monitor.name, "mode": self._monitor.mode, **stats})

    def _report(self, run: Run, *, write: bool) -> None:
        self._reported, line = True, self._line()
        if run.is_global_zero:
            show(line)
        if self._path and write:
            run.ranks.on_rank_zero(partial(ReportFile(self._path).write, line, self._reports))
            self._reports = [line]


def _valid_json(stats: dict[str, Any] | None) -> dict[str, Any] | None:
    """JSON has no NaN or infinity."""
    return stats and {
        key: value if value is not None and math.isfinite(value) else None for key, value in stats.items()
    }
