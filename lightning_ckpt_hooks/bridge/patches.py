"""Wrap methods of one Trainer's own objects, for the length of one run.

Lightning has no hook where a batch or an epoch is wholly over, or just before it makes an iterator, and
its hooks run in list order. Wrapping the loops gives us those points, whatever the order of callbacks.
"""

from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.bridge.compat import require

_ABSENT = object()


class Transient:
    """Pickles and copies as None. A Trainer gets pickled in mid-run, when a worker's dataset refers to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Wrapped(Transient):
    def __init__(self, original: Any, wrapper: Callable[..., Any], active: Callable[[], bool]) -> None:
        self._original, self._wrapper, self._active = original, wrapper, active

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._active():
            return self._wrapper(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)


class Patches:
    """A later wrapper of one method is the outer one. All stand aside while `active` is false."""

    def __init__(self, active: Callable[[], bool]) -> None:
        self._active = active
        self._replaced: list[tuple[Any, str, Any]] = []

    def around(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then its arguments."""
        require(target, name)
        self.set(target, name, _Wrapped(getattr(target, name), wrapper, self._active))

    def set(self, target: Any, name: str, value: Any) -> None:
        self._replaced.append((target, name, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value

    def before(self, target: Any, name: str, action: Callable[[], object]) -> None:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        self.around(target, name, wrapper)

    def after(self, target: Any, name: str, action: Callable[[], object]) -> None:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            action()
            return result

        self.around(target, name, wrapper)

    def undo(self) -> None:
        while self._replaced:
            target, name, earlier = self._replaced.pop()
            if earlier is _ABSENT:
                del vars(target)[name]
            else:
                vars(target)[name] = earlier
