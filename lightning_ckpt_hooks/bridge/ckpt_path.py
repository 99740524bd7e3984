"""What the Trainer was asked to load.

Lightning turns "last" and "best" into a path before any callback is set up, and before it asks the module for
its own callbacks. So this is the one seam that has to be in place at import.
"""

import inspect
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import (
    ModelCheckpointFacade,
    builtin_callbacks,
    callbacks_of,
    overrides,
    own_callbacks,
)
from lightning_ckpt_hooks.bridge.compat import lightning_classes, require, unsupported
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.patches import Patches, wrap_class


@dataclass
class LoadRequest:
    path: Any = None
    alias: str | None = None
    """Either "last" or "best". Our savers put their answer in `path`."""
    implied: bool = False
    """The user gave no `ckpt_path`."""
    preloaded: bool = False
    """The user had loaded a checkpoint by hand before the call."""
    made_at: float = field(default_factory=time.monotonic)
    is_automatic: bool = False
    """It means "last" through `auto_resume`."""
    launch: Any = None
    """What a callback has prepared before the set-up."""

    def mean_last(self) -> None:
        self.alias, self.is_automatic = "last", True

    def prepare_with(self, launch: Any) -> None:
        self.launch = launch

    def resolve_to(self, path: Any) -> None:
        self.path = path


_requests: "weakref.WeakKeyDictionary[Trainer, LoadRequest]" = weakref.WeakKeyDictionary()
_early_patches: "weakref.WeakKeyDictionary[Trainer, Patches]" = weakref.WeakKeyDictionary()


def take_load_request(trainer: Trainer) -> LoadRequest:
    """Call this once, at set-up. `trainer.ckpt_path` is set only later."""
    connector, request = trainer._checkpoint_connector, _requests.pop(trainer, None)
    require(connector, "_parse_ckpt_path _user_managed _loaded_checkpoint")
    if connector._user_managed:
        return replace(request or LoadRequest(), path=trainer.ckpt_path, alias=None, implied=False)
    if request and connector._loaded_checkpoint and not request.preloaded:
        raise unsupported(trainer, "which loads the checkpoint before it sets up the callbacks")
    return request or _request_on_stack(trainer)


def is_new_call(trainer: Trainer) -> bool:
    """Whether `fit` or the like has been called since the last set-up."""
    return trainer in _requests


def hpc_checkpoint(trainer: Trainer) -> str | None:
    """The newest `hpc_ckpt_N.ckpt`."""
    require(type(trainer._checkpoint_connector), "_hpc_resume_path")
    return trainer._checkpoint_connector._hpc_resume_path


def _request_on_stack(trainer: Trainer) -> LoadRequest:
    """The seam came too late if this package was first imported inside `configure_callbacks`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == trainer.state.fn and frame.f_locals.get("self") is trainer:
            path = frame.f_locals.get("ckpt_path")
            alias = _alias(trainer, path, model_provided=frame.f_locals.get("model") is not None)
            return LoadRequest(None if alias else path, alias, implied=path is None)
    return LoadRequest()


def _alias(trainer: Trainer, path: Any, *, model_provided: bool) -> str | None:
    """What Lightning takes `ckpt_path` to mean, if that is "last" or "best"."""
    if path is not None:
        return path if path in ("last", "best") else None
    connector = trainer._checkpoint_connector
    require(type(connector), "_hpc_resume_path")
    if lightning_classes("plugins.environments.SLURMEnvironment")[0].detect() and connector._hpc_resume_path:
        return None
    if trainer.state.fn == "fit" and builtin_callbacks(trainer, "OnExceptionCheckpoint"):
        return "last"
    return None if model_provided else "best"


def _has_our_saver(trainer: Trainer) -> bool:
    return any(isinstance(each, ModelCheckpointFacade) for each in callbacks_of(trainer))


def _choose(original: Any, connector: Any, *args: Any, **kwargs: Any) -> Any:
    trainer = connector.trainer
    lightnings_choice = partial(original, connector, *args, **kwargs)
    module = trainer.lightning_module
    may_add_ours = module is not None and overrides(module, "configure_callbacks")
    if not may_add_ours and not own_callbacks(trainer):
        return lightnings_choice()
    given = inspect.signature(original).bind(connector, *args, **kwargs).arguments
    alias = _alias(trainer, given["ckpt_path"], model_provided=given["model_provided"])
    require(connector, "_loaded_checkpoint")
    implied, preloaded = given["ckpt_path"] is None, bool(connector._loaded_checkpoint)
    request = _requests[trainer] = LoadRequest(None, alias, implied, preloaded)
    complain = None
    if not alias or not (may_add_ours or _has_our_saver(trainer)):
        request.resolve_to(lightnings_choice())
    elif not _has_our_saver(trainer):
        path, complain = _with_deferred_errors(trainer, lightnings_choice)
        request.resolve_to(path)
    _prepare_early(trainer, request, complain)
    return request.path


def _prepare_early(trainer: Trainer, request: LoadRequest, complain: Callable[[], None] | None) -> None:
    """Lightning adds the module's callbacks, connects the ranks, and makes the loggers choose their runs: no hook."""
    if earlier := _early_patches.pop(trainer, None):  # That call has failed before it came so far.
        earlier.undo()
    patches, connect = _early_patches.setdefault(trainer, Patches()), trainer.strategy.setup_environment

    def connect_and_prepare() -> None:
        _early_patches.pop(trainer).undo()
        if complain and not _has_our_saver(trainer):
            complain()
        connect()
        for each in own_callbacks(trainer) if trainer.state.fn == "fit" else []:
            each._prepare(trainer, request)

    patches.set(trainer.strategy, "setup_environment", connect_and_prepare)


def _with_deferred_errors(trainer: Trainer, choose: Callable[[], Any]) -> tuple[Any, Callable[[], None] | None]:
    """The path, and Lightning's "no file" warning or error, for when we know that the module adds no saver of ours."""
    earlier, patches = list(callbacks_of(trainer)), Patches()

    def complain() -> None:
        patches.set(trainer, "callbacks", earlier)
        try:
            choose()
        finally:
            patches.undo()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            path = choose()
        except ValueError:
            return None, complain
    return path, complain if caught else None


with suppress(RuntimeError):  # A Lightning without this method is refused at set-up, not at import.
    wrap_class(Event.CHOOSE_CKPT_PATH, _choose)
