"""Install the source of an event at its first subscriber."""

import copy
from bisect import insort
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of, overrides
from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.loops import BEFORE_ALL_CALLBACKS, HOOKS, OWNER_NAMES, OWNERS, SEAMS, Seam
from lightning_ckpt_hooks.bridge.patches import Patches

_STEP_HOOKS = """
    on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step
    on_train_batch_end
"""


class _Wrapper:
    """Stands in for one method of one object, whatever the number of events that it gives."""

    def __init__(self, original: Callable[..., Any], is_active: Callable[[], bool]) -> None:
        self.__wrapped__, self._is_active = original, is_active
        self._steps: dict[str, list[Callable[..., Any]]] = {"before": [], "around": [], "after": []}

    def attach(self, when: str, step: Callable[..., Any], *, innermost: bool = False) -> None:
        self._steps[when].insert(0 if innermost else len(self._steps[when]), step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__wrapped__
        if not self._is_active():
            return call(*args, **kwargs)
        for step in self._steps["before"]:
            step(None, args, kwargs)
        for step in self._steps["around"]:
            call = partial(_call_around, step, call)
        result = call(*args, **kwargs)
        for step in self._steps["after"]:
            step(None, args, kwargs)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """For an owner that copies its attributes in a way of its own."""
        return copy.copy, (self.__wrapped__,)


def without_seam(method: Callable[..., Any]) -> Callable[..., Any]:
    return without_seam(method.__wrapped__) if isinstance(method, _Wrapper) else method


def _call_around(step: Callable[..., Any], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Arguments that the subscriber passes to its `call` replace Lightning's leading positional arguments."""
    return step(lambda *first: call(*first, *args[len(first) :], **kwargs), args, kwargs)


class Seams:
    """Public hooks are heard on `listener`, a callback of ours, in a way that its subclasses cannot turn off."""

    def __init__(self, trainer: Trainer, stage: str, listener: Callback) -> None:
        self._trainer, self._listener = trainer, listener
        self._eval = "test" if stage == "test" else "validation"
        self._patches = Patches()
        self._wrappers: dict[tuple[int, str], _Wrapper] = {}
        self._subscribers: dict[Event, list[tuple[Order, Callable[..., Any]]]] = {}
        self._is_suspended = self._in_evaluation = False

    def subscribe(self, event: Event, subscriber: Callable[..., Any], order: Order) -> None:
        if event not in self._subscribers:
            self._subscribers[event] = []
            if event in HOOKS:
                when, hook = HOOKS[event]
                owner = callbacks_of(self._trainer)[0] if event in BEFORE_ALL_CALLBACKS else self._listener
                self._wrapper(owner, hook.format(eval=self._eval)).attach(when, lambda *_: self.emit(event))
            elif event in SEAMS:
                self._install(event, SEAMS[event])
        insort(self._subscribers[event], (order, subscriber), key=lambda each: each[0])

    def emit(self, event: Event, *args: Any) -> None:
        for _, subscriber in self._subscribers.get(event, ()):
            subscriber(*args)

    def install_on(self, event: Event, owner: object) -> None:
        """Install a seam on an object that has only now been made."""
        self._wrap(event, owner, SEAMS[event].methods.partition(".")[2])

    def mute_empty_hooks(self, callback: Callback) -> None:
        """Lightning spends some microseconds on each callback for each hook, unless the hook is None."""
        for name in _STEP_HOOKS.split():
            if not overrides(callback, name):
                self._patches.set(callback, name, None)

    def suspend(self) -> None:
        """Give no events until `resume`."""
        self._is_suspended = True

    def resume(self) -> None:
        self._is_suspended = False

    def remove(self) -> None:
        self._patches.undo()

    def _is_active(self) -> bool:
        # The Tuner runs the loops with other callbacks.
        return not self._is_suspended and self._listener in callbacks_of(self._trainer)

    def _wrapper(self, owner: object, name: str, *, in_compiled_code: bool = False) -> _Wrapper:
        if (id(owner), name) not in self._wrappers:
            require(owner, name)
            wrapper = self._wrappers[id(owner), name] = _Wrapper(getattr(owner, name), self._is_active)
            self._patches.set(owner, name, torch.compiler.disable(wrapper.__call__) if in_compiled_code else wrapper)
        return self._wrappers[id(owner), name]

    def _install(self, event: Event, seam: Seam) -> None:
        require(self._trainer, OWNER_NAMES)
        for method in seam.methods.split():
            kind, name = method.split(".")
            for owner in OWNERS[kind](self._trainer):
                if not seam.optional or hasattr(owner, name):
                    self._wrap(event, owner, name)
        if seam.in_evaluation:
            self.subscribe(Event.EVALUATE, self._evaluate, Order.TRACK)

    def _evaluate(self, evaluate: Callable[[], Any]) -> Any:
        earlier, self._in_evaluation = self._in_evaluation, True
        try:
            return evaluate()
        finally:
            self._in_evaluation = earlier

    def _wrap(self, event: Event, owner: object, name: str) -> None:
        seam = SEAMS[event]
        wrapper = self._wrapper(owner, name, in_compiled_code=seam.in_compiled_code)
        wrapper.attach(seam.when, partial(self._fire, event, seam, owner), innermost=seam.innermost)

    def _fire(
        self, event: Event, seam: Seam, owner: object, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (seam.only and not seam.only(self._trainer)) or (seam.in_evaluation and not self._in_evaluation):
            return None
        passed = seam.passes(owner, *args, **kwargs) if seam.passes else ()
        if seam.when != "around":
            return self.emit(event, *passed)
        for _, subscriber in self._subscribers[event]:
            call = partial(subscriber, call, *passed)
        return call()
