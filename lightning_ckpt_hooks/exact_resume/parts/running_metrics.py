"""The logged values and the metric objects of an unfinished epoch."""

from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.restart import Phase, Restart
from lightning_ckpt_hooks.exact_resume.packing import is_plain
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.exact_resume.parts import resharding
from lightning_ckpt_hooks.formats.serialize import tensors_in
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.metrics.training import TrainingValues
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attributes import is_users
from lightning_ckpt_hooks.torch_state.copies import copied_to
from lightning_ckpt_hooks.torch_state.metric_objects import (
    metric_objects,
    metrics_and_trackers,
    set_length,
    set_state,
    state_of,
)
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


class RunningMetrics(ResumePart):
    def __init__(self, run: Run, restart: Restart) -> None:
        self._run, self._restart = run, restart

    def _holder(self) -> nn.Module:
        """One module that holds the LightningModule's children, under their names, and the callbacks' metrics."""
        holder, trainer = nn.Module(), self._run.trainer
        module: nn.Module = trainer.lightning_module
        holder._modules.update(module._modules)  # `named_children` leaves out a second name for the same one.
        for callback in callbacks_of(trainer):
            fields = vars(callback).items() if is_users(type(callback)) else ()
            kinds = Metric, MetricCollection, MetricTracker
            holder._modules.update({f"{callback.state_key} {n}": each for n, each in fields if isinstance(each, kinds)})
        return holder

    def _storable(self, states: dict[str, Any], reasons: list[str]) -> dict[str, Any]:
        """The states that can be saved: rank 0 holds all ranks' states, and the file must pass `weights_only=True`."""
        room, kept = MAX_BYTES // self._run.ranks.size, {}
        for name, state in states.items():
            size = sum(each.nbytes for each in tensors_in(state))
            if size <= room and is_plain(state):
                room, kept[name] = room - size, state
            else:
                reasons.append(f"the state of the metric {name!r} is too large to keep, or holds more than tensors")
        return kept

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        results, training = self._restart.running_results(reasons), self._run.find(TrainingValues)
        for key, result in results.items():
            entry = training.recorder.entries.get(key) if training else None
            result["line"] = entry.stored() if entry else {}
        validated = set(map(id, self._restart.validated_objects()))
        objects, trackers = metrics_and_trackers(self._holder())
        states = self._storable(
            {n: state_of(each) for n, each in objects.items() if id(each) not in validated}, reasons
        )
        # A metric casts its inputs to a type that Lightning's first move of it may change.
        dtypes = {
            uncompiled(name): vars(metric)["_dtype"] for name, metric in objects.items() if "_dtype" in vars(metric)
        }
        lengths = {uncompiled(name): len(each) for name, each in trackers.items()}
        own = {
            "results": results,
            "objects": states,
            "dtypes": dtypes,
            "trackers": lengths,
            **self._restart.logger_state(),
        }
        own["connector"] = {name: _plain_values(each) for name, each in own["connector"].items()}
        if metrics := self._run.find(GlobalMetrics):
            own["unjudged"] = [each.name for _, each in metrics.monitors if metrics.direct.is_waiting(each.name)]
        # On the host: a metric may keep all of an epoch's predictions, and a GPU may have no room for two.
        return {"metrics": copied_to(own, "cpu")}

    def restore(self, saved: SavedState) -> None:
        state, device = saved.own["metrics"], self._run.trainer.strategy.root_device
        logger_state = copied_to({name: state[name] for name in ("connector", "validation_steps")}, device)
        self._restart.restore_logger_state(logger_state)
        ranks, states = self._run.ranks, [each["metrics"] for each in saved.shared["ranks"]]
        is_resharded = len(states) != ranks.size
        results = resharding.results_for(states, ranks.size) if is_resharded else state["results"]
        if metrics := self._run.find(GlobalMetrics):
            metrics.direct.pass_over({each.name for _, each in metrics.monitors} - set(state["unjudged"]))
        holder = self._holder()
        for name, tracker in metrics_and_trackers(holder)[1].items():
            set_length(tracker, state["trackers"].get(uncompiled(name), len(tracker)))
        objects, training = metric_objects(holder), self._run.find(TrainingValues)
        names = {uncompiled(name): name for name in objects}
        for name in names.keys() & state["dtypes"].keys():
            vars(objects[names[name]])["_dtype"] = state["dtypes"][name]
        for stored_name in state["objects"]:
            if not (name := names.get(uncompiled(stored_name), "")):
                continue
            fields = resharding.object_state_for(objects[name], stored_name, states, ranks.rank, ranks.size)
            if fields and not set_state(objects[name], copied_to(fields, objects[name].device)):
                saved.inexact(f"the metric {name!r} has other states than before, so it starts anew")
        for key, result in copied_to(results, device).items():
            if attribute := result["meta"]["metric_attribute"]:
                result["meta"]["metric_attribute"] = names.get(uncompiled(attribute))
            if self._restart.restore_result(key, result, objects, partial(self._forget_entry, key)) and training:
                training.recorder.add_entry(key).restore(result["line"])

    def _forget_entry(self, key: str) -> None:
        if training := self._run.find(TrainingValues):
            training.recorder.forget_entry(key)


def _plain_values(values: Any) -> Any:
    """The user may have put anything into `callback_metrics`."""
    if not isinstance(values, dict):
        return values
    converted = ((name, each.item() if isinstance(each, np.generic) else each) for name, each in values.items())
    return dict(filter(is_plain, converted))
