"""The source of each event: a public hook, or a seam. docs/seams.md shows the table.

A seam is a method of Lightning's that we wrap, where no hook will do: there is none where a batch or an
epoch is wholly over or just before an iterator is made, and hooks run in the order of the callback list.
In a hook's name, {eval} is "validation" or "test", and {run} is that, "train" or "predict".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.progress import evaluation_loop, in_hook
from lightning_ckpt_hooks.bridge.timeline import Counts, Timeline


class Assumption(NamedTuple):
    text: str
    holds: Callable[[Any, Timeline], bool]
    names: str = ""
    """The private names of the Trainer that `holds` reads."""


@dataclass(frozen=True)
class Seam:
    when: Literal["before", "after", "around"]
    methods: str
    """Each is `owner.method`, with an owner from `OWNERS` or `CLASSES`."""
    gap: tuple[str | None, str] | None = None
    """If the second hook follows the first, this has come between. With None, it precedes each call of the second."""
    assumes: Assumption | None = None
    only: Callable[[Trainer], bool] | None = None
    passes: Callable[..., tuple[Any, ...]] | None = None
    """The subscribers' arguments, from the owner and the arguments of the call."""
    optional: bool = False
    """Some supported versions lack the method."""
    innermost: bool = False
    """It comes inside all other seams around the method."""


HOOKS = {
    Event.EVAL_START: ("before", "on_{eval}_start"),
    Event.TRAIN_END: ("before", "on_train_end"),
    Event.TEARDOWN: ("after", "teardown"),
    Event.EXCEPTION: ("before", "on_exception"),
}

OWNERS: dict[str, Callable[[Any], list[Any]]] = {
    "fit_loop": lambda trainer: [trainer.fit_loop],
    "epoch_loop": lambda trainer: [trainer.fit_loop.epoch_loop],
    "batch_progress": lambda trainer: [trainer.fit_loop.epoch_loop.batch_progress],
    "eval_loop": lambda trainer: [evaluation_loop(trainer)],
    "eval_progress": lambda trainer: [evaluation_loop(trainer).batch_progress],
    "strategy": lambda trainer: [trainer.strategy],
    "precision": lambda trainer: [trainer.precision_plugin],
    "results": lambda trainer: [trainer.fit_loop.epoch_loop._results, evaluation_loop(trainer)._results],
    "result": lambda trainer: [],  # They are made as values are logged: see `Seams.extend`.
    "logger_connector": lambda trainer: [trainer._logger_connector],
    "signal_connector": lambda trainer: [trainer._signal_connector],
    "checkpoint_connector": lambda trainer: [trainer._checkpoint_connector],
    "callback_connector": lambda trainer: [trainer._callback_connector],
    "first_monitor": lambda trainer: builtin_callbacks(trainer, "EarlyStopping", "Checkpoint")[:1],
    "finder": lambda trainer: builtin_callbacks(trainer, "LearningRateFinder", "BatchSizeFinder"),
    "progress_bar": lambda trainer: builtin_callbacks(trainer, "ProgressBar"),
    "lr_monitor": lambda trainer: builtin_callbacks(trainer, "LearningRateMonitor"),
    "model_checkpoint": lambda trainer: builtin_callbacks(trainer, "ModelCheckpoint"),
}
OWNER_NAMES = """
    _logger_connector _signal_connector _checkpoint_connector _callback_connector fit_loop.epoch_loop._results
    fit_loop.epoch_loop._batches_that_stepped lightning_module._current_fx_name
"""
CLASSES = {
    "Trainer": "trainer.trainer",
    "_CheckpointConnector": "trainer.connectors.checkpoint_connector",
    "_MultiProcessingLauncher": "strategies.launchers.multiprocessing",
}


def _has_no_iterator_yet(trainer: Any, seen: Timeline) -> bool:
    loop, fetcher = trainer.fit_loop, trainer.fit_loop._data_fetcher
    if loop._last_train_dl_reload_epoch >= 0:
        return True  # This is a reload, which may find an earlier iterator over the same loaders.
    return fetcher is None or fetcher.iterator is None or fetcher.combined_loader is not loop._combined_loader


