"""The one source of fresh values over all ranks, for every callback that monitors or prints them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.logging import Readers
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.metrics.direct import DirectValues
from lightning_ckpt_hooks.metrics.evaluation import EvaluationValues
from lightning_ckpt_hooks.metrics.monitor_check import MonitorCheck
from lightning_ckpt_hooks.metrics.recorder import scalars_in
from lightning_ckpt_hooks.metrics.training import EpochValues, TrainingValues
from lightning_ckpt_hooks.policy.scores import COUNTERS, Kind, Monitor, Observation
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class GlobalMetrics:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._readers = run, run.trainer, Readers(run.trainer)
        self._position = run.use(Position)
        self._training, self._epoch = run.use(TrainingValues), run.use(EpochValues)
        self._validation = run.use(EvaluationValues)
        self.latest: dict[str, float] = {}
        """The latest value of each metric that has been observed."""
        self.monitors: list[tuple[str, Monitor]] = []
        epoch_end_code = run.ranks.any(has_code_for(run.trainer, "on_train_epoch_end"))
        recorders = self._training.recorder, self._validation.recorder
        self.check = MonitorCheck(run.trainer, run.ranks, recorders, epoch_end_code)
        self.direct = DirectValues(run, recorders)
        self.epoch_unjudged = False
        """The hooks at an epoch's end have begun, and its values have yet to be observed."""
        self._observers: list[Callable[[Observation], None]] = []
        self._validated: set[str] = set()
        self._direct_names: set[str] = set()
        """The names that are assigned to `callback_metrics` directly, and at most logged as a placeholder."""
        self._reported: dict[str, float] = {}
        self._batches_at_start = 0
        run.state.set_metric_fields(Part(self._capture, self._restore))
        run.on(Event.RESTORED, self._start, Order.TRACK)
        run.on(Event.BATCH_END, self._end_batch, Order.MEASURE)
        run.on(Event.EVAL_HOOKS_DONE, lambda: self._validated.update(self._validation.values), Order.MEASURE)
        run.on(Event.VALIDATION_END, self._end_validation, Order.MEASURE)
        run.on(Event.VALIDATION_DONE, self._after_validation_hooks, Order.MEASURE)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._begin_epoch_end, Order.TRACK)
        # Before stock monitors, since their files need the new state of our callbacks.
        run.on(Event.BEFORE_MONITORS, self._end_epoch, Order.MEASURE)
        run.on(Event.EPOCH_HOOKS_DONE, self._end_epoch, Order.MEASURE)
        run.on(Event.TRAIN_END, self._warn_of_idle_monitors, Order.MEASURE)

    def watch(self, observer: Callable[[Observation], None]) -> None:
        self._observers.append(observer)

    def add_monitor(self, who: object, monitor: Monitor) -> None:
        """Check that the monitor's name gets logged, and make saves wait for a validation that it may judge."""
        self.monitors.append((type(who).__name__, monitor))

    def latest_with_steps(self) -> dict[str, float]:
        """In mid-epoch, with the values of the latest steps. This may cost a collective."""
        return {**self.latest, **self._step_values(this_batch=False)}

    def own_values(self) -> dict[str, float]:
        """This rank's `callback_metrics`, which `LearningRateMonitor` and others fill without `self.log`."""
        return scalars_in(self._readers.callback_metrics)

    def report(self, name: str, values: dict[str, float]) -> None:
        """Hand the global results of a callback's own evaluation to all monitors and loggers."""
        self.check.fulfil(name)
        device = self._trainer.strategy.root_device
        if device.type == "mps":  # It has no float64.
            device = torch.device("cpu")
        tensors = {key: torch.tensor(value, dtype=torch.float64, device=device) for key, value in values.items()}
        self._readers.show(tensors)
        self.direct.leave_out(tensors)
        step = self._run.progress.logging_step - self._position.in_epoch_hooks
        self._readers.log({"epoch": self._trainer.current_epoch, **tensors}, step)
        if self._position.in_epoch_hooks:
            self._reported.update(values)
        else:
            self._observe("evaluation", values)

    def resume_epoch_end(self, *, unjudged: bool) -> None:
        self.epoch_unjudged = unjudged

    def _capture(self) -> dict[str, Any]:
        return {"seen": sorted(self.check.seen), "validated": sorted(self._validated), "latest": dict(self.latest)}

    def _restore(self, fields: dict[str, Any]) -> None:
        self.check.see(fields["seen"])
        self._validated.update(fields["validated"])
        self.latest.update(fields["latest"])

    def _start(self) -> None:
        self._batches_at_start = self._run.progress.batches_done

    def _end_batch(self) -> None:
        if self._run.progress.batches_done > self._batches_at_start:  # A resume ends the old batch again.
            self.check.passed("batch")
        due = (each for _, each in self.monitors if each.every and self._position.step_is_due(each.every))
        self._observe("batch", self.direct.take(each.name for each in due))

    def _end_validation(self) -> None:
        self._observe("validation", {**self._take_direct(), **self._validation.values})

    def _after_validation_hooks(self) -> None:
        """A stock saver comes last in `on_validation_end`, and sees what the others have put in there."""
        self.check.passed("validation")
        if values := self._take_direct():
            self._observe("evaluation", values)
        self._require(self.monitors)

    def _take_direct(self) -> dict[str, float]:
        values = self.direct.take(each.name for _, each in self.monitors)
        self._direct_names.update(values)
        return values

    def _begin_epoch_end(self) -> None:
        self.epoch_unjudged = True

    def _end_epoch(self) -> None:
        if self.epoch_unjudged:
            reported, self._reported, self.epoch_unjudged = self._reported, {}, False
            self.latest.update(self._step_values(this_batch=False))
            direct = self._take_direct()
            assigned = self._direct_names - self.direct.not_direct
            logged = {name: each for name, each in self._epoch.values.items() if name not in assigned}
            self._observe("epoch", {**direct, **logged, **reported})

    def _observe(self, kind: Kind, values: dict[str, float]) -> None:
        trainer, step_values = self._trainer, partial(self._step_values, this_batch=kind == "batch")
        where = trainer.current_epoch, trainer.global_step, self._position.previous_step
        self.latest.update(values)
        self.check.see(values)
        counters = {
            name: float(value) for name, value in zip(COUNTERS, where, strict=False) if name not in self.check.seen
        }
        seen = Observation(kind, *where, values, step_values, self._unjudged(kind), counters)
        if kind == "epoch":
            self.check.passed(kind)
        if kind != "validation":  # Hooks at its end may yet put a value into `callback_metrics`.
            self._require([each for each in self.monitors if each[1].looks_at(seen)])
        for observer in self._observers:
            observer(seen)

    def _require(self, monitors: list[tuple[str, Monitor]]) -> None:
        if self._run.writes:
            for who, monitor in monitors:
                self.check.require(who, monitor.name)

    def _unjudged(self, kind: Kind) -> set[str]:
        """The names whose training values no monitor may use: those that validation logs, and partial epoch means."""
        if kind not in ("batch", "epoch"):
            return set()
        if kind == "epoch" and self._position.partial_epoch:
            return self._validated | self._training.recorder.names_over_batches()
        return self._validated

    def _step_values(self, *, this_batch: bool) -> dict[str, float]:
        values = self._training.step_values(this_batch=this_batch)
        self.check.see(values)
        return values

    def _warn_of_idle_monitors(self) -> None:
        for name, who in {monitor.name: who for who, monitor in reversed(self.monitors)}.items():
            if (problem := self.check.problem(who, name)) and self._run.is_global_zero and self._run.writes:
                warn(problem)
