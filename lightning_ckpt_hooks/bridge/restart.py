"""Store the state of Lightning's loops, and put them back at a point that its own restart cannot reach."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.progress import Progress

Phase = Literal[
    "unstarted",
    "inside",  # In a batch, or at an epoch's start. No exact resume is possible from here.
    "batch_ending",  # In `on_train_batch_end`.
    "validation_due",
    "validation_ending",  # In `on_validation_end`.
    "between_batches",
    "epoch_ending",  # In `on_train_epoch_end`.
    "between_epochs",
]
"""These strings are stored in checkpoints, as are the field names below."""
AFTER_EPOCH = ("epoch_ending", "between_epochs")

_META = "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx dataloader_idx metric_attribute"
_RESULT = "value cumulated_batch_size _forward_cache _computed _update_count _defaults has_reset"
_CONNECTOR = "_callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx"
_FIT_LOOP_NAMES = """
    restarted_mid_epoch _restart_stage _last_train_dl_reload_epoch on_iteration_done epoch_loop._results
    epoch_loop._batches_that_stepped
    epoch_loop.val_loop._last_val_dl_reload_epoch epoch_loop.val_loop._seen_batches_per_dataloader _data_fetcher
"""


def loop_state(trainer: Trainer, phase: Phase) -> dict[str, Any]:
    """The state of the fit loop, made such that stock Lightning also takes the right next step."""
    state: dict[str, Any] = trainer.fit_loop.state_dict()
    batches, validation = state["epoch_loop.batch_progress"], state["epoch_loop.val_loop.batch_progress"]
    if phase in AFTER_EPOCH:
        finished = state["epoch_progress"]["current"]["processed"]
        for counts in state["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, finished))
        _start_anew(batches)  # Or, with `max_steps` set, the next epoch would be taken as done.
    elif phase == "batch_ending":
        behind = batches["current"]["processed"] - batches["current"]["completed"]
        batches["total"]["completed"] += behind
        batches["current"]["completed"] += behind
    elif phase == "validation_due":
        # Stock Lightning validates on resume only if a validation batch looks unfinished.
        _start_anew(validation)
        validation["total"].update(ready=1, started=1, processed=0, completed=0)
    return state


def batches_last_validated(checkpoint: dict[str, Any]) -> int | None:
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.val_loop.batch_progress")
    return int(progress["current"]["ready"]) if progress else None


def _start_anew(progress: dict[str, Any]) -> None:
    progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)


def set_global_step(trainer: Trainer, step: int) -> None:
    """`trainer.global_step` has no setter."""
    loop = trainer.fit_loop.epoch_loop
    require(loop, "_batches_that_stepped")
    automatic, manual = loop.automatic_optimization.optim_progress.optimizer.step, loop.manual_optimization
    for progress in automatic, manual.optim_step_progress:
        progress.total.ready = progress.total.completed = step
    loop._batches_that_stepped = step


def run_final_hooks(trainer: Trainer, last_epoch: int) -> None:
    """`on_train_end`, after the `on_train_start` that it may count on."""
    for swa in builtin_callbacks(trainer, "StochasticWeightAveraging"):  # It sets this as its last epoch starts.
        vars(swa).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)
    trainer.fit_loop.reset()
    trainer.fit_loop.on_run_start()
    with Progress(trainer).as_epoch(last_epoch + 1):
        trainer.fit_loop.on_run_end()


class Restart:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._fit_loop: Any = trainer.fit_loop
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._lifted_steps = self._lifted_stop = False
        self._counts: list[tuple[Any, dict[str, Any]]] = []
        require(self._fit_loop, _FIT_LOOP_NAMES)
        require(self._connector, _CONNECTOR)
        self._classes = sys.modules[type(self._loop._results).__module__]
        require(self._classes, "_Metadata _Sync._should _ResultMetric")

    def take_over(self) -> None:
        """Lightning guesses where a checkpoint was made, and drops scheduler steps and validations.

        We know the place, so its loops are told that nothing is restarting.
        """
        for loop in self._fit_loop, self._loop, self._loop.val_loop:
            loop.on_iteration_done()

    def skip_epoch_start(self) -> None:
        """Skip the start hooks of an epoch resumed midway, and record the counts that Lightning is about to zero."""
        self._fit_loop._restart_stage = "restarted_mid_epoch"
        loop = self._loop
        trackers = loop.batch_progress, loop.scheduler_progress, loop.automatic_optimization.optim_progress
        self._counts = [(each, each.state_dict()) for each in (*trackers, loop.val_loop.batch_progress)]

    def restore_counts(self) -> None:
        for tracker, state in self._counts:
            tracker.load_state_dict(state)

    def lift_limits(self) -> None:
        """Lightning does not enter its loops once `max_steps` is reached or a stop is asked for."""
        trainer = self._trainer
        self._lifted_steps, self._lifted_stop = trainer.max_steps == trainer.global_step, trainer.should_stop
        self._loop.max_steps += self._lifted_steps
        trainer.should_stop = False

    def restore_limits(self) -> None:
        self._loop.max_steps -= self._lifted_steps
        self._trainer.should_stop |= self._lifted_stop
        self._lifted_steps = self._lifted_stop = False

    def set_batches_done_in_epoch(self, count: int) -> None:
        current = self._loop.batch_progress.current
        current.load_state_dict(dict.fromkeys(current.state_dict(), count))

    @property
    def reload_epochs(self) -> list[float]:
        """When the train and the validation loaders were last made."""
        return [self._fit_loop._last_train_dl_reload_epoch, self._loop.val_loop._last_val_dl_reload_epoch]

    def restore_reload_epochs(self, epochs: list[float]) -> None:
        self._fit_loop._last_train_dl_reload_epoch, self._loop.val_loop._last_val_dl_reload_epoch = epochs

    def make_validation_loaders(self) -> None:
        self._trainer.validating = True
        self._loop.val_loop.setup_data()
        self._trainer.training = True

    def finish_batch(self, phase: Phase) -> None:
        """Do what Lightning had left to do for the saved batch."""
        if phase == "batch_ending":
            self._connector.on_batch_end()
            self._connector.update_train_step_metrics()
        elif phase == "validation_ending":
            self._connector._first_loop_iter = False
        self._loop.val_loop.batch_progress.total.reset()
        self._loop.on_advance_end(self._fit_loop._data_fetcher)

    def finish_epoch(self, epoch: int, *, log: bool, whole: bool = True) -> None:
        """Do what Lightning does after `on_train_epoch_end`."""
        with Progress(self._trainer).as_epoch(epoch):
            self._connector.epoch_end_reached()
            self._connector.on_epoch_end()
            if whole:
                self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._loop._batches_that_stepped -= 1
            (self._connector.update_train_epoch_metrics if log else self._connector.reset_results)()
            self._loop._batches_that_stepped += 1

    # The values of an unfinished epoch. Lightning keeps them in private objects and saves none.

    def running_results(self, reasons: list[str]) -> dict[str, dict[str, Any]]:
        results = {}
        for key, result in self._loop._results.items():
            meta = result.meta
            if result.has_reset:
                continue
            if meta.sync.group is not None:
                reasons.append(f"{meta.name!r} is logged with a `sync_dist_group`, so its epoch value starts anew")
                continue
            fields = _fields(result, _RESULT)
            if not result.is_tensor:
                del fields["value"]  # The metric object, whose state is kept by its name in the module.
            results[key] = {
                "meta": {**_fields(meta, _META), "reduce_fx": meta.reduce_fx.__name__},
                "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
                "is_tensor": result.is_tensor,
                "fields": fields,
            }
        return results

    def restore_result(
        self, key: str, saved: dict[str, Any], objects: Mapping[str, Any], on_change: Callable[[], object]
    ) -> bool:
        """False for a metric object that the module no longer has. `on_change` hears of other arguments to `log`."""
        meta, results = self._classes._Metadata(**saved["meta"]), self._loop._results
        meta.sync = self._classes._Sync(fn=self._trainer.strategy.reduce, **saved["sync"])
        if not saved["is_tensor"] and meta.metric_attribute not in objects:
            return False

        def take(new: Any) -> None:
            is_tensor = new.metric_attribute is None
            if (new.on_epoch, new.reduce_fx, is_tensor) != (meta.on_epoch, meta.reduce_fx, saved["is_tensor"]):
                results[key] = self._classes._ResultMetric(new, is_tensor)
            results[key].meta = new
            if new != meta:
                on_change()

        result = results[key] = self._classes._ResultMetric(meta, saved["is_tensor"])
        result.meta = _StoredMetadata(meta, take)
        vars(result).update(saved["fields"])
        if not saved["is_tensor"]:
            result.value = objects[meta.metric_attribute]
        return True

    def validated_objects(self) -> list[Any]:
        """In `on_validation_end`, the metric objects that Lightning is about to reset."""
        return [each.value for each in self._loop.val_loop._results.values() if not each.has_reset]

    def logger_state(self) -> dict[str, Any]:
        steps = dict(self._loop.val_loop._seen_batches_per_dataloader)
        return {"connector": _fields(self._connector, _CONNECTOR), "validation_steps": steps}

    def restore_logger_state(self, state: dict[str, Any]) -> None:
        vars(self._connector).update(state["connector"])
        self._loop.val_loop._seen_batches_per_dataloader.update(state["validation_steps"])


class _StoredMetadata:
    """Lightning refuses a name logged with other arguments. This lets a launch's first `log` call replace them."""

    def __init__(self, stored: Any, take: Callable[[Any], None]) -> None:
        self._stored, self._take = stored, take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __ne__(self, new: object) -> bool:
        self._take(new)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._stored,)


def _fields(target: Any, names: str) -> dict[str, Any]:
    return {name: getattr(target, name) for name in names.split() if hasattr(target, name)}
