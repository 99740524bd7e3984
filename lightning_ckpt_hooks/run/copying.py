"""A copy or a pickle of a callback is its arguments. Hyperparameters carry such copies into every checkpoint."""

import sys
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.formats.earlier_callbacks import (
    EARLIER_ATTRIBUTES,
    PACKAGE,
    WithoutModule,
    is_hook,
)
from lightning_ckpt_hooks.formats.upgrade import CALLBACK_DEFAULTS

_ARGUMENTS = "__arguments__"
"""The key of the constructor arguments in a pickled state. It is stored in checkpoints."""
_OF_ANY_RUN = "_run", "_run_id", "_final_state", "log", "log_dict"
"""Lightning sets the last two, to methods of the module."""


class CopiedAsArguments:
    _of_a_run: tuple[str, ...] = ()
    """The attributes that a run sets, and the constructor does not."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(f"{PACKAGE}.") and cls.__name__ in sys.modules[PACKAGE].__all__:
            cls.__module__ = PACKAGE  # So that no file depends on where the class is defined.

    def _arguments(self) -> dict[str, Any]:
        """What would build this callback as it stands, as plain data."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), _ARGUMENTS: self._arguments()}
        if get_spawning_popen():  # The ranks of `ddp_spawn` go on with this callback, and with what it knows.
            return state
        own = {*vars(self._built_from(state[_ARGUMENTS])), *_OF_ANY_RUN, *self._of_a_run}
        own.discard("_stored_arguments")  # A saver knows its files by this text, which tells None from 0.
        return {name: value for name, value in state.items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if _ARGUMENTS in state else self._upgraded(state)
        vars(self).update(vars(self._built_from(state.pop(_ARGUMENTS))) | state)

    def _built_from(self, arguments: dict[str, Any]) -> Any:
        """A callback of our own class: a subclass may have another constructor."""
        return next(kind for kind in type(self).__mro__ if kind.__module__ == PACKAGE)(**arguments)

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Releases before 0.3.0 pickled all attributes, and with them the hooks that a run had wrapped or muted."""
        earlier = object.__new__(type(self))
        vars(earlier).update(CALLBACK_DEFAULTS | state)
        arguments = type(self)._arguments(earlier)
        if getattr(arguments.get("fn"), "func", None) is WithoutModule:
            arguments["fn"], state = partial(*arguments["fn"].args), {**state, "_passes_module": False}
        own = {*vars(self._built_from(arguments)), *_OF_ANY_RUN, *EARLIER_ATTRIBUTES}
        users = {name: value for name, value in state.items() if name not in own and not is_hook(self, name)}
        return {**users, _ARGUMENTS: arguments}


def without_credentials(node: Any) -> Any:
    """Hyperparameters to store: our callbacks among them lose the secrets of their URLs. The given ones are kept."""
    if isinstance(node, CopiedAsArguments):
        if all(without_secrets(each) is each for each in node._arguments().values() if isinstance(each, str)):
            return node
        state: Any = node.__reduce_ex__(2)[2]  # Unlike `__getstate__`, this lacks the hooks that a run has wrapped.
        clean = object.__new__(type(node))
        clean.__setstate__({**state, _ARGUMENTS: without_secrets(state[_ARGUMENTS])})
        return clean
    if isinstance(node, dict | list | tuple):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        if changed := {key: new for key, each in items if (new := without_credentials(each)) is not each}:
            return {**node, **changed} if isinstance(node, dict) else [changed.get(*each) for each in enumerate(node)]
    return node
