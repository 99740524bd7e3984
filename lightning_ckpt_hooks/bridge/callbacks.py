"""Base classes that count as callbacks in both of Lightning's packages, and questions about other callbacks."""

import inspect
import signal
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import lightning.pytorch.callbacks as unified
import pytorch_lightning.callbacks as standalone
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.compat import lightning_classes, require
from lightning_ckpt_hooks.torch_state.attributes import is_users

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback

    class ModelCheckpointFacade(_Callback): ...

else:

    class _Callback(unified.Callback, standalone.Callback):
        pass

    class ModelCheckpointFacade(unified.ModelCheckpoint, standalone.ModelCheckpoint):
        """Loggers and tools look for a `ModelCheckpoint`. All its hooks are put back to doing nothing."""

        def __init__(self):
            pass

        def _find_last_checkpoints(self, trainer):
            return set()  # `loading/resolver.py` finds our files.

        @property
        def _last_global_step_saved(self):
            return self._files.view.newest_step  # `LitLogger` names a model's version after it.

        @_last_global_step_saved.setter
        def _last_global_step_saved(self, step):
            """Tools reset a stock saver's, to make it save a step again. Ours looks at its files."""

    for _name in vars(unified.ModelCheckpoint).keys() & vars(unified.Callback).keys():
        if not _name.startswith("_"):
            setattr(ModelCheckpointFacade, _name, vars(unified.Callback)[_name])


class OwnCallback(_Callback):
    """Any callback of this package."""

    _signals: tuple[signal.Signals, ...] = ()
    """The signals that the launching process of `ddp_spawn` passes on to its ranks."""
    _exit_status: int | None = None
    """A status with which this callback may end the ranks, and the launching process then ends too."""
    _spawn_results: tuple[str, ...] = ()
    """The attributes that `ddp_spawn` brings back to the launching process."""

    def _prepare(self, trainer: Trainer, request: Any) -> None:
        """Called on all ranks as `fit` begins, before the loggers start, if this package was imported by then."""

    def _see_others(self, trainer: Trainer) -> None:
        """Inspect the Trainer's other callbacks. Called at set-up, and in `ddp_spawn`'s launching process."""


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def own_callbacks(trainer: Trainer) -> list[OwnCallback]:
    return [each for each in callbacks_of(trainer) if isinstance(each, OwnCallback)]


def builtin_callbacks(trainer: Trainer, *class_names: str) -> list[Any]:
    """The Trainer's callbacks of these Lightning classes that are not ours."""
    classes = tuple(each for name in class_names for each in lightning_classes(f"callbacks.{name}"))
    return [each for each in callbacks_of(trainer) if isinstance(each, classes) and not isinstance(each, OwnCallback)]


def overrides(target: object, hook: str) -> bool:
    """Whether a module or a callback has code for a hook that is not Lightning's empty default."""
    method: Any = getattr(target, hook, None)
    module = getattr(inspect.unwrap(method), "__module__", None) or ""
    return not module.endswith((".core.hooks", ".core.module", ".callbacks.callback", "nn.modules.module"))


def has_code_for(trainer: Trainer, hooks: str, but: str = "") -> bool:
    """Whether the module or a callback may log a value or change the weights in one of these hooks."""
    passive = builtin_callbacks(trainer, "ProgressBar", "Timer", "ModelCheckpoint", "EarlyStopping", *but.split())
    others = [each for each in callbacks_of(trainer) if each not in passive]
    targets = trainer.lightning_module, *others
    return any(overrides(each, hook) for each in targets for hook in hooks.split() if hasattr(type(each), hook))


def may_edit_checkpoints(trainer: Trainer) -> bool:
    known = [*own_callbacks(trainer), *builtin_callbacks(trainer, "WeightAveraging")]
    others = [each for each in callbacks_of(trainer) if each not in known]
    return any(overrides(each, "on_save_checkpoint") for each in (trainer.lightning_module, *others))


