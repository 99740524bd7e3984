"""The source of each event: a public hook, or a seam. docs/seams.md shows the table.

A seam is a method of Lightning's that we wrap, where no hook will do: there is none where a batch or an
epoch is wholly over or just before an iterator is made, and hooks run in the order of the callback list.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.progress import evaluation_loop


@dataclass(frozen=True)
class Seam:
    when: Literal["before", "after", "around"]
    methods: str
    """Each is `owner.method`, with an owner from `OWNERS` or `CLASSES`."""
    only: Callable[[Trainer], bool] | None = None
    passes: Callable[..., tuple[Any, ...]] | None = None
    """The subscribers' arguments, from the owner and the arguments of the call."""
    in_evaluation: bool = False
    """Fire only inside `eval_loop.run`. Other loops call the method too."""
    in_compiled_code: bool = False
    """A compiled step calls the method, and must not trace our subscribers."""
    optional: bool = False
    """Some supported versions lack the method."""
    innermost: bool = False
    """It comes inside all other seams around the method."""


HOOKS = {
    Event.OPTIMIZERS_MADE: ("before", "on_fit_start"),
    Event.EVAL_START: ("before", "on_{eval}_start"),
    Event.TRAIN_END: ("before", "on_train_end"),
    Event.TEARDOWN: ("after", "teardown"),
    Event.EXCEPTION: ("before", "on_exception"),
}
"""{eval} is "validation" or "test"."""
BEFORE_ALL_CALLBACKS = {Event.OPTIMIZERS_MADE}
"""These are heard on the Trainer's first callback. In that hook, a finder sets the rate and SWA removes a scheduler."""

OWNERS: dict[str, Callable[[Any], list[Any]]] = {
    "trainer": lambda trainer: [trainer],
    "fit_loop": lambda trainer: [trainer.fit_loop],
    "epoch_loop": lambda trainer: [trainer.fit_loop.epoch_loop],
    "batch_progress": lambda trainer: [trainer.fit_loop.epoch_loop.batch_progress],
    "eval_loop": lambda trainer: [evaluation_loop(trainer)],
    "eval_progress": lambda trainer: [evaluation_loop(trainer).batch_progress],
    "strategy": lambda trainer: [trainer.strategy],
    "precision": lambda trainer: [trainer.precision_plugin],
    "results": lambda trainer: [trainer.fit_loop.epoch_loop._results, evaluation_loop(trainer)._results],
    "result": lambda trainer: [],  # They are made as values are logged: see `Seams.install_on`.
    "logger_connector": lambda trainer: [trainer._logger_connector],
    "checkpoint_connector": lambda trainer: [trainer._checkpoint_connector],
    "first_monitor": lambda trainer: builtin_callbacks(trainer, "EarlyStopping", "Checkpoint")[:1],
    "finder": lambda trainer: builtin_callbacks(trainer, "LearningRateFinder", "BatchSizeFinder"),
    "model_checkpoint": lambda trainer: builtin_callbacks(trainer, "ModelCheckpoint"),
}
OWNER_NAMES = "_logger_connector _checkpoint_connector fit_loop.epoch_loop._results"
CLASSES = {
    "Trainer": "trainer.trainer",
    "_CheckpointConnector": "trainer.connectors.checkpoint_connector",
    "_MultiProcessingLauncher": "strategies.launchers.multiprocessing",
}


def _saver_step(saver: Any, trainer: Trainer, *_: Any, **__: Any) -> tuple[bool]:
    """Whether a `ModelCheckpoint` may judge this step. Its triggers have no public names."""
    require(saver, "_every_n_train_steps _train_time_interval")
    every = saver._every_n_train_steps
    return (bool(saver._train_time_interval or (every and trainer.global_step % every == 0)),)


def _logged(results: Any, fx: str, name: str, value: Any, **options: Any) -> tuple[bool, str, Any, int | None]:
    """Whether it is a value of training, its key among the results, the value, and any batch size that was given."""
    loader = results.dataloader_idx if options.get("add_dataloader_idx", True) else None
    key = f"{fx}.{name}" if loader is None else f"{fx}.{name}.{loader}"
    return results.training, key, value, options.get("batch_size")


def _training(trainer: Trainer) -> bool:
    return trainer.training


def _evaluating(trainer: Trainer) -> bool:
    return not trainer.training


def _no_sanity_check(trainer: Trainer) -> bool:
    return not trainer.sanity_checking


