"""Install the source of an event at its first subscriber, and check its order as the run goes."""

import copy
from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of, overrides
from lightning_ckpt_hooks.bridge.compat import require, unsupported
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.loops import HOOKS, OWNER_NAMES, OWNERS, SEAMS, Seam
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.bridge.progress import current_hook, is_called_from_a_hook
from lightning_ckpt_hooks.bridge.timeline import Timeline

# Hooks follow each other within one of these. A validation may be called from anywhere in training.
_TRAIN_HOOKS = """
    on_fit_start on_train_start on_train_epoch_start on_train_batch_start on_train_batch_end on_train_epoch_end
    on_train_end on_fit_end
"""
_EVAL_HOOKS = "on_{eval}_start on_{eval}_batch_start on_{eval}_batch_end on_{eval}_epoch_end on_{eval}_end"
_STEP_HOOKS = """
    on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step
    on_train_batch_end
"""
_RUN_WORDS = {"fit": "train", "validate": "validation"}


class _Wrapper:
    """Stands in for one method of one object, whatever the number of events that it gives."""

    def __init__(self, original: Callable[..., Any], is_active: Callable[[], bool]) -> None:
        self.__wrapped__, self._is_active = original, is_active
        self.steps: dict[str, list[Callable[..., Any]]] = {"before": [], "around": [], "after": []}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__wrapped__
        if not self._is_active():
            return call(*args, **kwargs)
        for step in self.steps["before"]:
            step(None, args, kwargs)
        for step in self.steps["around"]:
            call = partial(_call_around, step, call)
        result = call(*args, **kwargs)
        for step in self.steps["after"]:
            step(None, args, kwargs)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """For an owner that copies its attributes in a way of its own."""
        return copy.copy, (self.__wrapped__,)


def without_seam(method: Callable[..., Any]) -> Callable[..., Any]:
    return without_seam(method.__wrapped__) if isinstance(method, _Wrapper) else method


def _call_around(step: Callable[..., Any], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The subscriber's function takes arguments in the place of the first of Lightning's."""
    return step(lambda *first: call(*first, *args[len(first) :], **kwargs), args, kwargs)


class Seams:
    """Public hooks are heard on `listener`, a callback of ours, in a way that its subclasses cannot turn off."""

    def __init__(self, trainer: Trainer, stage: str, listener: Callback) -> None:
        self._trainer, self._stage, self._listener = trainer, stage, listener
        self._words = {"eval": "test" if stage == "test" else "validation", "run": _RUN_WORDS.get(stage, stage)}
        self._patches = Patches()
        self._timeline = Timeline(trainer)
        self._wrappers: dict[tuple[int, str], _Wrapper] = {}
        self._subscribers: dict[Event, list[tuple[Order, Callable[..., Any]]]] = {}
        self._due_at: dict[str, list[tuple[Event, str | None]]] = defaultdict(list)
        self._watched: set[str] = set()
        self._latest_hook: dict[str, str] = {}
        self._in_users_evaluation = False
        self.suspended = False

    def subscribe(self, event: Event, subscriber: Callable[..., Any], order: Order) -> None:
        if event not in self._subscribers:
            self._subscribers[event] = []
            if event in HOOKS:
                when, hook = HOOKS[event]
                self._wrapper(self._listener, hook.format(**self._words)).steps[when].append(
                    lambda *_: self.emit(event)
                )
            elif event in SEAMS:
                self._install(event, SEAMS[event])
        insort(self._subscribers[event], (order, subscriber), key=lambda each: each[0])

    def emit(self, event: Event, *args: Any) -> None:
        for _, subscriber in self._subscribers.get(event, ()):
            subscriber(*args)

    def extend(self, event: Event, owner: object) -> None:
        """Install a seam on an object that has only now been made."""
        self._wrap(event, owner, SEAMS[event].methods.partition(".")[2])

    def mute_empty_hooks(self, callback: Callback) -> None:
        """Lightning spends some microseconds on each callback for each hook, unless the hook is None."""
        for name in _STEP_HOOKS.split():
            if (id(callback), name) not in self._wrappers and not overrides(callback, name):
                self._patches.set(callback, name, None)

    def remove(self) -> None:
        self._patches.undo()

    def _is_active(self) -> bool:
        # The Tuner runs the loops with other callbacks.
        return not self.suspended and self._listener in callbacks_of(self._trainer)

    def _wrapper(self, owner: object, name: str) -> _Wrapper:
        if (id(owner), name) not in self._wrappers:
            require(owner, name)
            self._wrappers[id(owner), name] = _Wrapper(getattr(owner, name), self._is_active)
            self._patches.set(owner, name, self._wrappers[id(owner), name])
        return self._wrappers[id(owner), name]

    def _install(self, event: Event, seam: Seam) -> None:
        require(self._trainer, f"{OWNER_NAMES} {seam.assumes.names if seam.assumes else ''}")
        for method in seam.methods.split():
            kind, name = method.split(".")
            for owner in OWNERS[kind](self._trainer):
                if not seam.optional or hasattr(owner, name):
                    self._wrap(event, owner, name)
        if seam.gap:
            first, second = (hook and hook.format(**self._words) for hook in seam.gap)
            self._due_at[str(second)].append((event, first))
        if seam.gap or seam.assumes:
            for track in _TRAIN_HOOKS, _EVAL_HOOKS, "on_predict_start", "on_load_checkpoint":
                self._watch(track)

    def _wrap(self, event: Event, owner: object, name: str) -> None:
        seam = SEAMS[event]
        steps = self._wrapper(owner, name).steps[seam.when]
        steps.insert(0 if seam.innermost else len(steps), partial(self._fire, event, seam, owner))

    def _fire(
        self, event: Event, seam: Seam, owner: object, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if seam.only and not seam.only(self._trainer):
            return None
        if seam.assumes and not seam.assumes.holds(self._trainer, self._timeline):
            raise unsupported(self._trainer, f"where we wrap `{seam.methods}` and assume that {seam.assumes.text}")
        self._timeline.mark(event)
        passed = seam.passes(owner, *args, **kwargs) if seam.passes else ()
        if seam.when != "around":
            return self.emit(event, *passed)
        for _, subscriber in self._subscribers[event]:
            call = partial(subscriber, call, *passed)
        return call()

    def _watch(self, track: str) -> None:
        if track not in self._watched:
            self._watched.add(track)
            for hook in track.format(**self._words).split():
                self._wrapper(self._listener, hook).steps["before"].insert(0, partial(self._see_hook, track, hook))

    def _see_hook(self, track: str, hook: str, *_: Any) -> None:
        trainer = self._trainer
        if trainer.sanity_checking or trainer.state.fn != self._stage or current_hook(trainer) != hook:
            return  # The seams are not all there, or the user has called the hook or another stage.
        if track == _EVAL_HOOKS and hook == "on_{eval}_start".format(**self._words):
            self._in_users_evaluation = is_called_from_a_hook()
        if track == _EVAL_HOOKS and self._in_users_evaluation:
            return
        if track == _TRAIN_HOOKS and not trainer.training:  # A StopIteration has left a validation half done.
            self._latest_hook.pop(track, None)
            return
        for event, first in self._due_at[hook]:
            follows = first is None or first == self._latest_hook.get(track)
            if follows and not self._timeline.came_since(event, first or hook):
                place = f"between `{first}` and `{hook}`" if first else f"before `{hook}`"
                raise unsupported(trainer, f"which does not call `{SEAMS[event].methods}` {place}")
        self._latest_hook[track] = hook
        self._timeline.mark(hook)
