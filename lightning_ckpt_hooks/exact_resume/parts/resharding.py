"""Share the running metrics of an epoch out among another number of ranks, so that their global values stay."""

from typing import Any

import torch
from torchmetrics import Metric

from lightning_ckpt_hooks.torch_state.metric_objects import merged_state


def results_for(states: list[dict[str, Any]], ranks: int) -> dict[str, Any]:
    """Each rank gets an equal part. Lightning's sync would round the mean of unequal whole counts."""
    results = {}
    for key in dict.fromkeys(key for state in states for key in state["results"]):
        logged = [state["results"][key] for state in states if key in state["results"]]
        fields, line = {**logged[0]["fields"], "_computed": None}, dict(logged[0]["line"])
        if logged[0]["is_tensor"] and logged[0]["meta"]["on_epoch"]:
            values, op = torch.stack([each["fields"]["value"] for each in logged]), logged[0]["meta"]["reduce_fx"]
            fields["value"] = getattr(values, op)() if op in ("min", "max") else values.sum() / ranks
            if op == "mean":
                fields["cumulated_batch_size"] = torch.stack(list(map(_own_samples, logged))).sum() / ranks
                line["samples"] = None if line.get("samples") is None else fields["cumulated_batch_size"]
        results[key] = {**logged[0], "fields": fields, "line": line if logged[0]["line"] else {}}
    return results


def _own_samples(result: dict[str, Any]) -> Any:
    samples = result["line"].get("samples")
    return result["fields"]["cumulated_batch_size"] if samples is None else samples


def object_state_for(metric: Metric, name: str, states: list[dict[str, Any]], rank: int, ranks: int) -> Any:
    """Each old rank's state goes to one rank. None for a rank that gets none."""
    own = [state["objects"][name] for state in states[rank::ranks] if name in state["objects"]]
    return merged_state(metric, own) if own else None
