"""Find the optimizer state that is safe to copy late, and guard it until it is copied.

A tensor whose only holder is `optimizer.state` can be reached only by reading that attribute. So while its copy is
under way, the attribute is taken off the optimizer, and whoever reads it first waits for the copy and puts it back.
Mostly that is the optimizer's own step, after the next backward pass.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_guards: dict[int, "Guard"] = {}
"""By the id of the optimizer."""


def is_known(optimizer: Optimizer) -> bool:
    """Whether the optimizer uses its state only through `optimizer.state`. Others may write through raw pointers."""
    if not (type(optimizer).__module__.startswith("torch.optim.") and "state" in vars(optimizer)):
        return False
    # A CUDA graph steps without Python.
    return not any(group.get("capturable") or group.get("differentiable") for group in optimizer.param_groups)


def unshared_state(optimizer: Optimizer) -> set[int]:
    """The ids of the per-parameter states that only the optimizer holds, apart from one reference by the caller."""
    probe = {"": torch.empty(1, device="cpu")}  # Baseline reference counts differ between versions.
    ((_, unshared),) = _holders(SimpleNamespace(state={0: probe}))
    return {key for key, holders in _holders(optimizer) if holders == unshared}


def _holders(owner: Any) -> Iterator[tuple[int, object]]:
    """For each weight's state, how many references there are to the dicts, to its tensors, and to their memory."""
    state = owner.state
    of_state = sys.getrefcount(state)
    for own in state.values():
        if type(own) is dict:
            yield id(own), (of_state, sys.getrefcount(own), set(map(_holders_of, own.values())))


def _holders_of(value: Any) -> tuple[int, ...] | None:
    # `torch.compile` leaves attributes on the state of a step that it has compiled.
    if type(value) is not Tensor or value.__dict__ or value.layout is not torch.strided:
        return None
    storage = value.untyped_storage()
    if not (value.is_cuda or (value.is_cpu and not storage.is_shared())):
        return None
    of_memory = sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)
    return sys.getrefcount(value), weakref.getweakrefcount(value), *of_memory


class Guard:
    """Until it is lifted, reading `optimizer.state` calls `fence` first."""

    def __init__(self, optimizer: Optimizer, fence: Callable[[], None]) -> None:
        if "state" not in vars(Optimizer):
            Optimizer.state = _GuardedState()  # type: ignore[assignment]
        self._optimizer, self._state, self.fence = optimizer, optimizer.state, fence
        _guards[id(optimizer)] = self
        del optimizer.state

    def lift(self) -> None:
        """Any thread may call this, more than once."""
        if (state := vars(self).get("_state")) is not None:
            vars(self._optimizer).setdefault("state", state)  # Unless it has been given another meanwhile.
            vars(self).pop("_state", None)
            _guards.pop(id(self._optimizer), None)


class _GuardedState:
    """A non-data descriptor, so Python consults it only while the optimizer has no `state` attribute."""

    def __get__(self, optimizer: Any, kind: type | None = None) -> Any:
        if guard := _guards.get(id(optimizer)):
            guard.fence()
            guard.lift()
        if optimizer is None or "state" not in vars(optimizer):
            raise AttributeError("state")
        return vars(optimizer)["state"]