SEAMS = {
    Event.RESTORED: Seam("before", "trainer._run_stage"),
    Event.BEFORE_TRAIN_ITERATOR: Seam("before", "fit_loop._load_combined_loader_states"),
    Event.TRAIN_LOADERS_RESTORED: Seam("after", "fit_loop._load_combined_loader_states"),
    Event.EPOCH_START: Seam("before", "fit_loop.on_advance_start"),
    Event.BATCH_START: Seam("before", "epoch_loop.advance"),
    Event.STEP_BEGINS: Seam("after", "precision._after_closure"),
    Event.BATCH_TRAINED: Seam("after", "batch_progress.increment_processed"),
    Event.BATCH_HOOKS_DONE: Seam("before", "logger_connector.on_batch_end", _training),
    Event.BATCH_LOGGED: Seam("after", "epoch_loop.advance"),
    Event.BATCH_END: Seam("before", "epoch_loop.on_advance_end"),
    Event.BEFORE_VALIDATION: Seam("before", "eval_loop.run", _no_sanity_check),
    Event.VALIDATION_END: Seam("after", "logger_connector.on_epoch_end", _no_sanity_check, in_evaluation=True),
    Event.VALIDATION_DONE: Seam("after", "eval_loop.run", _no_sanity_check),
    Event.BATCH_DONE: Seam("after", "epoch_loop.on_advance_end"),
    Event.BEFORE_EPOCH_HOOKS: Seam("before", "fit_loop.on_advance_end"),
    Event.BEFORE_MONITORS: Seam("before", "first_monitor.on_train_epoch_end"),
    Event.EPOCH_HOOKS_DONE: Seam("before", "logger_connector.on_epoch_end", _training),
    Event.EPOCH_DONE: Seam("after", "fit_loop.on_advance_end"),
    Event.BEFORE_TRAIN_END: Seam("before", "fit_loop.on_run_end"),
    Event.TRAIN_DONE: Seam("after", "fit_loop.on_run_end"),
    Event.FIT_LOOP_DONE: Seam("after", "trainer._run_stage"),
    Event.BEFORE_VAL_ITERATOR: Seam("before", "eval_loop.reset"),
    Event.EVAL_BATCH_START: Seam(
        "before", "eval_loop._evaluation_step", passes=lambda loop, batch, batch_idx, loader_idx, *_: (loader_idx,)
    ),
    Event.EVAL_STEP: Seam("after", "eval_progress.increment_started"),
    Event.EVAL_BATCH_END: Seam("before", "logger_connector.on_batch_end", _evaluating),
    Event.EVAL_LOADER_END: Seam("before", "logger_connector.epoch_end_reached", in_evaluation=True),
    Event.EVAL_HOOKS_DONE: Seam("before", "logger_connector.on_epoch_end", _evaluating),
    Event.VALUE_LOGGED: Seam("after", "results.log", passes=_logged, in_compiled_code=True),
    Event.LOAD_CHECKPOINT: Seam(
        "around",
        "checkpoint_connector._restore_modules_and_callbacks",
        # Where Lightning passes no `weights_only`, it loads any object.
        passes=lambda connector, path=None, weights_only=False: (weights_only,),
    ),
    Event.READ_CHECKPOINT: Seam(
        "around", "strategy.load_checkpoint", passes=lambda strategy, checkpoint_path, *_, **__: (checkpoint_path,)
    ),
    Event.LOAD_WEIGHTS: Seam(
        "around", "strategy.load_model_state_dict", passes=lambda strategy, checkpoint, *_, **__: (checkpoint,)
    ),
    Event.DUMP_WEIGHTS: Seam("around", "strategy.lightning_module_state_dict"),
    Event.DUMP_OPTIMIZER: Seam("around", "strategy.optimizer_state", passes=lambda strategy, optimizer: (optimizer,)),
    Event.READ_VALUES: Seam("around", "results.metrics", passes=lambda results, on_step: (results.training, on_step)),
    Event.MOVE_VALUE: Seam("around", "result.to", passes=lambda result, *args, **kwargs: (result, args, kwargs)),
    Event.BUILTIN_SAVER_STEP: Seam("around", "model_checkpoint.on_train_batch_end", passes=_saver_step),
    Event.SIGTERM_BROADCAST: Seam("around", "epoch_loop._broadcast_sigterm_tensor", optional=True),
    Event.SIGTERM_CHECK: Seam(
        "around", "eval_loop._evaluation_step epoch_loop.on_advance_end fit_loop.on_advance_end", innermost=True
    ),
    Event.SET_UP_TRAIN_DATA: Seam("around", "fit_loop.setup_data"),
    Event.SET_UP_VAL_DATA: Seam("around", "eval_loop.setup_data"),
    Event.FINDER_SEARCH: Seam("around", "finder.on_fit_start", passes=lambda finder, *_: (finder,)),
    Event.RUN_STAGE: Seam("around", "trainer._run_stage"),
    Event.RESET_EVAL_LOOP: Seam("around", "eval_loop.reset"),
    Event.EVALUATE: Seam("around", "eval_loop.run"),
    Event.RUN_EVAL_STEP: Seam("around", "eval_loop._evaluation_step"),
    Event.END_EPOCH: Seam("around", "fit_loop.on_advance_end"),
    Event.START_EPOCH_LOOP: Seam("around", "epoch_loop.on_run_start"),
    Event.IS_VALIDATION_DUE: Seam("around", "epoch_loop._should_check_val_fx"),
    Event.CHOOSE_CKPT_PATH: Seam("around", "_CheckpointConnector._parse_ckpt_path"),
    Event.PREPARE: Seam("after", "strategy.setup_environment"),
    Event.SAVE_CHECKPOINT: Seam("around", "Trainer.save_checkpoint"),
    Event.LAUNCH: Seam("around", "_MultiProcessingLauncher.launch"),
    Event.SEND_RESULTS: Seam("around", "_MultiProcessingLauncher.get_extra_results"),
    Event.RECEIVE_RESULTS: Seam("around", "_MultiProcessingLauncher.update_main_process_results"),
}
