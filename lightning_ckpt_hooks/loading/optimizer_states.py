"""Which optimizer gets which state of another framework's file."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer


def pair_up(optimizers: Sequence[Optimizer], content: dict[str, Any], source: str) -> tuple[list[Any], list[str]]:
    """The states to load, in the order of the optimizers, and the names of those that are left over."""
    in_order = content.get("optimizer_states", content.get("optimizer", []))
    states = list(in_order) if isinstance(in_order, list | tuple) else [in_order]
    named = {key: each for key, each in content.items() if isinstance(each, Mapping) and "param_groups" in each}
    others = [name for name in named if name != "optimizer"]
    if len(states) == len(optimizers):
        return states, others
    if others:
        return _by_shapes(optimizers, named)
    if not states and "last_iter" in content:  # DI-engine saves some policies without their optimizer.
        return [], []
    raise ValueError(
        f"{source} has the state of {len(states)} optimizers, and the module has {len(optimizers)}. "
        "Pass `resume=False` to load the weights alone."
    )


def _by_shapes(optimizers: Sequence[Optimizer], named: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """The order in a file says nothing of that in `configure_optimizers`."""
    fitting = [[name for name, state in named.items() if _fits(state, each)] for each in optimizers]
    states, unused = [], list(named)
    for optimizer, names in zip(optimizers, fitting, strict=True):
        if len(names) == 1 and sum(names[0] in each for each in fitting) == 1:
            states.append(named[names[0]])
            unused.remove(names[0])
        else:
            states.append(optimizer.state_dict())
    return states, unused


def _fits(state: Mapping[str, Any], optimizer: Optimizer) -> bool:
    stored, own = ([group["params"] for group in each] for each in (state["param_groups"], optimizer.param_groups))
    if list(map(len, stored)) != list(map(len, own)):
        return False
    return all(
        value.shape == parameter.shape
        for index, parameter in zip(chain(*stored), chain(*own), strict=True)
        for value in state.get("state", {}).get(index, {}).values()
        if torch.is_tensor(value) and value.dim()
    )
