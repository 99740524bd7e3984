"""A run that Lightning's `EarlyStopping` has ended stays ended. By itself, it would train on at a relaunch."""

from typing import Any

import numpy as np

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.logging import Readers
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class StockStoppers:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._stoppers = {each.state_key: each for each in builtin_callbacks(run.trainer, "EarlyStopping")}
        # Record the user's settings now, since a resume overwrites `patience` with the file's.
        self._rules = {key: _rule_of(each) for key, each in self._stoppers.items()}
        self._fired: set[str] = set()
        self._stored: dict[str, dict[str, Any]] = {}
        if self._stoppers:
            run.keep("early stopping", Part(self._gather, self._load, capture_alone=self._capture))
            run.on(Event.RESTORED, self._stop_again, Order.MEASURE)
            # While `min_epochs` holds the run up, the metric may recover. Lightning stops all the same.
            for event in Event.BATCH_DONE, Event.EPOCH_DONE:
                run.on(event, self._look, Order.TRACK)

    def _look(self) -> None:
        if self._trainer.should_stop:
            values = Readers(self._trainer).callback_metrics
            self._fired.update(key for key, each in self._stoppers.items() if _fires(each, values.get(each.monitor)))

    def _capture(self) -> dict[str, dict[str, Any]]:
        self._look()
        return {key: self._rules[key] for key in sorted(self._fired)}

    def _gather(self) -> dict[str, dict[str, Any]]:
        """One rank's value is enough to stop all."""
        return {key: rule for own in self._run.ranks.gather(self._capture()) for key, rule in own.items()}

    def _load(self, stored: dict[str, dict[str, Any]] | None) -> None:
        self._stored = stored or {}

    def _stop_again(self) -> None:
        if self._run.state.source:
            for key, stopper in self._stoppers.items():
                rule, stored = self._rules[key], self._stored.get(key)
                if stored is None and _is_out_of_patience(stopper):  # The file is a stock one, or an earlier release's.
                    stored = {**rule, "patience": stopper.patience}
                if stored is None:
                    continue
                if rule["patience"] > stored["patience"] or {**stored, "patience": rule["patience"]} != rule:
                    stopper.patience = rule["patience"]
                    continue
                self._fired.add(key)
                self._trainer.should_stop = True
                if self._run.is_global_zero:
                    log.info(
                        f"EarlyStopping has ended this run, on {stopper.monitor!r}. Raise its `patience` to go on."
                    )


def _rule_of(stopper: Any) -> dict[str, Any]:
    numbers = {name: getattr(stopper, name) for name in ("min_delta", "stopping_threshold", "divergence_threshold")}
    rule = {name: None if value is None else float(value) for name, value in numbers.items()}
    return {**rule, "check_finite": bool(stopper.check_finite), "patience": np.asarray(stopper.patience).item()}


def _is_out_of_patience(stopper: Any) -> bool:
    return bool(stopper.wait_count >= max(stopper.patience, 1))


def _fires(stopper: Any, value: Any) -> bool:
    """Lightning 2.5 does not say why it has stopped."""
    if _is_out_of_patience(stopper):
        return True
    if value is None:
        return False
    is_better, goal, limit = stopper.monitor_op, stopper.stopping_threshold, stopper.divergence_threshold
    return bool(
        (stopper.check_finite and not value.isfinite())
        or (goal is not None and is_better(value, goal))
        or (limit is not None and is_better(-value, -limit))
    )
