import math
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.callbacks.exact_validation import bring_exact_validation
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.scores import Monitor, Observation, Patience
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class EarlyStopper(RunCallback):
    """Stop training when a metric, taken over all ranks, has stopped improving.

    Patience that runs out during `min_epochs` is forgotten if the metric recovers.

    >>> stopper = EarlyStopper(monitor="val/loss", mode="min", patience=5)

    Args:
        monitor: The name of a logged value.
        mode: "max" or "min".
        patience: Stop after this many checks in a row without a gain. 0 acts as 1.
        min_delta: By how much a value must beat the best so far to be a gain.
        baseline: A gain must also beat this value.
        check_finite: Stop at a value that is NaN or infinite. Otherwise it only counts as no gain.
    """

    def __init__(
        self,
        *,
        monitor: str,
        mode: str,
        patience: int = 3,
        min_delta: float = 0.0,
        baseline: float | None = None,
        check_finite: bool = False,
    ) -> None:
        self._monitor = Monitor(monitor, mode, min_delta)
        baseline = None if baseline is None else arguments.number("baseline", baseline)
        self._patience = Patience(self._monitor, arguments.count("patience", patience), baseline)
        self._check_finite = arguments.flag("check_finite", check_finite)
        self._not_finite: float | None = None

    def _arguments(self) -> dict[str, Any]:
        return {
            "monitor": self._monitor.name,
            "mode": self._monitor.mode,
            "patience": self._patience.limit,
            "min_delta": float(self._monitor.min_delta),
            "baseline": self._patience.baseline,
            "check_finite": self._check_finite,
        }

    def _attach(self, run: Run) -> None:
        bring_exact_validation(run)
        if not run.is_fit:
            return
        if run.is_first_fit:
            self._restore(None)
        metrics = run.use(GlobalMetrics)
        metrics.add_monitor(self, self._monitor)
        metrics.watch(partial(self._observe, run))
        run.keep(f"stopper {self._monitor.mode} {self._monitor.name}", Part(self._capture, self._restore))
        run.on(Event.RESTORED, partial(self._stop_if_spent, run), Order.MEASURE)

    def _capture(self) -> dict[str, Any]:
        return {"best": self._patience.best, "wait": self._patience.wait, "not_finite": self._not_finite}

    def _restore(self, state: dict[str, Any] | None) -> None:
        state = state or {"best": None, "wait": 0, "not_finite": None}
        self._patience.go_on_from(state["best"], state["wait"])
        self._not_finite = state["not_finite"]

    def _observe(self, run: Run, seen: Observation) -> None:
        if (score := self._monitor.fresh(seen)) is not None:
            self._patience.check(score)
            if self._check_finite and not math.isfinite(score):
                self._not_finite = score
        if seen.kind != "batch":
            self._stop_if_spent(run)

    def _stop_if_spent(self, run: Run) -> None:
        # Lightning never takes `should_stop` back, so it is set only when `min_epochs` lets it act.
        if (reason := self._reason_to_stop()) and run.progress.can_stop and not run.trainer.should_stop:
            run.trainer.should_stop = True
            if run.is_global_zero:
                log.info(f"Stopping early: {self._monitor.name} {reason}.")

    def _reason_to_stop(self) -> str | None:
        patience = self._patience
        if self._check_finite and self._not_finite is not None:
            return f"was {self._not_finite}"
        best = "no finite value" if patience.best is None else f"best {patience.best:.6g}"
        bar = "" if patience.baseline is None else f", baseline {patience.baseline:.6g}"
        return f"made no gain in {patience.wait} checks ({best}{bar})" if patience.spent else None
