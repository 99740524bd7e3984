"""ModelScope's hooks, and its `configuration.json`."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_ckpt_hooks.callbacks.best_checkpoint import BestCheckpoint
from lightning_ckpt_hooks.callbacks.checkpoint_loader import CheckpointLoader
from lightning_ckpt_hooks.callbacks.early_stopper import EarlyStopper
from lightning_ckpt_hooks.callbacks.interval_checkpoint import IntervalCheckpoint
from lightning_ckpt_hooks.callbacks.log_printer import LogPrinter
from lightning_ckpt_hooks.callbacks.tensorboard_stats import TensorBoardStats
from lightning_ckpt_hooks.config.foreign.notes import Note
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.metric_names import direction_of

PRIORITIES = {
    **{"HIGHEST": 0, "VERY_HIGH": 10, "HIGH": 30, "ABOVE_NORMAL": 40, "NORMAL": 50},
    **{"BELOW_NORMAL": 60, "LOW": 70, "VERY_LOW": 90, "LOWEST": 100},
}
SAVERS = "CheckpointHook", "BestCkptSaverHook"
HUB_ARGUMENTS = "hub_repo_id", "hub_token", "private_hub", "hub_revision", "upload_strategy", "output_sub_dir"
"""ModelScope's savers accept these arguments, which have no effect without `push_to_hub`."""
WITHOUT_COUNTERPART = "SparsityHook", "ClipClampLogitScaleHook", "MegatronHook", "SwiftHook"


def _unit(name: str, strategy: str | bool | None, by_epoch: bool | None) -> str:
    """`by_epoch` is the older argument, and wins."""
    if by_epoch is not None:
        return "by_epoch" if arguments.flag("by_epoch", by_epoch) else "by_step"
    if strategy is False:  # YAML parses `no` as False.
        return "no"
    return arguments.choice(name, strategy or "by_epoch", "by_epoch", "by_step", "no")


def _place(save_dir: str | None, output_dir: str | None, push_to_hub: bool) -> tuple[str | None, list[Note]]:
    if push_to_hub:
        raise ValueError("`push_to_hub` has no counterpart. CheckpointMirror copies checkpoints to any fsspec URL.")
    if save_dir and output_dir:
        return save_dir, [Note("output_dir", "`ckpt-hooks export` writes the weights of a file in `save_dir` there")]
    return output_dir if save_dir is None else save_dir, []


def checkpoint_hook(
    interval: int = 0,
    by_epoch: bool | None = None,
    save_strategy: str | None = None,
    save_optimizer: bool = True,
    save_trainer_state: bool = True,
    save_dir: str | None = None,
    output_dir: str | None = None,
    save_last: bool = True,
    max_checkpoint_num: int | None = None,
    push_to_hub: bool = False,
) -> Any:
    interval, unit = arguments.count("interval", interval), _unit("save_strategy", save_strategy, by_epoch)
    dirpath, notes = _place(save_dir, output_dir, push_to_hub)
    keep = arguments.optional_count("max_checkpoint_num", max_checkpoint_num)
    saver = IntervalCheckpoint(
        dirpath,
        every_n_epochs=interval if unit == "by_epoch" else 0,
        every_n_train_steps=interval if unit == "by_step" else 0,
        keep_last=None if keep is None else max(keep, 1),
        save_final=arguments.flag("save_last", save_last),
        save_optimizer=arguments.flag("save_trainer_state", save_trainer_state) and save_optimizer,
    )
    return [] if unit == "no" else [saver, *notes]


def _mode(metric_key: str, rule: str | None) -> str:
    return direction_of(metric_key, "Give `rule`.") if rule is None else arguments.choice("rule", rule, "max", "min")


