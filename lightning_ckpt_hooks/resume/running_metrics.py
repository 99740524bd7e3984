"""The logged values and the metric objects of an unfinished epoch."""

from typing import Any

from lightning_ckpt_hooks.bridge.restart import Phase, Restart
from lightning_ckpt_hooks.metrics.training import TrainingValues
from lightning_ckpt_hooks.resume import regrouping
from lightning_ckpt_hooks.resume.part import ResumePart, SavedState, copied_to
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.metric_objects import metric_objects, set_state, state_of
from lightning_ckpt_hooks.torch_state.submodules import uncompiled

_LINE_FIELDS = "value", "weight", "tick", "samples"


class RunningMetrics(ResumePart):
    def __init__(self, run: Run, restart: Restart) -> None:
        self._run, self._restart = run, restart

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        results, training = self._restart.running_results(reasons), self._run.find(TrainingValues)
        for key, result in results.items():
            line = training.recorder.lines.get(key) if training else None
            result["line"] = {name: getattr(line, name) for name in _LINE_FIELDS} if line else {}
        validated = set(map(id, self._restart.validated_objects()))
        objects = metric_objects(self._run.trainer.lightning_module)
        states = {name: state_of(metric) for name, metric in objects.items() if id(metric) not in validated}
        # A metric casts its inputs to a type that Lightning's first move of it may change.
        dtypes = {
            uncompiled(name): vars(metric)["_dtype"] for name, metric in objects.items() if "_dtype" in vars(metric)
        }
        own = {"results": results, "objects": states, "dtypes": dtypes, **self._restart.logger_state()}
        # On the host: a metric may keep all of an epoch's predictions, and a GPU may have no room for two.
        return {"metrics": copied_to(own, "cpu")}

    def restore(self, saved: SavedState) -> None:
        state, device = saved.own["metrics"], self._run.trainer.strategy.root_device
        logger_state = copied_to({name: state[name] for name in ("connector", "validation_steps")}, device)
        self._restart.restore_logger_state(logger_state)
        ranks, states = self._run.ranks, [each["metrics"] for each in saved.shared["ranks"]]
        regrouped = len(states) != ranks.size
        results = regrouping.results_for(states, ranks.size) if regrouped else state["results"]
        objects, training = metric_objects(self._run.trainer.lightning_module), self._run.find(TrainingValues)
        names = {uncompiled(name): name for name in objects}
        for name in names.keys() & state.get("dtypes", {}).keys():
            vars(objects[names[name]])["_dtype"] = state["dtypes"][name]
        for stored_name in state["objects"]:
            if (name := names.get(uncompiled(stored_name))) is None:
                continue
            fields = regrouping.object_state_for(objects[name], stored_name, states, ranks.rank, ranks.size)
            if fields and not set_state(objects[name], copied_to(fields, objects[name].device)):
                saved.reasons.append(f"the metric {name!r} has other states than before, so it starts anew")
        for key, result in copied_to(results, device).items():
            if attribute := result["meta"]["metric_attribute"]:
                result["meta"]["metric_attribute"] = names.get(uncompiled(attribute))
            if self._restart.restore_result(key, result, objects, regrouped=regrouped) and training:
                line = training.recorder.add_line(key)
                for name, value in (result["line"] or {"value": line.logged.step_value}).items():
                    setattr(line, name, value)
