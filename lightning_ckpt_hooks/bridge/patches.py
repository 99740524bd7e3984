"""Replace a method: on one object for the length of a run, or on Lightning's classes for good."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from lightning_ckpt_hooks.bridge.compat import lightning_classes, require
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.loops import CLASSES, SEAMS

_ABSENT = object()


class Transient:
    """Pickles and copies as None. A Trainer gets pickled in mid-run, when a worker's dataset refers to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Patches:
    """A pickle or a copy of a patched object is that of the object as it was."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        if not isinstance(vars(target).get("__reduce_ex__"), _Unpatched):
            self._replace(target, "__reduce_ex__", _Unpatched(target))
        vars(target)["__reduce_ex__"].remember(name, vars(target).get(name, _ABSENT))
        self._replace(target, name, value)

    def _replace(self, target: Any, name: str, value: Any) -> None:
        self._replaced.append((target, name, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value

    def undo(self) -> None:
        while self._replaced:
            target, name, earlier = self._replaced.pop()
            if earlier is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = earlier


class _Unpatched(Transient):
    """Stands in for one object's `__reduce_ex__`, which pickle and copy look up on the object itself."""

    def __init__(self, target: Any) -> None:
        self._reduce = target.__reduce_ex__
        self._originals: dict[str, Any] = {"__reduce_ex__": _ABSENT}

    def remember(self, name: str, original: Any) -> None:
        self._originals.setdefault(name, original)

    def __call__(self, protocol: int) -> Any:
        reduced = self._reduce(protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        state = ((name, self._originals.get(name, value)) for name, value in reduced[2].items())
        return *reduced[:2], {name: value for name, value in state if value is not _ABSENT} or None, *reduced[3:]


@cache
def wrap_class(event: Event, wrapper: Callable[..., Any]) -> None:
    """Wrap a method for all Trainers, once. `wrapper` gets the original, then its arguments.

    This is for what Lightning does while no callback is set up. The wrapper must leave a Trainer that has
    none of our callbacks as it is.
    """
    class_name, name = SEAMS[event].methods.split(".")
    for owner in lightning_classes(f"{CLASSES[class_name]}.{class_name}"):
        require(owner, name)
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    method.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return method
