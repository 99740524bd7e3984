from dataclasses import replace
from typing import Any

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Moment
from lightning_ckpt_hooks.policy.scores import Monitor, Patience


class EarlyStopper(Hook):
    """Stop training when a metric, taken over all ranks, has stopped improving.

    >>> stopper = EarlyStopper(monitor="val/loss", mode="min", patience=5)

    Args:
        monitor: The name of a logged value.
        mode: "max" or "min".
        patience: Stop after this many checks in a row without a gain. 0 acts as 1.
        min_delta: By how much a value must beat the best so far to be a gain.
        baseline: A gain must also beat this value.
    """

    _monitor: Monitor

    def __init__(
        self, *, monitor: str, mode: str, patience: int = 3, min_delta: float = 0.0, baseline: float | None = None
    ) -> None:
        self._monitor = Monitor(monitor, mode, min_delta)
        baseline = None if baseline is None else arguments.number("baseline", baseline)
        self._patience = Patience(self._monitor, arguments.count("patience", patience), baseline)

    @property
    def _kind(self) -> str:
        return f"stopper {self._monitor.mode} {self._monitor.name}"

    def _reset(self) -> None:
        self._patience = replace(self._patience, best=None, wait=0)

    def _state(self, fit: Fit) -> Any:
        return {"best": self._patience.best, "wait": self._patience.wait}

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        self._patience = replace(self._patience, **state or {})

    def _begin(self, fit: Fit) -> None:
        self._stop_if_spent(fit)

    def _on(self, fit: Fit, moment: Moment) -> None:
        if (score := self._monitor.fresh(moment)) is not None:
            self._patience.check(score)
        if moment.kind != "batch":
            self._stop_if_spent(fit)

    def _stop_if_spent(self, fit: Fit) -> None:
        # Lightning never takes `should_stop` back, so it is set only when `min_epochs` lets it act.
        patience = self._patience
        if patience.spent and fit.position.can_stop and not fit.trainer.should_stop:
            fit.trainer.should_stop = True
            if fit.ranks.is_global_zero:
                best = "no finite value" if patience.best is None else f"best {patience.best:.6g}"
                bar = "" if patience.baseline is None else f", baseline {patience.baseline:.6g}"
                log.info(f"Stopping early: {self._monitor.name} made no gain in {patience.wait} checks ({best}{bar}).")
