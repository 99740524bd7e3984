import math
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.messages import show
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.metrics.window import Window, learning_rates
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.policy.scores import Observation
from lightning_ckpt_hooks.run import estimates
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.flags import Request
from lightning_ckpt_hooks.run.run import Run


class LogPrinter(RunCallback):
    """Print plain lines of progress, for batch jobs whose output goes to a file.

    >>> printer = LogPrinter(every_n_train_steps=100)

    Args:
        every_n_train_steps: How often to print the means since the last line. 0 leaves only the lines
            after each validation and epoch.
    """

    _of_a_run = "_since", "_epoch_start", "_start"

    def __init__(self, *, every_n_train_steps: int = 50) -> None:
        self._every = Every(steps=arguments.count("every_n_train_steps", every_n_train_steps))
        self._request = Request()

    def request(self) -> None:
        """Print at the next optimizer step. Call it on any one rank, from any thread."""
        self._request.make()

    def _arguments(self) -> dict[str, Any]:
        return {"every_n_train_steps": self._every.steps}

    def _attach(self, run: Run) -> None:
        if not run.is_fit:
            return
        window, is_requested = Window(run, type(self).__name__), self._request.grants(run)
        run.use(GlobalMetrics).watch(partial(self._observe, run, window, is_requested))
        run.on(Event.RESTORED, partial(self._start_clocks, run))

    def _start_clocks(self, run: Run) -> None:
        self._since = time.monotonic(), run.trainer.global_step
        self._epoch_start = time.monotonic()
        self._start = time.monotonic(), run.progress.batches_done

    def _observe(self, run: Run, window: Window, is_requested: Callable[[], bool], seen: Observation) -> None:
        if seen.kind == "validation":
            self._print(run, seen, "validation", _figures(seen.values))
        elif seen.kind == "epoch":
            then, self._epoch_start = self._epoch_start, time.monotonic()
            self._print(run, seen, "end of epoch", _figures(seen.values), f"{self._epoch_start - then:.1f} s")
        elif seen.kind == "batch" and self._is_due(seen, is_requested):
            self._print_means(run, window, seen)

    def _is_due(self, seen: Observation, is_requested: Callable[[], bool]) -> bool:
        requested = seen.step != seen.previous_step and is_requested()
        return requested or self._every.due_between(seen.previous_step, seen.step)

    def _print_means(self, run: Run, window: Window, seen: Observation) -> None:
        means, (then, step_then) = window.take(), self._since
        self._since = time.monotonic(), seen.step
        step_time = (self._since[0] - then) / max(seen.step - step_then, 1)
        times = f"{step_time:.3g} s/step", self._time_left(run)
        self._print(run, seen, _figures(means), _figures(learning_rates(run.trainer)), *times)

    def _time_left(self, run: Run) -> str:
        (then, done_then), left = self._start, estimates.batches_left(run)
        pace = (time.monotonic() - then) / max(run.progress.batches_done - done_then, 1)
        return "time left unknown" if math.isinf(left) else f"{timedelta(seconds=round(pace * left))} left"

    def _print(self, run: Run, seen: Observation, *fields: str) -> None:
        if run.is_global_zero:
            total = estimates.total_epochs(run)
            epoch = f"epoch {seen.epoch}" + (f"/{total}" if total else "")
            show(" | ".join(filter(None, (epoch, f"step {seen.step}", *fields))))


def _figures(values: Mapping[str, float]) -> str:
    # A value that is logged for steps and epochs has two names, and is shown once.
    shown = (name for name in values if not (name.endswith("_epoch") and name.removesuffix("_epoch") in values))
    return " ".join(f"{name}={values[name]:.5g}" for name in shown)
