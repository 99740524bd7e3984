"""DI-engine's hooks."""

from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.callbacks.checkpoint_loader import CheckpointLoader
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.log_reducer import LogReducer
from lightning_ckpt_hooks.policy import arguments

SHORT_FORMS = {
    "load_ckpt_before_run": ("load_ckpt", "before_run", 20, "load_path"),
    "save_ckpt_after_iter": ("save_ckpt", "after_iter", 20, "freq"),
    "save_ckpt_after_run": ("save_ckpt", "after_run", 20, None),
    "log_show_after_iter": ("log_show", "after_iter", 20, "freq"),
    "log_reduce_after_iter": ("log_reduce", "after_iter", 10, None),
}
"""A short form stands for a long one: type, position, priority, and the argument that it sets."""


def load_ckpt(position: str = "before_run", load_path: str | None = "") -> Any:
    arguments.choice("position", position, "before_run")
    if load_path is None or load_path == "":
        return []
    loader = CheckpointLoader(load_path, resume=True)
    loader._let_weights_suffice()
    return loader


def save_ckpt(position: str = "after_iter", freq: int = 1) -> Any:
    if arguments.choice("position", position, "after_iter", "after_run") == "after_run":
        return IntervalCheckpoint(every_n_epochs=0)
    return IntervalCheckpoint(every_n_train_steps=arguments.count("freq", freq, least=1), save_final=False)


def log_show(position: str = "after_iter", freq: int = 1) -> Any:
    arguments.choice("position", position, "after_iter")
    return LogPrinter(every_n_train_steps=arguments.count("freq", freq, least=1))


def log_reduce(position: str = "after_iter", freq: int = 1) -> Any:
    arguments.choice("position", position, "after_iter")
    return LogReducer()


LONG_FORMS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (load_ckpt, save_ckpt, log_show, log_reduce)
}
