"""The torchmetrics objects of a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

_COUNTERS = "_update_count", "_num_vals_seen", "_update_called"


def metric_objects(module: nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def state_of(metric: Metric) -> dict[str, Any]:
    """Some wrappers, such as `MinMaxMetric` and `Running`, keep state that they do not declare."""
    loose = (name for name, value in vars(metric).items() if torch.is_tensor(value) and not name.startswith("_"))
    counters = (name for name in _COUNTERS if name in vars(metric))
    return {name: getattr(metric, name) for name in (*metric._defaults, *loose, *counters)}


def set_state(metric: Metric, state: dict[str, Any]) -> bool:
    """False if the state is that of another class or version. The metric then stays as it is."""
    if metric._defaults.keys() - state.keys():
        return False
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None
    return True


@contextmanager
def without_sync(module: nn.Module) -> Iterator[None]:
    """For work on one rank alone, where a metric that syncs would wait for ever."""
    metrics = metric_objects(module).values()
    for metric in metrics:
        vars(metric)["sync"] = _no_sync  # The option for this differs from version to version.
    try:
        yield
    finally:
        for metric in metrics:
            del vars(metric)["sync"]


def _no_sync(*args: object, **kwargs: object) -> None:
    pass
