"""Lightning's two packages, and the private names that we count on."""

import importlib
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import lightning.pytorch
import pytorch_lightning

PACKAGES = lightning.pytorch, pytorch_lightning
"""The same code under two names, each with classes of its own."""

# What every run reads. A method that we wrap is checked when it is wrapped.
_TRAINER_NAMES = """
    _logger_connector._callback_metrics _logger_connector._logged_metrics _logger_connector.log_metrics
    _logger_connector.should_update_logs _checkpoint_connector.dump_checkpoint _results
    fit_loop._can_stop_early fit_loop._combined_loader fit_loop._data_fetcher fit_loop.epoch_progress
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._num_ready_batches_reached
    fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._should_check_val_fx
    fit_loop.epoch_loop._results fit_loop.epoch_loop.val_loop._combined_loader
    lightning_module._current_fx_name
"""
_unwrapped: list[str] = []


def require(target: Any, names: str) -> None:
    for name in names.split():
        try:
            operator.attrgetter(name)(target)
        except AttributeError:
            raise _unsupported(f"{type(target).__name__}.{name}") from None


def require_support(trainer: Any) -> None:
    if _unwrapped:
        raise _unsupported(_unwrapped[0])
    require(trainer, _TRAINER_NAMES)


def _unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"lightning-ckpt-hooks does not work with Lightning {lightning.__version__}, which has no "
        f"`{name}`. Upgrade lightning-ckpt-hooks, or use Lightning 2.4, 2.5 or 2.6."
    )


def wrap_class(module: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method for all Trainers. For what Lightning does before a callback has met its Trainer.

    The wrapper must leave a Trainer that has none of our callbacks as it is.
    """
    class_name, name = method.split(".")
    for package in PACKAGES:
        try:
            owner = getattr(importlib.import_module(f"{package.__name__}.{module}"), class_name)
            setattr(owner, name, _around(getattr(owner, name), wrapper))
        except (ImportError, AttributeError):
            _unwrapped.append(method)


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def lightning_classes(path: str) -> tuple[Any, ...]:
    """A class from each package, such as "callbacks.EarlyStopping". Empty if this version lacks it."""
    module, _, name = path.rpartition(".")
    modules = (importlib.import_module(f"{package.__name__}.{module}") for package in PACKAGES)
    return tuple(getattr(each, name) for each in modules if hasattr(each, name))


def package_of(trainer: Any) -> Any:
    return next(package for package in PACKAGES if isinstance(trainer, package.Trainer))


def is_ours(callback: Any) -> bool:
    return hasattr(callback, "_join")


def builtin_callbacks(callbacks: list[Any], *class_names: str) -> list[Any]:
    """The callbacks of these Lightning classes that are not ours."""
    classes = tuple(each for name in class_names for each in lightning_classes(f"callbacks.{name}"))
    return [each for each in callbacks if isinstance(each, classes) and not is_ours(each)]


def overrides(target: Any, hook: str) -> bool:
    """Whether a module or a callback has code for a hook that is not Lightning's empty default."""
    module = getattr(getattr(target, hook, None), "__module__", None) or ""
    return not module.endswith((".core.hooks", ".callbacks.callback"))


def has_epoch_end_code(trainer: Any) -> bool:
    """Whether the end of a training epoch may still log a value or change the weights."""
    passive = builtin_callbacks(trainer.callbacks, "ProgressBar", "Timer", "ModelCheckpoint", "EarlyStopping")
    others = [each for each in trainer.callbacks if each not in passive]
    return any(overrides(each, "on_train_epoch_end") for each in (trainer.lightning_module, *others))


def hooks_of(callback: Any) -> list[str]:
    names = (name for name in vars(lightning.pytorch.Callback) if name.startswith(("on_", "setup", "teardown")))
    return [name for name in names if overrides(callback, name)]


def in_lightning_order(callbacks: list[Any]) -> list[Any]:
    for connector in lightning_classes("trainer.connectors.callback_connector._CallbackConnector"):
        callbacks = connector._reorder_callbacks(callbacks)
    return callbacks
