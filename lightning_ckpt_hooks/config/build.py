"""`build_callbacks` and `register_callback`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.callbacks.best_checkpoint import BestCheckpoint
from lightning_ckpt_hooks.callbacks.best_stats_tracker import BestStatsTracker
from lightning_ckpt_hooks.callbacks.checkpoint_loader import CheckpointLoader
from lightning_ckpt_hooks.callbacks.checkpoint_mirror import CheckpointMirror
from lightning_ckpt_hooks.callbacks.early_stopper import EarlyStopper
from lightning_ckpt_hooks.callbacks.exact_resume import ExactResume
from lightning_ckpt_hooks.callbacks.exact_validation import ExactValidation
from lightning_ckpt_hooks.callbacks.function_hook import FunctionHook
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.log_reducer import LogReducer
from lightning_ckpt_hooks.callbacks.periodic_evaluation import PeriodicEvaluation
from lightning_ckpt_hooks.callbacks.sampler_epoch_setter import SamplerEpochSetter
from lightning_ckpt_hooks.callbacks.submodule_saver import SubmoduleSaver
from lightning_ckpt_hooks.callbacks.tensorboard_stats import TensorBoardStats
from lightning_ckpt_hooks.config import files, foreign
from lightning_ckpt_hooks.config.calling import as_number, as_truth, call
from lightning_ckpt_hooks.config.foreign import di_engine, modelscope, notes, towhee
from lightning_ckpt_hooks.config.foreign.notes import Note
from lightning_ckpt_hooks.messages import did_you_mean, listed
from lightning_ckpt_hooks.policy import arguments

C = TypeVar("C", bound=type)
_DEFAULT_PRIORITY = 100
_MAX_DEPTH = 32
_CALLBACK = lightning_classes("callbacks.Callback")
_SECTIONS = "callbacks", "hooks", "hook"

_OURS = (
    BestCheckpoint,
    BestStatsTracker,
    CheckpointLoader,
    EarlyStopper,
    ExactResume,
    ExactValidation,
    CheckpointMirror,
    FunctionHook,
    IntervalCheckpoint,
    LogPrinter,
    LogReducer,
    PeriodicEvaluation,
    SamplerEpochSetter,
    SubmoduleSaver,
    TensorBoardStats,
)

_types: dict[str, Callable[..., Any]] = {**{each.__name__: each for each in _OURS}, **foreign.FORMS}


class _Entry(NamedTuple):
    place: str
    fields: Any
    """A mapping with a `type`, a callback, a Note, or None for a hook that is turned off."""
    name: str | None = None
    """The entry's key, if it came from a dict. A later entry with the same key replaces it."""


def register_callback(name: str) -> Callable[[C], C]:
    """A class decorator that lets configs name your own callback.

    >>> from lightning.pytorch import Callback
    >>> @register_callback("Greeter")
    ... class Greeter(Callback): ...
    >>> type(build_callbacks([{"type": "Greeter"}])[0]).__name__
    'Greeter'
    """
    arguments.text("name", name)

    def register(kind: C) -> C:
        if not (isinstance(kind, type) and issubclass(kind, _CALLBACK)):
            raise TypeError(f"`register_callback` takes a subclass of Lightning's Callback, not {kind!r}.")
        taken = _types.get(name, kind)
        is_redefined = (taken.__module__, taken.__qualname__) == (kind.__module__, kind.__qualname__)  # In a notebook.
        if not is_redefined:
            raise ValueError(f"The name {name!r} is already registered, for {taken.__module__}.{taken.__qualname__}.")
        _types[name] = kind
        return kind

    return register


def build_callbacks(config: Any, *more: Any) -> list[Any]:
    """The list for `Trainer(callbacks=...)` from lists, dicts, OmegaConf nodes, or YAML or JSON files.

    Several configs are merged: their entries add up, and a later dict key replaces an earlier one.

    >>> [type(each).__name__ for each in build_callbacks({"log_show_after_iter": 100, "log_reduce_after_iter": True})]
    ['LogReducer', 'LogPrinter']
    """
    entries: dict[object, _Entry] = {}
    for number, each in enumerate((config, *more), start=1):
        if isinstance(each, str | os.PathLike):
            found = _entries(files.read(each), os.fspath(each), in_file=True)
        else:
            found = _entries(each, f"config {number}" if more else "config", in_file=False)
        entries.update((entry.name or object(), entry) for entry in found)
    built = []
    for entry in entries.values():
        with _naming(entry.place, TypeError, ValueError, OverflowError):
            built += _build(entry.fields)
    notes.give(made for _, _, made in built if isinstance(made, Note))
    built.sort(key=lambda each: each[0])
    return foreign.joined([(kind, made) for _, kind, made in built if not isinstance(made, Note)])


@contextmanager
def _naming(place: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"{place}: {error}") from error