def may_change_weights_in_dump(trainer: Trainer) -> bool:
    """Whether code from outside torch and Lightning runs in a checkpoint's dump, after that of the weights."""
    schedulers = (each.scheduler for each in trainer.lr_scheduler_configs)
    owners = trainer.datamodule, trainer.precision_plugin, *callbacks_of(trainer), *trainer.optimizers, *schedulers  # type: ignore[attr-defined]
    methods = [getattr(each, "state_dict", None) for each in owners]
    methods += [type(trainer.strategy).optimizer_state, trainer.precision_plugin.on_save_checkpoint]
    names = "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
    has_hooks = any(vars(each).get(name) for each in trainer.optimizers for name in names)
    return has_hooks or may_edit_checkpoints(trainer) or any(is_users(each) for each in methods if each)


def may_save_state(trainer: Trainer) -> bool:
    """Whether the user has code that could put an attribute into a checkpoint."""
    owners = trainer.lightning_module, trainer.datamodule, *callbacks_of(trainer)  # type: ignore[attr-defined]
    hooks = "on_save_checkpoint", "state_dict"
    methods = [getattr(each, name, None) for each in owners for name in hooks]
    methods += [each.get_extra_state for each in trainer.lightning_module.modules()]
    packages = (
        str(getattr(inspect.unwrap(each), "__module__", "")).partition(".")[0] for each in filter(None, methods)
    )
    return not set(packages) <= {"torch", "lightning", "pytorch_lightning", "lightning_ckpt_hooks"}


def hooks_of(callback: object) -> list[str]:
    names = (name for name in vars(unified.Callback) if name.startswith(("on_", "setup", "teardown")))
    return [name for name in names if overrides(callback, name)]


def in_lightning_order(callbacks: Iterable[Any]) -> list[Any]:
    ordered = list(callbacks)
    for connector in lightning_classes("trainer.connectors.callback_connector._CallbackConnector"):
        require(connector, "_reorder_callbacks")  # A Trainer would sort them too, but making one has side effects.
        ordered = connector._reorder_callbacks(ordered)
    return ordered


def averaged_modules(trainer: Trainer) -> list[nn.Module]:
    """The copies that `WeightAveraging` validates. It has no public accessor for them."""
    modules = []
    for averaging in builtin_callbacks(trainer, "WeightAveraging"):
        require(averaging, "_average_model")
        if averaging._average_model is not None:
            modules.append(averaging._average_model.module)
    return modules


def swa_modules(trainer: Trainer) -> list[nn.Module]:
    found = (vars(each).get("_average_model") for each in builtin_callbacks(trainer, "StochasticWeightAveraging"))
    return [each for each in found if each is not None]


def lottery_tickets(trainer: Trainer) -> list[tuple[nn.Module, nn.Module, str]]:
    """What `ModelPruning` resets: a module, its first version, and the parameter's name. It has no accessor."""
    found = []
    for pruning in builtin_callbacks(trainer, "ModelPruning"):
        require(pruning, "_original_layers _parameters_to_prune")
        for layer in (pruning._original_layers or {}).values():
            found += [(pruning._parameters_to_prune[index][0], layer["data"], name) for index, name in layer["names"]]
    return found


def rename_finetuned(trainer: Trainer, rename: Callable[[str], str]) -> None:
    """`BaseFinetuning` rebuilds the optimizers' groups from the names of their parameters."""
    for finetuning in builtin_callbacks(trainer, "BaseFinetuning"):
        for groups in vars(finetuning).get("_internal_optimizer_metadata", {}).values():
            for group in groups:
                group["params"] = list(map(rename, group["params"]))


def builtin_last_checkpoints(trainer: Trainer) -> list[str]:
    """The `last.ckpt` files of stock savers. Their `dirpath` alone does not tell the names."""
    paths = []
    for saver in builtin_callbacks(trainer, "ModelCheckpoint"):
        require(saver, "_find_last_checkpoints")
        paths += saver._find_last_checkpoints(trainer)
    return paths