def best_ckpt_saver_hook(
    metric_key: str | None = None,
    rule: str | None = None,
    save_best: bool = True,
    restore_best: bool = False,
    interval: int = 0,
    by_epoch: bool | None = None,
    save_strategy: str | None = None,
    save_optimizer: bool = True,
    save_trainer_state: bool = True,
    save_dir: str | None = None,
    output_dir: str | None = None,
    save_file_name: str | None = None,
    save_last: bool = True,
    max_checkpoint_num: int | None = 1,
    push_to_hub: bool = False,
) -> Any:
    """Each validation is judged, whatever `interval` and `save_strategy` say, as in ModelScope."""
    dirpath, notes = _place(save_dir, output_dir, push_to_hub)
    if not arguments.flag("save_best", save_best):
        return []
    if metric_key is None:
        raise ValueError("BestCkptSaverHook needs the argument 'metric_key'.")
    steps, unit = max(arguments.count("interval", interval), 1), _unit("save_strategy", save_strategy, by_epoch)
    keep = arguments.optional_count("max_checkpoint_num", max_checkpoint_num)
    saver = BestCheckpoint(
        dirpath,
        monitor=arguments.text("metric_key", metric_key),
        mode=_mode(metric_key, rule),
        save_top_k=-1 if keep is None else max(keep, 1),
        every_n_train_steps=steps if unit == "by_step" else None,
        save_optimizer=arguments.flag("save_trainer_state", save_trainer_state) and save_optimizer,
        filename=save_file_name and arguments.text("save_file_name", save_file_name).removesuffix(".pth"),
        restore_best=restore_best,
    )
    return [saver, *notes]


def load_checkpoint_hook(checkpoint_file: str | None = None, load_all_state: bool = True, strict: bool = False) -> Any:
    if not checkpoint_file:
        return []
    path = arguments.location("checkpoint_file", checkpoint_file)
    if not arguments.flag("load_all_state", load_all_state) or path.endswith(".ckpt"):
        return CheckpointLoader(path, strict=strict, resume=load_all_state)
    advice = "only the weights are loaded. To resume, name a Lightning `.ckpt` file"
    return [CheckpointLoader(path, strict=strict), Note("load_all_state", advice)]


def early_stop_hook(
    metric_key: str,
    rule: str | None = None,
    patience: int = 3,
    min_delta: float = 0.0,
    check_finite: bool = True,
    early_stop_strategy: str | None = None,
    by_epoch: bool | None = None,
    interval: int = 1,
) -> Any:
    stopper = EarlyStopper(
        monitor=arguments.text("metric_key", metric_key),
        mode=_mode(metric_key, rule),
        patience=patience,
        min_delta=min_delta,
        check_finite=check_finite,
    )
    unit = _unit("early_stop_strategy", early_stop_strategy, by_epoch)
    if unit == "by_epoch" and interval == 1:
        return stopper
    advice = f"it checks after each validation, so pass `Trainer({_validating(unit, interval)})`"
    return [] if unit == "no" else [stopper, Note("EarlyStopHook's interval", advice)]


def text_logger_hook(
    interval: int = 10,
    by_epoch: bool = True,
    ignore_last: bool = True,
    reset_flag: bool = False,
    out_dir: str | None = None,
    ignore_rounding_keys: Any = None,
    rounding_digits: int = 5,
) -> Any:
    printer = LogPrinter(every_n_train_steps=arguments.count("interval", interval, least=1))
    return [printer, Note("TextLoggerHook's out_dir", "pass `Trainer(logger=CSVLogger(...))`")] if out_dir else printer


def tensorboard_hook(
    out_dir: str | None = None,
    interval: int = 10,
    by_epoch: bool = True,
    ignore_last: bool = True,
    reset_flag: bool = False,
    skip_keys: Any = None,
) -> Any:
    return TensorBoardStats(every_n_train_steps=arguments.count("interval", interval, least=1), log_dir=out_dir)


def evaluation_hook(
    interval: int = 1, eval_strategy: str | None = None, by_epoch: bool | None = None, start_idx: int | None = None
) -> Any:
    option = _validating(_unit("eval_strategy", eval_strategy, by_epoch), interval)
    return Note("EvaluationHook", f"pass `Trainer({option})`")


