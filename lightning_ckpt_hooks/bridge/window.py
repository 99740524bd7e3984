"""The global mean of each value that training steps log, over a stretch of steps."""

from collections import defaultdict
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.logbook import Line, is_scalar
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.distributed.fused import Share, Table, floats

_LONGEST = 1024


class Window(Transient):
    """A step only adds to a list. Nothing waits for the device or the other ranks until the means are asked for."""

    def __init__(self, fit: Fit, state: dict[str, list[float]] | None) -> None:
        assert fit.training is not None
        self._results = fit.training.book.results
        self._table: Table[str] = Table(fit.ranks)
        self._logged: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        for name, (mean, weight) in (state or {}).items() if fit.ranks.is_global_zero else ():
            self._logged[name].append((mean, weight))
        fit.training.book.listeners.append(self._add)

    def _add(self, line: Line) -> None:
        if self._results.batch is not None and is_scalar(line.value):
            logged = self._logged[line.use.name]
            logged.append((line.value.detach() if line.value.requires_grad else line.value, line.weight))
            if len(logged) == _LONGEST:
                logged[:] = [_folded(logged)]

    def state(self) -> dict[str, list[float]]:
        """Each name's global mean and weight so far. A collective."""
        shares = {name: Share("mean", *_mean(logged)) for name, logged in self._logged.items()}
        return {name: [total.value, total.weight] for name, total in self._table.reduce(shares).items()}

    def take(self) -> dict[str, float]:
        """The global means, and a new start. A collective."""
        means = {name: mean for name, (mean, _) in self.state().items()}
        self._logged.clear()
        return means


def _mean(logged: list[tuple[torch.Tensor | float, float]]) -> tuple[float, float]:
    values, weights = (floats(each) for each in zip(*logged, strict=True))
    return _folded(list(zip(values, weights, strict=True)))


def _folded(logged: list[tuple[Any, float]]) -> tuple[Any, float]:
    """The weighted mean and its weight. The mean stays where the values are, so that nothing waits for it."""
    total = sum(weight for _, weight in logged)
    return sum(_wide(value) * weight for value, weight in logged) / (total or 1), total


def _wide(value: Any) -> Any:
    return value.reshape(()).to(torch.float32 if value.is_mps else torch.float64) if torch.is_tensor(value) else value


def learning_rates(trainer: Any) -> dict[str, float]:
    """One "lr", or one for each group as "lr/<optimizer>/<group>"."""
    rates = {
        f"lr/{number}/{group.get('name', index)}": float(group["lr"])
        for number, optimizer in enumerate(trainer.optimizers)
        for index, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }
    return {"lr": next(iter(rates.values()))} if len(rates) == 1 else rates


class WithWindow(Hook):
    """A callback whose window carries over a resume."""

    _needs_values = True
    _window: Window | None = None
    _carried: Any = None

    def _take_means(self) -> dict[str, float]:
        assert self._window is not None
        return self._window.take()

    def _state(self, fit: Fit) -> Any:
        return self._window.state() if self._window else self._carried

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        self._carried = state

    def _begin(self, fit: Fit) -> None:
        self._window = Window(fit, self._carried)

    def _leave(self) -> None:
        self._window = self._carried = None