def _is_inside_batch_end(trainer: Any, seen: Timeline) -> bool:
    unknown = in_hook(trainer) or not seen.has_come(Event.BATCH_END)
    return unknown or seen.came_since(Event.BATCH_END, Event.BATCH_DONE)


def _schedulers_came_first(trainer: Any, seen: Timeline) -> bool:
    hooks_ran = seen.came_since("on_train_batch_end", Event.BATCH_START)
    return not hooks_ran or seen.counted("on_train_batch_end").scheduler_steps == 0


def _epoch_hooks_have_run(seen: Timeline) -> bool:
    """False too where one of them has gone back to a checkpoint, and so has changed the counts."""
    start = Event.BEFORE_EPOCH_HOOKS
    ran = seen.has_come(start) and seen.came_since("on_train_epoch_end", start)
    return ran and not seen.came_since("on_load_checkpoint", start)


def _epoch_is_counted_in_order(trainer: Any, seen: Timeline) -> bool:
    if not _epoch_hooks_have_run(seen):
        return True
    before, after = seen.counted(Event.BEFORE_EPOCH_HOOKS, "on_train_epoch_end"), seen.counted("on_train_epoch_end")
    return (before.epochs_processed, before.epochs_completed, after.epochs_completed) == (1, 0, 1)


def _epoch_updates_are_left(trainer: Any, seen: Timeline) -> bool:
    return not _epoch_hooks_have_run(seen) or seen.counted(Event.BEFORE_EPOCH_HOOKS) == Counts(epochs_processed=1)


def _saver_step(saver: Any, trainer: Trainer, *_: Any, **__: Any) -> tuple[bool]:
    """Whether a `ModelCheckpoint` may judge this step. Its triggers have no public names."""
    require(saver, "_every_n_train_steps _train_time_interval")
    every = saver._every_n_train_steps
    return (bool(saver._train_time_interval or (every and trainer.global_step % every == 0)),)


def _training(trainer: Trainer) -> bool:
    return trainer.training


def _evaluating(trainer: Trainer) -> bool:
    return not trainer.training


def _no_sanity_check(trainer: Trainer) -> bool:
    return not trainer.sanity_checking


_LOADED = Assumption(
    "the checkpoint is wholly restored by then",
    lambda trainer, _: not trainer._checkpoint_connector._loaded_checkpoint,
    "_checkpoint_connector._loaded_checkpoint",
)
_NO_ITERATOR = Assumption(
    "the train iterator is made after it",
    _has_no_iterator_yet,
    "fit_loop._data_fetcher fit_loop._combined_loader fit_loop._last_train_dl_reload_epoch",
)
_IN_BATCH_END = Assumption("it is called inside `epoch_loop.on_advance_end`", _is_inside_batch_end)
_SCHEDULERS_FIRST = Assumption("schedulers step before `on_train_batch_end`", _schedulers_came_first)
_EPOCH_COUNTED = Assumption(
    "an epoch counts as processed before `on_train_epoch_end`, and as completed after it",
    _epoch_is_counted_in_order,
)
_UPDATES_LEFT = Assumption("plateau schedulers and the loggers' step change only after it", _epoch_updates_are_left)
_END_HOOKS_FIRST = Assumption(
    "`on_validation_end` comes before it",
    lambda _, seen: not seen.came_since("on_validation_start", "on_validation_end"),
)
_EPOCH_HOOKS_FIRST = Assumption(
    "`on_validation_epoch_end` comes before it",
    lambda _, seen: not seen.came_since("on_validation_start", "on_validation_epoch_end"),
)
_SIZE_FIRST = Assumption(
    "`results._extract_batch_size` comes before each call",
    lambda _, seen: seen.came_since(Event.BATCH_SIZE_GIVEN, Event.VALUE_LOGGED),
)
_RESET_FIRST = Assumption(
    "`epoch_loop.reset` comes before each call",
    lambda _, seen: seen.came_since(Event.RESET_EPOCH_LOOP, Event.START_EPOCH_LOOP),
)

_TO_TRAINING = "on_fit_start", "on_train_start"
_TO_FIRST_BATCH = "on_train_epoch_start", "on_train_batch_start"
_TO_NEXT_BATCH = "on_train_batch_end", "on_train_batch_start"
_TO_NEXT_EPOCH = "on_train_epoch_end", "on_train_epoch_start"
_TO_EVAL_HOOKS = "on_{eval}_batch_end", "on_{eval}_epoch_end"
_TO_EVAL_END = "on_{eval}_epoch_end", "on_{eval}_end"
_EVAL_START = None, "on_{eval}_start"

