"""The metrics of an unfinished epoch. Lightning keeps them in private objects and saves none."""

import sys
from typing import Any

import torch
from torchmetrics import Metric

from lightning_ckpt_hooks.bridge.logbook import Logbook

_META = "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx dataloader_idx metric_attribute"
_RESULT = "value cumulated_batch_size _forward_cache _computed _update_count has_reset"
_LINE = "value weight tick samples"
_CONNECTOR = "_callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx"


def _moved(value: Any, device: torch.device) -> Any:
    """A copy, with its tensors on `device`."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    return [_moved(each, device) for each in value] if isinstance(value, list) else value


def _fields(target: Any, names: str) -> dict[str, Any]:
    """Copied to the host: a metric may keep all of an epoch's predictions, and a GPU may have no room for two."""
    values = {name: getattr(target, name) for name in names.split() if hasattr(target, name)}
    return on_cpu({name: value for name, value in values.items() if not isinstance(value, Metric)})


def _objects(trainer: Any) -> dict[str, Metric]:
    return {name: each for name, each in trainer.lightning_module.named_modules() if isinstance(each, Metric)}


def _state_names(metric: Metric) -> str:
    """Some wrappers, such as `MinMaxMetric` and `Running`, keep state that they do not declare."""
    loose = (name for name, value in vars(metric).items() if torch.is_tensor(value) and not name.startswith("_"))
    return " ".join([*metric._defaults, *loose, "_update_count", "_num_vals_seen"])


def capture(trainer: Any, book: Logbook | None, reasons: list[str]) -> dict[str, Any]:
    loop = trainer.fit_loop.epoch_loop
    results = {}
    for key, result in loop._results.items():
        meta = result.meta
        if result.has_reset:
            continue
        if meta.sync.group is not None:
            reasons.append(f"{meta.name!r} is logged with a `sync_dist_group`, so its epoch value starts anew")
            continue
        results[key] = {
            "meta": {**_fields(meta, _META), "reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "fields": _fields(result, _RESULT),
            "line": _fields(book.lines[key], _LINE) if book and key in book.lines else {},
        }
    # In `on_validation_end`, these still hold a validation that Lightning is about to clear.
    spent = {id(each.value) for each in loop.val_loop._results.values() if not each.has_reset}
    objects = {
        name: _fields(metric, _state_names(metric))
        for name, metric in _objects(trainer).items()
        if id(metric) not in spent
    }
    return {
        "results": results,
        "objects": objects,
        "connector": _fields(trainer._logger_connector, _CONNECTOR),
        "validation_steps": dict(loop.val_loop._seen_batches_per_dataloader),
    }


def restore(trainer: Any, book: Logbook | None, state: dict[str, Any]) -> None:
    loop, device = trainer.fit_loop.epoch_loop, trainer.strategy.root_device
    objects = _objects(trainer)
    for name, fields in state["objects"].items():
        if name in objects:
            for field, value in _moved(fields, objects[name].device).items():
                setattr(objects[name], field, value)
            objects[name]._computed = None
    classes = sys.modules[type(loop._results).__module__]
    for key, saved in state["results"].items():
        meta = classes._Metadata(**saved["meta"])
        meta.sync = classes._Sync(fn=trainer.strategy.reduce, **saved["sync"])
        if not saved["is_tensor"] and meta.metric_attribute not in objects:
            continue
        result = loop._results[key] = classes._ResultMetric(meta, saved["is_tensor"])
        vars(result).update(_moved(saved["fields"], device))
        if not saved["is_tensor"]:
            result.value = objects[meta.metric_attribute]
        if book:
            line = book.line_for(key)
            for field, value in (_moved(saved["line"], device) or {"value": result._forward_cache}).items():
                setattr(line, field, value)
    vars(trainer._logger_connector).update(_moved(state["connector"], device))
    loop.val_loop._seen_batches_per_dataloader.update(state["validation_steps"])


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    moved: dict[str, Any] = _moved(state, torch.device("cpu"))
    return moved