def _entries(node: Any, place: str, *, in_file: bool, depth: int = 0) -> Iterator[_Entry]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{place} is nested deeper than {_MAX_DEPTH} levels.")
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(node):
        with _naming(place, omegaconf.errors.OmegaConfBaseException):
            node = omegaconf.OmegaConf.to_container(node, resolve=True, throw_on_missing=True)

    def inside(child: Any, step: str) -> Iterator[_Entry]:
        return _entries(child, place + step, in_file=in_file, depth=depth + 1)

    if not in_file and (isinstance(node, os.PathLike) or (isinstance(node, str) and node.endswith(files.SUFFIXES))):
        yield from _entries(files.read(node), os.fspath(node), in_file=True)
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            for entry in inside(child, f"[{index}]"):
                # List items are appended. Keys override each other only in a Python list of whole configs.
                adds = entry.fields is not None and (in_file or entry.name in _types)
                yield entry._replace(name=None) if adds else entry
    elif isinstance(node, str):
        yield _Entry(place, {"type": node})
    elif isinstance(node, (*_CALLBACK, Note)) or (isinstance(node, Mapping) and "type" in node):
        yield _Entry(place, node)
    elif isinstance(node, Mapping) and (towhee.is_trainer_file(node) or modelscope.is_configuration(node)):
        with _naming(place, ValueError):
            parts = (towhee if towhee.is_trainer_file(node) else modelscope).hooks_in(node)
        for step, child in parts.items():
            yield from inside(child, step)
    elif isinstance(node, Mapping):
        for key, value in node.items():
            yield from inside(value, f".{key}") if key in _SECTIONS else [_named(key, value, f"{place}.{key}")]
    elif node is not None:
        raise ValueError(f"{place}: expected an entry with a `type`, or a list or dict of entries, not {node!r}.")


def _named(key: Any, value: Any, place: str) -> _Entry:
    if isinstance(value, _CALLBACK) or (isinstance(value, Mapping) and "type" in value):
        return _Entry(place, value, key)
    value = as_truth(value)
    if key in di_engine.SHORT_FORMS:
        kind, position, priority, argument = di_engine.SHORT_FORMS[key]
        if value is None or value is False:
            return _Entry(place, None, key)
        if argument is None and value is not True:
            raise ValueError(f"{place}: expected true or false, not {value!r}.")
        own = {argument: value} if argument else {}
        return _Entry(place, {"type": kind, "position": position, "priority": priority, **own}, key)
    if key in towhee.SHORT_FORMS and key not in _types:
        if not (towhee.is_off(value) or isinstance(value, Mapping)):
            raise ValueError(f"{place}: expected a dict of arguments, or `no`, not {value!r}.")
        return _Entry(place, None if towhee.is_off(value) else {"type": towhee.SHORT_FORMS[key], **value}, key)
    if key in _types and (value is None or isinstance(value, bool | Mapping)):
        return _Entry(
            place, None if value is False else {"type": key, **(value if isinstance(value, Mapping) else {})}, key
        )
    if value is False:
        return _Entry(place, None, key)
    known = ["type", *_SECTIONS, "callback", *di_engine.SHORT_FORMS, *towhee.SHORT_FORMS, *_types]
    raise ValueError(f"{place}: {key!r} is not a known hook, and the entry has no `type`.{did_you_mean(key, known)}")


def _build(fields: Any) -> list[tuple[float, str, Any]]:
    if not isinstance(fields, Mapping):
        return [] if fields is None else [(_DEFAULT_PRIORITY, "", fields)]
    given = dict(fields)
    kind = arguments.text("type", given.pop("type")).strip()
    priority = _priority(given.pop("priority", None))
    if kind not in _types and kind in modelscope.WITHOUT_COUNTERPART:
        raise ValueError(
            f"ModelScope's {kind} has no counterpart here. Remove it, or write a callback that does its work and "
            "give it this name with `register_callback`."
        )
    if kind not in _types:
        raise ValueError(f"Unknown type {kind!r}.{did_you_mean(kind, _types)} Known: {listed(_types, limit=99)}.")
    factory = _types[kind] if given else foreign.WITHOUT_ARGUMENTS.get(kind, _types[kind])
    if kind in modelscope.SAVERS:
        given = {name: value for name, value in given.items() if name not in modelscope.HUB_ARGUMENTS}
    if kind in di_engine.LONG_FORMS:
        given.pop("name", None)
        extra = given.pop("ext_args", None) or {}
        if not isinstance(extra, Mapping):
            raise ValueError(f"`ext_args` must be a dict, not {extra!r}.")
        given.update(extra)
    made = call(kind, factory, given)
    return [(priority, kind, callback) for callback in (made if isinstance(made, list) else [made])]


def _priority(value: Any) -> float:
    if isinstance(value := as_number(value), str):
        return modelscope.PRIORITIES[arguments.choice("priority", value.strip().upper(), *modelscope.PRIORITIES)]
    return _DEFAULT_PRIORITY if value is None else arguments.number("priority", value, least=0)