SEAMS = {
    Event.RESTORED: Seam("after", "signal_connector.register_signal_handlers", _TO_TRAINING, _LOADED),
    Event.BEFORE_TRAIN_ITERATOR: Seam("before", "fit_loop._load_combined_loader_states", None, _NO_ITERATOR),
    Event.TRAIN_LOADERS_RESTORED: Seam("after", "fit_loop._load_combined_loader_states", None, _NO_ITERATOR),
    Event.EPOCH_START: Seam("before", "fit_loop.on_advance_start", _TO_NEXT_EPOCH),
    Event.BATCH_START: Seam("before", "epoch_loop.advance", _TO_NEXT_BATCH),
    Event.STEP_BEGINS: Seam("after", "precision._after_closure"),
    Event.BATCH_TRAINED: Seam(
        "after", "batch_progress.increment_processed", ("on_train_batch_start", "on_train_batch_end")
    ),
    Event.BATCH_HOOKS_DONE: Seam("before", "logger_connector.on_batch_end", _TO_NEXT_BATCH, only=_training),
    Event.BATCH_LOGGED: Seam("after", "epoch_loop.advance", _TO_NEXT_BATCH, _SCHEDULERS_FIRST),
    Event.BATCH_END: Seam("before", "epoch_loop.on_advance_end", _TO_NEXT_BATCH),
    Event.BEFORE_VALIDATION: Seam("before", "eval_loop.run", _EVAL_START, _IN_BATCH_END, _no_sanity_check),
    Event.VALIDATION_END: Seam(
        "before", "eval_loop._on_evaluation_end", _TO_EVAL_END, _EPOCH_HOOKS_FIRST, _no_sanity_check
    ),
    Event.VALIDATION_DONE: Seam("after", "eval_loop.run", None, _END_HOOKS_FIRST, _no_sanity_check),
    Event.BATCH_DONE: Seam("after", "epoch_loop.on_advance_end", _TO_NEXT_BATCH),
    Event.BEFORE_EPOCH_HOOKS: Seam("before", "fit_loop.on_advance_end", ("on_train_batch_end", "on_train_epoch_end")),
    Event.BEFORE_MONITORS: Seam("before", "first_monitor.on_train_epoch_end"),
    Event.EPOCH_HOOKS_DONE: Seam("before", "logger_connector.on_epoch_end", _TO_NEXT_EPOCH, only=_training),
    Event.BEFORE_EPOCH_UPDATES: Seam(
        "before", "logger_connector.on_epoch_end", _TO_NEXT_EPOCH, _UPDATES_LEFT, _training
    ),
    Event.EPOCH_DONE: Seam("after", "fit_loop.on_advance_end", _TO_NEXT_EPOCH, _EPOCH_COUNTED),
    Event.BEFORE_TRAIN_END: Seam("before", "fit_loop.on_run_end", ("on_train_epoch_end", "on_train_end")),
    Event.TRAIN_DONE: Seam("after", "fit_loop.on_run_end", ("on_train_end", "on_fit_end")),
    Event.FIT_LOOP_DONE: Seam("after", "fit_loop.run", ("on_fit_start", "on_fit_end")),
    Event.BEFORE_VAL_ITERATOR: Seam("before", "eval_loop.reset", _EVAL_START),
    Event.EVAL_BATCH_START: Seam(
        "before",
        "eval_loop._evaluation_step",
        ("on_{eval}_start", "on_{eval}_batch_start"),
        passes=lambda loop, batch, batch_idx, dataloader_idx, *_: (dataloader_idx,),
    ),
    Event.EVAL_STEP: Seam("after", "eval_progress.increment_started", ("on_{eval}_batch_start", "on_{eval}_batch_end")),
    Event.EVAL_BATCH_END: Seam(
        "before", "logger_connector.on_batch_end", ("on_{eval}_batch_end", "on_{eval}_batch_start"), only=_evaluating
    ),
    Event.EVAL_LOADER_END: Seam("before", "eval_loop._store_dataloader_outputs", _TO_EVAL_HOOKS),
    Event.EVAL_LOADERS_DONE: Seam("before", "eval_loop.on_run_end", _TO_EVAL_HOOKS),
    Event.EVAL_HOOKS_DONE: Seam("before", "logger_connector.on_epoch_end", _TO_EVAL_END, only=_evaluating),
    Event.BATCH_SIZE_GIVEN: Seam(
        "before",
        "results._extract_batch_size",
        passes=lambda results, value, batch_size, meta: (results.training, batch_size),
    ),
    Event.VALUE_LOGGED: Seam(
        "after",
        "results.update_metrics",
        assumes=_SIZE_FIRST,
        passes=lambda results, key, value, batch_size: (results.training, key, value),
    ),
    Event.LOAD_CHECKPOINT: Seam(
        "around",
        "checkpoint_connector._restore_modules_and_callbacks",
        (None, "on_{run}_start"),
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
    Event.RESET_VALUES: Seam(
        "around", "results.reset", passes=lambda results, metrics=None, fx=None: (results.training, fx is None)
    ),
    Event.MOVE_VALUE: Seam("around", "result.to", passes=lambda result, *args, **kwargs: (result, args, kwargs)),
    Event.PASSIVE_READ: Seam("around", "progress_bar.get_metrics lr_monitor._extract_stats"),
    Event.BUILTIN_SAVER_STEP: Seam("around", "model_checkpoint.on_train_batch_end", passes=_saver_step),
    Event.SIGTERM_BROADCAST: Seam("around", "epoch_loop._broadcast_sigterm_tensor", optional=True),
    Event.SIGTERM_CHECK: Seam(
        "around",
        "eval_loop._evaluation_step epoch_loop.on_advance_end fit_loop.on_advance_end",
        _TO_NEXT_BATCH,
        innermost=True,
    ),
    Event.SET_UP_TRAIN_DATA: Seam("around", "fit_loop.setup_data", _TO_TRAINING),
    Event.SET_UP_VAL_DATA: Seam("around", "eval_loop.setup_data", _EVAL_START),
    Event.FINDER_SEARCH: Seam("around", "finder.on_fit_start", passes=lambda finder, *_: (finder,)),
    Event.RUN_FIT_LOOP: Seam("around", "fit_loop.run", _TO_TRAINING),
    Event.RESET_FIT_LOOP: Seam("around", "fit_loop.reset", _TO_TRAINING),
    Event.RESET_EPOCH_LOOP: Seam("around", "epoch_loop.reset", _TO_FIRST_BATCH),
    Event.RESET_EVAL_LOOP: Seam("around", "eval_loop.reset", _EVAL_START),
    Event.EVALUATE: Seam("around", "eval_loop.run", _EVAL_START),
    Event.RUN_EVAL_STEP: Seam("around", "eval_loop._evaluation_step", ("on_{eval}_start", "on_{eval}_batch_start")),
    Event.END_EPOCH: Seam("around", "fit_loop.on_advance_end", ("on_train_batch_end", "on_train_epoch_end")),
    Event.START_EPOCH_LOOP: Seam("around", "epoch_loop.on_run_start", _TO_FIRST_BATCH, _RESET_FIRST),
    Event.IS_VALIDATION_DUE: Seam("around", "epoch_loop._should_check_val_fx", _TO_NEXT_BATCH),
    Event.UPDATE_SCHEDULERS: Seam(
        "around", "epoch_loop.update_lr_schedulers", ("on_train_batch_start", "on_train_batch_end")
    ),
    Event.CHOOSE_CKPT_PATH: Seam("around", "_CheckpointConnector._parse_ckpt_path"),
    Event.ADD_MODULE_CALLBACKS: Seam("after", "callback_connector._attach_model_callbacks"),
    Event.SAVE_CHECKPOINT: Seam("around", "Trainer.save_checkpoint"),
    Event.LAUNCH: Seam("around", "_MultiProcessingLauncher.launch"),
    Event.SEND_RESULTS: Seam("around", "_MultiProcessingLauncher.get_extra_results"),
    Event.RECEIVE_RESULTS: Seam("around", "_MultiProcessingLauncher.update_main_process_results"),
}
