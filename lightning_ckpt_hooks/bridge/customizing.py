"""Ways of customizing a `ModelCheckpoint` that our savers ignore."""

from collections.abc import Iterator

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of

_CONSTANTS = {
    "CHECKPOINT_JOIN_CHAR": "-",
    "CHECKPOINT_EQUALS_CHAR": "=",
    "CHECKPOINT_NAME_LAST": "last",
    "FILE_EXTENSION": ".ckpt",
    "STARTING_VERSION": 1,
}
_SETTINGS = """
    _every_n_train_steps _every_n_epochs _train_time_interval _save_on_train_epoch_end _enable_version_counter
    every_n_train_steps train_time_interval save_on_train_epoch_end enable_version_counter keep_last
"""
_STEPS_OF_A_SAVE = [
    name
    for name, member in vars(ModelCheckpoint).items()
    if callable(member) and name not in dir(Callback) and name != "to_yaml"
]
_SAVING_HOOKS = "on_train_batch_end", "on_train_epoch_end", "on_validation_end"
"""A stock saver saves in these, so a subclass chooses when to save by calling `super()` or not."""
_PACKAGES = "lightning", "pytorch_lightning", "lightning_ckpt_hooks"


def ignored_overrides(saver: object, trainer: Trainer) -> Iterator[str]:
    """The names of the overrides and assignments that a stock saver would follow."""
    yield from (name for name, value in _CONSTANTS.items() if getattr(saver, name) != value)
    yield from (name for name in (*_SETTINGS.split(), *_STEPS_OF_A_SAVE) if _is_users(saver, name))
    for name in _SAVING_HOOKS:
        code = getattr(getattr(type(saver), name), "__code__", None)
        if code and _is_users(saver, name) and name in code.co_names:
            yield f"super().{name}"
    if _is_users(trainer, "save_checkpoint"):
        yield f"{type(trainer).__name__}.save_checkpoint"


def _is_users(target: object, name: str) -> bool:
    classes = (each for each in type(target).__mro__ if each.__module__.partition(".")[0] not in _PACKAGES)
    return any(name in vars(each) for each in (target, *classes))


def why_not_listed(callback: object, trainer: Trainer) -> str:
    """The error for a callback that is not in the Trainer's list: it is wrapped by another, or was removed."""
    classes = (kind for each in callbacks_of(trainer) for kind in type(each).__mro__)
    if any(kind.__module__.startswith("finetuning_scheduler.") for kind in classes):
        return (
            f"finetuning-scheduler allows no saver but its own, and has removed {type(callback).__name__}. Take "
            "IntervalCheckpoint and BestCheckpoint out of `callbacks`, and save with its `FTSCheckpoint`."
        )
    return f"{type(callback).__name__} must itself stand in the Trainer's list of callbacks."
