"""MindSpore's callbacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.callbacks.best_checkpoint import BestCheckpoint
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.periodic_evaluation import PeriodicEvaluation
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.metric_names import direction_of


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
        partial(arguments.function("eval_function", eval_function), eval_param_dict),
        name=metrics_name,
        every_n_epochs=arguments.count("interval", interval, least=1),
        after_epochs=arguments.count("eval_start_epoch", eval_start_epoch),
    )
    evaluation._call_without_module()
    if not arguments.flag("save_best_ckpt", save_best_ckpt):
        return evaluation
    mode = direction_of(metrics_name, "Choose another `metrics_name`.")
    return [
        evaluation,
        BestCheckpoint(ckpt_directory, monitor=metrics_name, mode=mode, ties="last", filename=best_ckpt_name),
    ]


def model_checkpoint(prefix: str = "CKP", directory: str | None = None, keep_checkpoint_max: int = 5) -> Any:
    keep = arguments.count("keep_checkpoint_max", keep_checkpoint_max)
    return IntervalCheckpoint(directory, keep_last=keep or None, filename=f"{prefix}-{{epoch}}-{{step}}")


def time_monitor(data_size: int | None = None) -> Any:
    return LogPrinter(every_n_train_steps=0)


def loss_monitor(per_print_times: int = 1) -> Any:
    return LogPrinter(every_n_train_steps=arguments.count("per_print_times", per_print_times))


FORMS: dict[str, Callable[..., Any]] = {
    "EvalCallBack": eval_callback,
    "ModelCheckpoint": model_checkpoint,
    "TimeMonitor": time_monitor,
    "LossMonitor": loss_monitor,
}
