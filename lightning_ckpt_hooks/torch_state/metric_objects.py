"""The torchmetrics objects of a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricTracker
from torchmetrics.utilities.data import dim_zero_cat

from lightning_ckpt_hooks.torch_state.submodules import modules_where

_COUNTERS = "_update_count", "_num_vals_seen", "_update_called"


def metric_objects(module: nn.Module) -> dict[str, Metric]:
    return metrics_and_trackers(module)[0]


def metrics_and_trackers(module: nn.Module) -> tuple[dict[str, Metric], dict[str, MetricTracker]]:
    found = modules_where(module, lambda each: _is_metric_or_tracker(type(each))).items()  # type: ignore[arg-type]
    metrics = {name: each for name, each in found if isinstance(each, Metric)}
    return metrics, {name: each for name, each in found if isinstance(each, MetricTracker)}


@lru_cache(1024)
def _is_metric_or_tracker(kind: type) -> bool:
    return issubclass(kind, Metric | MetricTracker)  # Slow, since `Metric` is an abstract class.


def set_length(tracker: MetricTracker, length: int) -> None:
    """Each `increment` adds a metric. A sanity check may have made one that the saved run had not."""
    while len(tracker) < length:
        tracker.increment()
    while len(tracker) > length:
        del tracker._modules[next(reversed(tracker._modules))]


def state_of(metric: Metric) -> dict[str, Any]:
    """Some wrappers, such as `MinMaxMetric` and `Running`, keep state that they do not declare."""
    loose = (name for name, value in vars(metric).items() if torch.is_tensor(value) and not name.startswith("_"))
    counters = (name for name in _COUNTERS if name in vars(metric))
    return {name: getattr(metric, name) for name in (*metric._defaults, *loose, *counters)}


def set_state(metric: Metric, state: dict[str, Any]) -> bool:
    """False if the state is that of another class, version or size. The metric then stays as it is."""
    built = {**state_of(metric), **metric._defaults}
    sized = {name: each for name, each in built.items() if torch.is_tensor(each) and each.numel() > 1}  # Scalars grow.
    is_resized = any(getattr(state.get(name), "shape", each.shape) != each.shape for name, each in sized.items())
    if is_resized or metric._defaults.keys() - state.keys():
        return False
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None
    return True


def merged_state(metric: Metric, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Combined as the metric syncs. A state without a reduction stays the first one's."""
    merged = dict(states[0])
    for name, reduce in metric._reductions.items():
        parts = [state[name] for state in states if name in state]
        if parts and isinstance(parts[0], list):
            merged[name] = [item for part in parts for item in part]
        elif len(parts) > 1 and callable(reduce):
            merged[name] = reduce(parts if reduce is dim_zero_cat else torch.stack(parts))
    return merged


def syncs_item_by_item(metric: object) -> bool:
    """A list state that is not concatenated takes one collective for each item, as in `MeanAveragePrecision`."""
    if not isinstance(metric, Metric) or not getattr(metric, "sync_on_compute", True):
        return False
    lists = (name for name, default in metric._defaults.items() if isinstance(default, list))
    return any(metric._reductions[name] is not dim_zero_cat for name in lists)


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