def _validating(unit: str, interval: int) -> str:
    interval = arguments.count("interval", interval)
    if unit == "no" or not interval:
        return "limit_val_batches=0"
    if unit == "by_epoch":
        return f"check_val_every_n_epoch={interval}"
    return f"val_check_interval={interval}, check_val_every_n_epoch=None"


_OPTIMIZING = "accumulate_grad_batches=..., gradient_clip_val=..."
_SCHEDULING = "return the scheduler from the module's `configure_optimizers`"
_LIGHTNINGS_JOB = {
    **dict.fromkeys(("OptimizerHook", "NoneOptimizerHook"), f"pass `Trainer({_OPTIMIZING})`"),
    **dict.fromkeys(
        ("TorchAMPOptimizerHook", "ApexAMPOptimizerHook"), f'pass `Trainer(precision="16-mixed", {_OPTIMIZING})`'
    ),
    **dict.fromkeys(("LrSchedulerHook", "PlateauLrSchedulerHook", "NoneLrSchedulerHook"), _SCHEDULING),
    "DDPHook": 'pass `Trainer(strategy="ddp")`',
    "DeepspeedHook": 'pass `Trainer(strategy="deepspeed")`',
}


def _noting(kind: str) -> Callable[..., Note]:
    return lambda **_: Note(kind, _LIGHTNINGS_JOB[kind])


FORMS: dict[str, Callable[..., Any]] = {
    "CheckpointHook": checkpoint_hook,
    "BestCkptSaverHook": best_ckpt_saver_hook,
    "LoadCheckpointHook": load_checkpoint_hook,
    "EarlyStopHook": early_stop_hook,
    "TextLoggerHook": text_logger_hook,
    "IterTimerHook": lambda: LogPrinter(every_n_train_steps=0),
    "TensorboardHook": tensorboard_hook,
    "EvaluationHook": evaluation_hook,
    **{kind: _noting(kind) for kind in _LIGHTNINGS_JOB},
}
_SECTIONS = {
    "train.checkpoint.period": "CheckpointHook",
    "train.checkpoint.best": "BestCkptSaverHook",
    "train.logging": "TextLoggerHook",
    "train.optimizer_hook": "OptimizerHook",
    "train.lr_scheduler_hook": "LrSchedulerHook",
    "evaluation.period": "EvaluationHook",
}


def is_configuration(node: Mapping[Any, Any]) -> bool:
    train = node.get("train")
    if not isinstance(train, Mapping) or ("type" in train and "hooks" not in train):
        return False
    return "framework" in node or any(key in train for key in ("hooks", "checkpoint", "logging", "work_dir"))


def hooks_in(node: Mapping[Any, Any]) -> dict[str, Any]:
    """The hook configs in a `configuration.json`, by path. A section overrides the same hook in `train.hooks`."""
    hooks, found = node["train"].get("hooks"), dict[str, Any]()
    if unknown := [key for key in _section(node, "train.checkpoint") or () if key not in ("period", "best")]:
        raise ValueError(f"`train.checkpoint` takes 'period' and 'best', not {unknown[0]!r}.")
    for place, kind in _SECTIONS.items():
        if (section := _section(node, place)) is None:
            continue
        listed_hook: Mapping[str, Any] = {}
        if isinstance(hooks, list | tuple):
            listed_hook = next((each for each in hooks if isinstance(each, Mapping) and each.get("type") == kind), {})
            hooks = [None if each is listed_hook else each for each in hooks]
        found[f".{place}"] = {"type": kind, **listed_hook, **section}
    if work_dir := node["train"].get("work_dir"):
        found[".train.work_dir"] = Note("work_dir", f"pass `Trainer(default_root_dir={work_dir!r})`")
    beside = {key: node[key] for key in ("callbacks", "hooks", "hook") if key in node}
    return {".train.hooks": hooks, **found, "": beside}


def _section(node: Any, place: str) -> Any:
    for key in place.split("."):
        if (node := node.get(key)) is None:
            return None
        if not isinstance(node, Mapping):
            raise ValueError(f"`{key}` must be a dict, not {node!r}.")
    return node
