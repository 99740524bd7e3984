"""Releases before 0.3.0 pickled a callback with the private classes that it held. Such files must still open."""

import copy
import pickle
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

PACKAGE = "lightning_ckpt_hooks"
EARLIER_ATTRIBUTES = frozenset(
    """
    _arguments _best_epoch _best_path _board _candidate _clock _default_dirpath _due _epoch_due _epoch_start _farewell
    _final_done _granted _handover _in_batch_end_hook _iterator_epoch _names_metrics _newest_score _owner _reported
    _requested _resumer _scores _since _start _started_step _template _wanted _warned _window last_model_path
    """.split()  # noqa: SIM905
)
"""What those releases kept on a callback, beside what a constructor sets today."""


class _Fields:
    """Stands in for any private class. It has the attributes that the object had."""

    def __init__(self, *args: object) -> None:
        pass


class WithoutModule:
    """Marks a `partial` whose arguments were a function and all that it takes."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(f"{PACKAGE}."):
            return super().find_class(module, name)
        if module.startswith(f"{PACKAGE}.callbacks.") and name in super().find_class(PACKAGE, "__all__"):
            return super().find_class(PACKAGE, name)
        # `_unchanged` stood for a method that we had wrapped, and `_call_with` for MindSpore's evaluation function.
        return {"_unchanged": copy.copy, "_call_with": WithoutModule}.get(name, _Fields)


@contextmanager
def reading_earlier_callbacks() -> Iterator[None]:
    """Patch our unpickler into `torch.load`, since strategies and plugins give no way to pass `pickle_module`."""
    serialization: Any = torch.serialization
    own, ours = serialization.pickle, types.ModuleType("pickle")
    vars(ours).update(vars(own), Unpickler=_Unpickler)
    serialization.pickle = ours
    try:
        yield
    finally:
        serialization.pickle = own


def restore_hooks(node: Any) -> None:
    """In other people's callbacks, a hook that 0.1.0 had wrapped was pickled as None."""
    if isinstance(node, dict | list | tuple):
        for each in node.values() if isinstance(node, dict) else node:
            restore_hooks(each)
    elif hasattr(type(node), "on_train_epoch_end"):
        for name in [name for name, value in vars(node).items() if value is None and is_hook(node, name)]:
            del vars(node)[name]


def is_hook(callback: object, name: str) -> bool:
    return name == "teardown" or (name.startswith("on_") and hasattr(type(callback), name))
