import math
import time
from collections.abc import Mapping
from datetime import timedelta

from lightning_ckpt_hooks.bridge.base import OnRequest
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.bridge.window import WithWindow, learning_rates
from lightning_ckpt_hooks.messages import show
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every, Moment


class LogPrinter(OnRequest, WithWindow):
    """Print plain lines of progress, for batch jobs whose output goes to a file.

    >>> printer = LogPrinter(every_n_train_steps=100)

    Args:
        every_n_train_steps: How often to print the means since the last line. 0 leaves only the lines
            after each validation and epoch.
    """

    def __init__(self, *, every_n_train_steps: int = 50) -> None:
        self._every = Every(steps=arguments.count("every_n_train_steps", every_n_train_steps))

    def _begin(self, fit: Fit) -> None:
        super()._begin(fit)
        self._since = time.monotonic(), fit.trainer.global_step
        self._epoch_start = time.monotonic()
        self._start = time.monotonic(), fit.position.batches_done

    def _on(self, fit: Fit, moment: Moment) -> None:
        if moment.kind == "batch" and (self._take_request(moment) | self._every.due(moment)):
            means, (then, step_then) = self._take_means(), self._since
            self._since = time.monotonic(), moment.step
            step_time = (self._since[0] - then) / max(moment.step - step_then, 1)
            times = f"{step_time:.3g} s/step", self._time_left(fit)
            self._print(fit, moment, _figures(means), _figures(learning_rates(fit.trainer)), *times)
        elif moment.kind == "validation":
            self._print(fit, moment, "validation", _figures(moment.values))
        elif moment.kind == "epoch":
            then, self._epoch_start = self._epoch_start, time.monotonic()
            self._print(fit, moment, "end of epoch", _figures(moment.values), f"{self._epoch_start - then:.1f} s")

    def _time_left(self, fit: Fit) -> str:
        (then, done_then), left = self._start, fit.position.batches_left
        pace = (time.monotonic() - then) / max(fit.position.batches_done - done_then, 1)
        return "time left unknown" if math.isinf(left) else f"{timedelta(seconds=round(pace * left))} left"

    def _print(self, fit: Fit, moment: Moment, *fields: str) -> None:
        if fit.ranks.is_global_zero:
            total = fit.position.total_epochs
            epoch = f"epoch {moment.epoch}" + (f"/{total}" if total else "")
            show(" | ".join(filter(None, (epoch, f"step {moment.step}", *fields))))


def _figures(values: Mapping[str, float]) -> str:
    # A value that is logged for steps and epochs has two names, and is shown once.
    shown = (name for name in values if not (name.endswith("_epoch") and name.removesuffix("_epoch") in values))
    return " ".join(f"{name}={values[name]:.5g}" for name in shown)
