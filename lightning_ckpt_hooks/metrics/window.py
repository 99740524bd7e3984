"""The global mean of each value that training steps log, over a stretch of steps."""

from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.distributed.fused import Share, Table, floats
from lightning_ckpt_hooks.metrics.recorder import LogEntry, is_scalar
from lightning_ckpt_hooks.metrics.training import TrainingValues
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part

_LONGEST = 1024


class Window:
    """A step only adds to a list. Nothing waits for the device or the other ranks until the means are asked for."""

    def __init__(self, run: Run, kind: str) -> None:
        """The window is saved in checkpoints, under the name `kind`."""
        recorder = run.use(TrainingValues).recorder
        self._results, self._is_global_zero = recorder.results, run.is_global_zero
        self._table: Table[str] = Table(run.ranks)
        self._logged: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        recorder.on_logged.subscribe(self._add)
        run.keep(kind, Part(self._reduce, self._restore, capture_alone=self._own_means))

    def take(self) -> dict[str, float]:
        """Return the global means and reset the window. A collective."""
        means = {name: mean for name, (mean, _) in self._reduce().items()}
        self._logged.clear()
        return means

    def _add(self, entry: LogEntry) -> None:
        if self._results.in_batch and is_scalar(entry.value):
            logged = self._logged[entry.routing.name]
            logged.append((entry.value.detach() if entry.value.requires_grad else entry.value, entry.weight))
            if len(logged) == _LONGEST:
                logged[:] = [_folded(logged)]

    def _own_means(self) -> dict[str, list[float]]:
        return {name: list(_mean(logged)) for name, logged in self._logged.items()}

    def _reduce(self) -> dict[str, list[float]]:
        """Each name's global mean and weight so far."""
        shares = {name: Share("mean", mean, weight) for name, (mean, weight) in self._own_means().items()}
        return {name: [total.value, total.weight] for name, total in self._table.reduce(shares).items()}

    def _restore(self, state: dict[str, list[float]] | None) -> None:
        if state and self._is_global_zero:
            for name, (mean, weight) in state.items():
                self._logged[name].append((mean, weight))


def _mean(logged: list[tuple[torch.Tensor | float, float]]) -> tuple[float, float]:
    values, weights = (floats(each) for each in zip(*logged, strict=True))
    return _folded(list(zip(values, weights, strict=True)))


def _folded(logged: list[tuple[Any, float]]) -> tuple[Any, float]:
    """The weighted mean and its weight. The mean stays on the values' device, which avoids a sync."""
    total = sum(weight for _, weight in logged)
    return sum(_wide(value) * weight for value, weight in logged) / (total or 1), total


def _wide(value: Any) -> Any:
    return value.reshape(()).to(torch.float32 if value.is_mps else torch.float64) if torch.is_tensor(value) else value


def learning_rates(trainer: Trainer) -> dict[str, float]:
    """One "lr", or one for each group as "lr/<optimizer>/<group>"."""
    rates = {
        f"lr/{number}/{group.get('name', index)}": float(group["lr"])
        for number, optimizer in enumerate(trainer.optimizers)
        for index, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }
    return {"lr": next(iter(rates.values()))} if len(rates) == 1 else rates
