"""Exact resume: take what each rank needs to go on, and put Lightning's loops back at that point."""

import copy
from typing import Any

import lightning
import torch

from lightning_ckpt_hooks.bridge import gradients, random_state, running_metrics
from lightning_ckpt_hooks.bridge.compat import builtin_callbacks, require
from lightning_ckpt_hooks.bridge.cursor import DrawWatch, is_warm, set_warm
from lightning_ckpt_hooks.bridge.module_state import ModuleState
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.position import AFTER_EPOCH
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.bridge.train_data import TrainData
from lightning_ckpt_hooks.messages import warn

_FIT_LOOP_NAMES = """
    _restarting _resuming_from_checkpoint _last_train_dl_reload_epoch _combined_loader_states_to_load
    epoch_loop.val_loop._last_val_dl_reload_epoch epoch_loop.val_loop._seen_batches_per_dataloader
    epoch_loop.val_loop._has_run
"""
_WORKERS_DRAW = (
    "DataLoader workers draw random numbers, which differ from here on. The order of samples is exact. "
    "`ExactResume(replay=True)`, without persistent workers, is exact in all"
)


class Resumer(Transient):
    def __init__(self, fit: Fit, *, replay: bool) -> None:
        self._fit, self._trainer = fit, fit.trainer
        self._fit_loop = fit_loop = fit.trainer.fit_loop
        self._loop = loop = fit_loop.epoch_loop
        if not hasattr(fit_loop, "restarted_mid_epoch"):
            raise RuntimeError(f"ExactResume needs Lightning 2.5 or later, and this is {lightning.__version__}.")
        require(fit_loop, _FIT_LOOP_NAMES)
        self._data = TrainData(fit, replay=replay)
        self._saved: dict[str, Any] | None = None
        """The state to resume from, until training has gone on from it."""
        self._reasons: list[str] = []
        self._unreported = False
        self._watches: list[DrawWatch] = []
        self._gradients: gradients.PendingGradients | None = None
        fit.position.rank_state = self._capture
        patches = fit.patches
        patches.around(fit_loop, "reset", self._reset_fit_loop)
        patches.around(fit_loop, "on_advance_start", self._start_epoch)
        patches.around(loop, "reset", lambda original: None if self._saved else original())
        patches.around(loop, "on_run_start", self._start_batches)
        patches.before(fit_loop, "on_advance_end", self._report_late)
        patches.around(loop, "advance", self._advance)
        patches.around(loop.val_loop, "run", self._validate)

    def close(self) -> None:
        for cursor in self._data.cursors:
            cursor.release()
        if self._gradients:
            self._gradients.close()
            self._buckets.stop_watching()

    def _advance(self, original: Any, fetcher: Any) -> None:
        original(fetcher)
        self._buckets.stop_watching()
        if self._unreported:
            self._report()

    def _validate(self, original: Any) -> Any:
        position = self._fit.position
        if self._trainer.sanity_checking or not (position.last_batch and position.validation_is_forced()):
            return original()
        # The epoch's end is saved as it is, so a validation that a longer run lacks must leave no trace.
        random = self._data.random_state()
        state = random.get()
        result = original()
        random.set(state)
        return result

    # Saving.

    def _capture(self) -> dict[str, Any] | None:
        position, loaders = self._fit.position, self._fit.loaders
        if position.phase in ("unstarted", "inside") or self._gradients is None:
            return None
        over = position.phase in AFTER_EPOCH or position.last_batch
        reasons: list[str] = []
        book = self._fit.training.book if self._fit.training else None
        return {
            "random": self._data.random_state().get(),
            "data": self._data.mark(over=over),
            "data_over": over,
            "warm": [is_warm(each) for each in loaders.train],
            "validation_warm": [is_warm(each) for each in loaders.validation],
            "reloads": [self._fit_loop._last_train_dl_reload_epoch, self._loop.val_loop._last_val_dl_reload_epoch],
            "metrics": running_metrics.capture(self._trainer, book, reasons),
            "gradients": self._gradients.capture(reasons, between_epochs=position.phase in AFTER_EPOCH),
            "module": self._module.capture(reasons, in_eval_mode=position.phase == "validation_ending"),
            "built": self._data.built,
            "reasons": reasons,
        }

    def state(self) -> dict[str, Any] | None:
        """A collective. The state is whole on rank 0 only."""
        if self._saved:
            return self._saved
        mark, trainer = self._fit.position.bookmark(), self._trainer
        own = mark.rank_state
        if own is not None:
            data = own["data"]
            cursors = [{**each, "start": random_state.encode(each["start"])} for each in data["cursors"]]
            own = {
                **own,
                **running_metrics.on_cpu({part: own[part] for part in ("gradients", "module")}),
                "random": random_state.encode(own["random"]),
                "data": {**data, "cursors": cursors, "random": random_state.encode(data["random"])},
                "shape": self._data.shape(),
            }
        # A signal handler may save while the ranks are at different points, so all must take part.
        ranks = self._fit.ranks.gather_on_rank_zero(own)
        if own is None or None in ranks:
            return {"phase": "unstarted" if mark.phase == "unstarted" else "inside"}
        return {
            "phase": mark.phase,
            "loops": mark.loops,
            "previous_step": mark.previous_step,
            "batches": trainer.num_training_batches,
            "accumulation": trainer.accumulate_grad_batches,
            "stopped": trainer.should_stop,
            "buckets": self._buckets.order,
            "ranks": ranks,
        }

    # Resuming.

    def load(self, saved: dict[str, Any] | None, checkpoint: dict[str, Any]) -> None:
        if saved and "ranks" in saved:
            self._saved, self._data.parked = saved, True
            self._data.built = next((own["built"] for own in saved["ranks"][self._fit.ranks.rank :]), "")
            checkpoint["loops"]["fit_loop"] = copy.deepcopy(saved["loops"])
            checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # That is rank 0's.
        elif self._fit.ranks.is_global_zero and not (saved and saved["phase"] == "unstarted"):
            why = "was saved in the middle of a batch" if saved else "holds no ExactResume state"
            warn(f"{self._fit.resumed} {why}, so training goes on as in stock Lightning, not bit for bit.")

    def begin(self) -> None:
        self._gradients = gradients.PendingGradients(self._trainer)
        self._module = ModuleState(self._trainer)
        self._buckets = gradients.Buckets(self._trainer)
        stoppers = builtin_callbacks(self._trainer.callbacks, "EarlyStopping")
        if self._saved and self._saved["stopped"] and any(s.wait_count >= max(s.patience, 1) for s in stoppers):
            self._trainer.should_stop = True  # Stock EarlyStopping would let a finished job train on.
        if self._saved and self._saved["phase"] == "epoch_ending" and self._fit.position.finished:
            ranks = self._saved["ranks"]
            self._restore_metrics(ranks[self._fit.ranks.rank % len(ranks)])
            self._finish_epoch(log=False)

    def _reset_fit_loop(self, original: Any) -> None:
        if not self._saved:
            original()
            return
        # Lightning's restart logic guesses where a checkpoint was made, and drops scheduler steps and
        # validations. We know the place, so its loops are told that nothing is restarting.
        torch.set_grad_enabled(True)
        for loop in self._fit_loop, self._loop, self._loop.val_loop:
            loop.on_iteration_done()
        if self._saved["phase"] not in AFTER_EPOCH:
            self._fit_loop._restart_stage = "restarted_mid_epoch"  # Or the epoch's first hooks would run again.

    def _start_epoch(self, original: Any) -> None:
        saved = self._saved
        if saved and saved["phase"] in AFTER_EPOCH:
            self._data.with_cursors(lambda: None)
            self._resume(saved)
            if saved["phase"] == "epoch_ending":
                self._finish_epoch()
        original()

    def _start_batches(self, original: Any, fetcher: Any) -> None:
        saved = self._saved
        self._data.start_epoch(original, fetcher)
        if not saved:
            return
        self._data.with_cursors(iter, fetcher)
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
        self._resume(saved)
        self._finish_batch(saved["phase"], fetcher)

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer, fit, val_loop = self._trainer, self._fit, self._loop.val_loop
        rank, size = fit.ranks.rank, len(saved["ranks"])
        own = saved["ranks"][rank % size]
        changes = self._changes(saved, own)
        self._reasons = [*changes, *own["reasons"]]
        self._saved = None
        if own["validation_warm"] and val_loop._combined_loader is None:
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
        fit.signals.shield(fit.loaders.validation)
        self._watches = [cursor.draws for cursor in self._data.cursors]
        for loader, warm in zip(fit.loaders.validation, own["validation_warm"], strict=False):
            self._watches.append(DrawWatch())
            set_warm(loader, False)
            with self._watches[-1].watching(loader, warm):
                set_warm(loader, warm)
        self._fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = own["reloads"]
        if builtin_callbacks(trainer.callbacks, "GradientAccumulationScheduler"):
            trainer.accumulate_grad_batches = saved["accumulation"]
        fresh = self._data.random_state().get()
        self._data.restore(saved, own, moved=any(self._fit.ranks.gather(bool(changes))))
        if trainer.global_step > 0:
            self._reasons += self._buckets.restore(saved["buckets"])
        self._module.restore(own["module"])
        if random_state.is_hidden_in_cudnn(trainer.lightning_module):
            self._reasons.append("cuDNN keeps the random state of a recurrent layer's `dropout` to itself")
        fit.partial_epoch = False
        if rank < size:
            self._restore_metrics(own)
            assert self._gradients is not None
            self._gradients.restore(own["gradients"])
        else:
            trainer._logger_connector._first_loop_iter = own["metrics"]["connector"]["_first_loop_iter"]
        if not self._data.random_state().set(random_state.decode(own["random"]) if rank < size else fresh):
            self._reasons.append("the loaders have other generators than before")
        fit.position.phase, fit.position.previous_step = saved["phase"], saved["previous_step"]
        self._unreported = True  # That takes a batch, and all reasons go into one warning.

    def _restore_metrics(self, own: dict[str, Any]) -> None:
        training = self._fit.training
        running_metrics.restore(self._trainer, training.book if training else None, own["metrics"])

    def _changes(self, saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
        pairs: dict[str, Any] = {"world size": (len(saved["ranks"]), self._fit.ranks.size)}
        if not (saved["phase"] in AFTER_EPOCH and self._trainer.reload_dataloaders_every_n_epochs):
            pairs.update({what: (own["shape"][what], now) for what, now in self._data.shape().items()})
            if all(old == new for old, new in pairs.values()):
                pairs = {"number of batches": (saved["batches"], self._trainer.num_training_batches)}
        return [f"the {what} was {_one(old)} and is {_one(new)}" for what, (old, new) in pairs.items() if old != new]

    def _finish_batch(self, phase: str, fetcher: Any) -> None:
        """Do what Lightning had left to do for the saved batch."""
        loop, connector = self._loop, self._trainer._logger_connector
        if phase == "between_batches":
            return
        if phase == "batch_ending":
            connector.on_batch_end()
            connector.update_train_step_metrics()
        elif phase == "validation_ending":
            connector._first_loop_iter = False
        if phase != "batch_ending":  # Not asked again, since a validation by the clock would not be due now.
            loop._should_check_val_fx = lambda fetcher: phase == "validation_due"
        loop.val_loop.batch_progress.total.reset()
        try:
            loop.on_advance_end(fetcher)
        finally:
            vars(loop).pop("_should_check_val_fx", None)

    def _finish_epoch(self, *, log: bool = True) -> None:
        """Do what Lightning does after `on_train_epoch_end`."""
        connector = self._trainer._logger_connector
        if self._fit.training:
            self._fit.training.epoch_values(complete=True)
        with self._fit.position.in_finished_epoch():
            connector.on_epoch_end()
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._loop._batches_that_stepped -= 1
            (connector.update_train_epoch_metrics if log else connector.reset_results)()
            self._loop._batches_that_stepped += 1

    def _report(self) -> None:
        """After the first resumed batch, and for workers that draw only later, at that epoch's end."""
        reasons, self._reasons, self._unreported = self._reasons, [], False
        if any(watch.seen for watch in self._watches):
            reasons.append(_WORKERS_DRAW)
        reasons = list(dict.fromkeys(each for theirs in self._fit.ranks.gather(reasons) for each in theirs))
        if _WORKERS_DRAW in reasons:
            self._watches = []
        if reasons and self._fit.ranks.is_global_zero:
            warn(f"ExactResume cannot go on bit for bit: {'; '.join(reasons)}.")

    def _report_late(self) -> None:
        if self._watches:
            self._report()
            self._watches = []


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
