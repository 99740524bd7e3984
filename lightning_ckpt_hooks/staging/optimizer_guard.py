"""Find the optimizer state that is safe to copy late, and guard it until it is copied.

A tensor whose only holder is `optimizer.state` can be reached only by reading that attribute. So while its copy is
under way, the attribute is taken off the optimizer, and whoever reads it first waits for the copy and puts it back.
Mostly that is the optimizer's own step, after the next backward pass.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter
from sys import getrefcount
from types import SimpleNamespace
from typing import Any
from weakref import getweakrefcount

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ckpt_hooks.torch_state.attributes import ATOMS
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch
from lightning_ckpt_hooks.torch_state.shards import is_shard

_WAYS_AROUND = {"__dict__", "vars", "data_ptr", "ctypes", "Stream", "CUDAGraph", "make_graphed_callables"}
"""Code that names one of these may get at the state without reading the attribute, or on another stream."""
_storage_holders = torch._C._storage_Use_Count
_guards: dict[int, "Guard"] = {}
"""By the id of the optimizer."""


def can_be_guarded(optimizer: Optimizer) -> bool:
    """Whether its code can reach its state only through `optimizer.state`."""
    kind: type = type(optimizer)
    if not (issubclass(kind, Optimizer) and "state" in vars(optimizer) and _has_plain_code(kind)):  # type: ignore[arg-type]
        return False
    # A CUDA graph steps without Python.
    return not any(group.get("capturable") or group.get("differentiable") for group in optimizer.param_groups)


@lru_cache(64)
def _has_plain_code(kind: type) -> bool:
    others = [each for each in kind.__mro__ if not each.__module__.startswith(("torch.optim.", "builtins"))]
    if any(vars(each).keys() & {"state", "__getattribute__", "__delattr__"} for each in others):
        return False
    methods = [member for each in others for member in vars(each).values()]
    return not CodeSearch(methods, (), forwards=False).names & _WAYS_AROUND


def unshared_state(optimizer: Optimizer) -> set[int]:
    """The ids of the per-parameter states that only the optimizer holds, apart from one reference by the caller."""
    probe = {"": torch.empty(1, device="cpu")}  # Baseline reference counts differ between versions.
    ((_, of_dicts, (of_tensor,)),) = _holders(SimpleNamespace(state={0: probe}))
    alone = {None, of_tensor}
    return {key for key, dicts, values in _holders(optimizer) if dicts == of_dicts and values <= alone}


def _holders(owner: Any) -> Iterator[tuple[int, object, set[object]]]:
    """For each weight's state, how many references there are to the dicts, and to its tensors and their memory."""
    state = owner.state
    of_state = getrefcount(state)
    for own in state.values():
        if type(own) is dict:
            yield id(own), (of_state, getrefcount(own)), set(map(_holders_of, own.values()))


def _holders_of(value: Any) -> tuple[int, ...] | None:
    """None for a value that cannot change, and () for one whose holders cannot be counted."""
    if type(value) is not Tensor:
        if not is_shard(value, "DTensor"):
            return None if type(value) in ATOMS else ()
        own = getrefcount(value), getweakrefcount(value)
        (of_local,) = map(_holders_of, map(attrgetter("_local_tensor"), [value]))  # So that it is counted alike.
        return of_local if of_local and of_local[:2] == own else ()
    # `torch.compile` leaves attributes on the state of a step that it has compiled.
    if value.__dict__ or value.layout is not torch.strided:
        return ()
    storage = value.untyped_storage()
    if not (value.is_cuda or (value.is_cpu and not storage.is_shared())):
        return ()
    return getrefcount(value), getweakrefcount(value), getrefcount(storage), _storage_holders(storage._cdata)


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
