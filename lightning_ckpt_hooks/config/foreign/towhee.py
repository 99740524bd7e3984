"""Towhee's callbacks, and its trainer files."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_ckpt_hooks.callbacks.early_stopper import EarlyStopper
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.tensorboard_stats import TensorBoardStats
from lightning_ckpt_hooks.config.foreign.notes import Note
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.metric_names import direction_of


def early_stopping_callback(
    monitor: str, min_delta: float = 0, patience: int = 0, mode: str | None = None, baseline: float | None = None
) -> Any:
    min_delta = abs(arguments.number("min_delta", min_delta))
    mode = direction_of(arguments.text("monitor", monitor), "Give `mode`.") if mode is None else mode
    return EarlyStopper(monitor=monitor, mode=mode, patience=patience, min_delta=min_delta, baseline=baseline)


def model_checkpoint_callback(filepath: str | None = "./", every_n_epoch: int = -1, every_n_iteration: int = -1) -> Any:
    return IntervalCheckpoint(
        filepath,
        every_n_epochs=max(arguments.count("every_n_epoch", every_n_epoch, least=-1), 0),
        every_n_train_steps=max(arguments.count("every_n_iteration", every_n_iteration, least=-1), 0),
        save_final=False,
    )


def tensorboard_callback(log_dir: str | None = None, comment: str = "") -> Any:
    return TensorBoardStats(every_n_train_steps=1, log_dir=log_dir or (f"runs/{comment}" if comment else None))


def print_callback(step_frequency: int = 16, total_epoch_num: float | None = None) -> Any:
    printer = LogPrinter(every_n_train_steps=arguments.count("step_frequency", step_frequency, least=1))
    return [printer, *_epoch_count(total_epoch_num)]


def progress_bar_callback(total_epoch_num: float | None = None, train_dataloader: Any = None) -> Any:
    return _epoch_count(total_epoch_num)  # Lightning's own bar is on by default.


def _epoch_count(epochs: float | None) -> list[Note]:
    if epochs is None:
        return []
    return [Note("total_epoch_num", f"pass `Trainer(max_epochs={arguments.number('total_epoch_num', epochs):g})`")]


FORMS: dict[str, Callable[..., Any]] = {
    "EarlyStoppingCallback": early_stopping_callback,
    "ModelCheckpointCallback": model_checkpoint_callback,
    "TensorBoardCallBack": tensorboard_callback,
    "PrintCallBack": print_callback,
    "ProgressBarCallBack": progress_bar_callback,
}
SHORT_FORMS = {
    "early_stopping": "EarlyStoppingCallback",
    "model_checkpoint": "ModelCheckpointCallback",
    "tensorboard": "TensorBoardCallBack",
}
"""The keys of a trainer file's `callback` section."""
_OTHER_SECTIONS = "train", "device", "learning", "logging", "metrics"


def is_off(value: Any) -> bool:
    return value is None or value is False or value in ("no", "null", "None")


def is_trainer_file(node: Mapping[Any, Any]) -> bool:
    section = node.get("callback", False)
    return section is None or (isinstance(section, Mapping) and "type" not in section)


def hooks_in(node: Mapping[Any, Any]) -> dict[str, Any]:
    """The hook configs in a trainer file, by path."""
    train, logging = _section(node, "train"), _section(node, "logging")
    section = dict(_section(node, "callback"))
    found: dict[str, Any] = {"": {key: each for key, each in node.items() if key not in ("callback", *_OTHER_SECTIONS)}}
    if isinstance(old := section.pop("args", None), Mapping):
        if not all(map(is_off, old.values())):
            raise ValueError("`callback.args` has no counterpart. List the callbacks by `type` under `callbacks`.")
        found[".callback.args"] = Note("callback.args", "it names none. Towhee no longer reads this older layout")
    if isinstance(saver := section.get("model_checkpoint"), Mapping) and "type" not in saver:
        section["model_checkpoint"] = {"filepath": train.get("output_dir"), **saver}
    if not is_off(steps := logging.get("print_steps")):
        found[".logging.print_steps"] = {"type": "PrintCallBack", "step_frequency": steps}
    if train.get("load_best_model_at_end") is True:
        found[".train"] = Note("load_best_model_at_end", 'add BestCheckpoint, and pass `ckpt_path="best"` to `test`')
    return {**found, ".callback": section}


def _section(node: Mapping[Any, Any], key: str) -> Mapping[Any, Any]:
    return section if isinstance(section := node.get(key), Mapping) else {}
