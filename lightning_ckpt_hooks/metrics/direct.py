"""Values that are put straight into `trainer.callback_metrics`, and never pass through `self.log`."""

import numbers
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.logging import Readers
from lightning_ckpt_hooks.metrics.recorder import LogRecorder, as_logged, is_scalar
from lightning_ckpt_hooks.run.run import Run


class DirectValues:
    """A value is fresh if it has been assigned or changed since it was last taken."""

    def __init__(self, run: Run, recorders: Iterable[LogRecorder]) -> None:
        self._ranks, self._readers, self._recorders = run.ranks, Readers(run.trainer), list(recorders)
        self._taken: dict[str, tuple[Any, str]] = {}
        self.not_direct: set[str] = set()
        """The names known to come from `self.log` or from us. The same on all ranks."""

    def take(self, names: Iterable[str]) -> dict[str, float]:
        """The mean over the ranks that have a fresh value. A collective, until each name is known to be logged."""
        wanted = sorted(set(names) - self.not_direct)
        if not wanted:
            return {}
        logged = {name for each in self._recorders for name in each.names(placeholders=False) if name in wanted}
        own = {name: self._take(name) for name in wanted if name not in logged and self.is_fresh(name)}
        everyones = self._ranks.gather((logged, own))
        self.not_direct.update(*(names for names, _ in everyones))
        found = {name: [values[name] for _, values in everyones if name in values] for name in wanted}
        return {name: fmean(values) for name, values in found.items() if values and name not in self.not_direct}

    def leave_out(self, names: Iterable[str]) -> None:
        """Ignore these names, which we put into `callback_metrics` ourselves."""
        self.not_direct.update(names)

    def is_fresh(self, name: str) -> bool:
        value = self._readers.callback_metrics.get(name)
        if not (is_scalar(value) or isinstance(value, numbers.Real)):
            return False
        entries = (entry for each in self._recorders for entry in each.entries.values() if entry.logged.at_start)
        if any(
            entry.routing.name == name and is_scalar(entry.value) and _number(entry.value) == _number(value)
            for entry in entries
        ):
            return False  # It is still the placeholder.
        taken, number = self._taken.get(name, (None, ""))
        return value is not taken or repr(_number(value)) != number

    def is_waiting(self, name: str) -> bool:
        return (
            name not in self.not_direct and self.is_fresh(name) and not any(name in e.names() for e in self._recorders)
        )

    def pass_over(self, names: Iterable[str]) -> None:
        """Mark these values as seen, since they were judged before the resume."""
        for name in filter(self.is_fresh, names):
            self._take(name)

    def _take(self, name: str) -> float:
        metrics = self._readers.callback_metrics
        value = metrics[name]
        # Store an equal but distinct object, so that assigning the same object again is detected.
        metrics[name] = value.detach() if torch.is_tensor(value) else value + 0.0
        self._taken[name] = metrics[name], repr(_number(value))
        return _number(value)


def _number(value: Any) -> float:
    return as_logged(
        float(value.detach() if torch.is_tensor(value) else value),
        double=not torch.is_tensor(value) or value.dtype == torch.float64,
    )
