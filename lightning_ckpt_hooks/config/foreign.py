"""Other trainers' hooks as ours. Each function has the foreign signature and defaults. See docs/configs.md."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.callbacks.best_checkpoint import BestCheckpoint
from lightning_ckpt_hooks.callbacks.best_stats_tracker import BestStatsTracker
from lightning_ckpt_hooks.callbacks.checkpoint_loader import CheckpointLoader
from lightning_ckpt_hooks.callbacks.early_stopper import EarlyStopper
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.log_reducer import LogReducer
from lightning_ckpt_hooks.callbacks.periodic_evaluation import PeriodicEvaluation
from lightning_ckpt_hooks.callbacks.sampler_epoch_setter import SamplerEpochSetter
from lightning_ckpt_hooks.callbacks.submodule_saver import SubmoduleSaver
from lightning_ckpt_hooks.callbacks.tensorboard_stats import TensorBoardStats
from lightning_ckpt_hooks.policy import arguments

# ModelScope


def checkpoint_hook(
    interval: int = 0,
    by_epoch: bool = True,
    save_optimizer: bool = True,
    save_dir: str | None = None,
    save_last: bool = True,
) -> Any:
    interval, by_epoch = arguments.count("interval", interval), arguments.flag("by_epoch", by_epoch)
    return IntervalCheckpoint(
        save_dir,
        every_n_epochs=interval if by_epoch else 0,
        every_n_train_steps=0 if by_epoch else interval,
        save_final=arguments.flag("save_last", save_last),
        save_optimizer=save_optimizer,
    )


def best_ckpt_saver_hook(
    metric_key: str, rule: str = "max", by_epoch: bool = True, save_optimizer: bool = True, save_dir: str | None = None
) -> Any:
    return BestCheckpoint(
        save_dir,
        monitor=arguments.text("metric_key", metric_key),
        mode=arguments.choice("rule", rule, "max", "min"),
        every_n_train_steps=None if arguments.flag("by_epoch", by_epoch) else 1,
        save_optimizer=save_optimizer,
    )


# MindSpore


def _call_with(function: Callable[[Any], Any], argument: Any, module: Any) -> Any:
    return function(argument)


def eval_callback(
    eval_function: Any,
    eval_param_dict: Any,
    interval: int = 1,
    eval_start_epoch: int = 1,
    save_best_ckpt: bool = True,
    ckpt_directory: str = "./",
    best_ckpt_name: str = "best.ckpt",
    metrics_name: str = "acc",
) -> Any:
    evaluation = PeriodicEvaluation(
        partial(_call_with, arguments.function("eval_function", eval_function), eval_param_dict),
        name=metrics_name,
        every_n_epochs=arguments.count("interval", interval, least=1),
        after_epochs=arguments.count("eval_start_epoch", eval_start_epoch),
    )
    best = BestCheckpoint(ckpt_directory, monitor=metrics_name, mode="max", ties="last", filename=best_ckpt_name)
    return [evaluation, best] if arguments.flag("save_best_ckpt", save_best_ckpt) else evaluation


def model_checkpoint(prefix: str = "CKP", directory: str | None = None, keep_checkpoint_max: int = 5) -> Any:
    keep = arguments.count("keep_checkpoint_max", keep_checkpoint_max)
    return IntervalCheckpoint(directory, keep_last=keep or None, filename=f"{prefix}-{{epoch}}-{{step}}")


def time_monitor(data_size: int | None = None) -> Any:
    return LogPrinter(every_n_train_steps=0)


def loss_monitor(per_print_times: int = 1) -> Any:
    return LogPrinter(every_n_train_steps=arguments.count("per_print_times", per_print_times))


# Towhee


def early_stopping_callback(
    monitor: str, min_delta: float = 0, patience: int = 0, mode: str = "max", baseline: float | None = None
) -> Any:
    return EarlyStopper(monitor=monitor, mode=mode, patience=patience, min_delta=min_delta, baseline=baseline)


def model_checkpoint_callback(filepath: str = "./", every_n_epoch: int = -1, every_n_iteration: int = -1) -> Any:
    return IntervalCheckpoint(
        filepath,
        every_n_epochs=max(arguments.count("every_n_epoch", every_n_epoch, least=-1), 0),
        every_n_train_steps=max(arguments.count("every_n_iteration", every_n_iteration, least=-1), 0),
        save_final=False,
    )


def tensorboard_callback(log_dir: str | None = None, comment: str = "") -> Any:
    return TensorBoardStats(every_n_train_steps=1, log_dir=log_dir or (f"runs/{comment}" if comment else None))


def print_callback(step_frequency: int = 16) -> Any:
    return LogPrinter(every_n_train_steps=arguments.count("step_frequency", step_frequency, least=1))


FORMS: dict[str, Callable[..., Any]] = {
    "CheckpointHook": checkpoint_hook,
    "BestCkptSaverHook": best_ckpt_saver_hook,
    "EvalCallBack": eval_callback,
    "ModelCheckpoint": model_checkpoint,
    "TimeMonitor": time_monitor,
    "LossMonitor": loss_monitor,
    "EarlyStoppingCallback": early_stopping_callback,
    "ModelCheckpointCallback": model_checkpoint_callback,
    "TensorBoardCallBack": tensorboard_callback,
    "PrintCallBack": print_callback,
    "ProgressBarCallBack": lambda: [],  # Lightning's own bar is on by default.
    # EGG
    "VisionModelSaver": lambda: SubmoduleSaver(submodule="vision_module.encoder"),
    "DistributedSamplerEpochSetter": SamplerEpochSetter,
}
WITHOUT_ARGUMENTS: dict[str, Callable[[], Any]] = {
    "BestStatsTracker": lambda: BestStatsTracker(monitor="acc", mode="max", also="loss"),  # EGG
}

# DI-engine. A short form stands for a long one: type, position, priority, and the argument that it sets.
SHORT_FORMS = {
    "load_ckpt_before_run": ("load_ckpt", "before_run", 20, "load_path"),
    "save_ckpt_after_iter": ("save_ckpt", "after_iter", 20, "freq"),
    "save_ckpt_after_run": ("save_ckpt", "after_run", 20, None),
    "log_show_after_iter": ("log_show", "after_iter", 20, "freq"),
    "log_reduce_after_iter": ("log_reduce", "after_iter", 10, None),
}


def load_ckpt(position: str = "before_run", load_path: str | None = "") -> Any:
    arguments.choice("position", position, "before_run")
    if load_path is None or load_path == "":
        return []
    loader = CheckpointLoader(load_path, resume=True)
    loader._weights_suffice = True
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


def joined(built: list[tuple[str, Any]]) -> list[Any]:
    """Where two foreign hooks are one callback of ours, keep one: it would save or print twice."""
    savers = [callback for kind, callback in built if kind == "save_ckpt"]
    by_step = next((each for each in savers if not each._save_final), None)
    spare = [each for each in savers if each._save_final] if by_step else []
    if by_step and spare:
        by_step._save_final = True
    if any(isinstance(callback, LogPrinter) and kind != "TimeMonitor" for kind, callback in built):
        spare += [callback for kind, callback in built if kind == "TimeMonitor"]
    return [callback for _, callback in built if callback not in spare]
