"""Exact resume: take what each rank needs to go on, and put Lightning's loops back at that point."""

import copy
from typing import Any

import lightning
import torch
from torch.utils.data import IterableDataset

from lightning_ckpt_hooks.bridge import gradients, random_state, running_metrics
from lightning_ckpt_hooks.bridge.compat import require, stock
from lightning_ckpt_hooks.bridge.cursor import Cursor, DrawWatch, is_warm, set_warm
from lightning_ckpt_hooks.bridge.module_state import ModuleState
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.random_state import RandomState
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.messages import warn

_FIT_LOOP_NAMES = """
    _restarting _resuming_from_checkpoint _last_train_dl_reload_epoch _combined_loader_states_to_load
    epoch_loop.val_loop._last_val_dl_reload_epoch epoch_loop.val_loop._seen_batches_per_dataloader
    epoch_loop.val_loop._has_run
"""
_AFTER_EPOCH = ("epoch_ending", "between_epochs")
_WORKERS_DRAW = (
    "DataLoader workers draw random numbers, which differ from here on. The order of samples is exact. "
    "`ExactResume(replay=True)`, without persistent workers, is exact in all"
)


class Resumer(Transient):
    def __init__(self, fit: Fit, *, replay: bool) -> None:
        self._fit, self._trainer, self._replay = fit, fit.trainer, replay
        self._fit_loop = fit_loop = fit.trainer.fit_loop
        self._loop = loop = fit_loop.epoch_loop
        if not hasattr(fit_loop, "restarted_mid_epoch"):
            raise RuntimeError(f"ExactResume needs Lightning 2.5 or later, and this is {lightning.__version__}.")
        require(fit_loop, _FIT_LOOP_NAMES)
        self._cursors: list[Cursor] = []
        self._built = ""
        self._before_fetch: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        """The state to resume from, until training has gone on from it."""
        self._reasons: list[str] = []
        self._unreported = False
        self._watches: list[DrawWatch] = []
        self._gradients: gradients.PendingGradients | None = None
        fit.position.rank_state = self._capture
        patches = fit.patches
        patches.around(fit_loop, "setup_data", self._setup_data)
        patches.around(fit_loop, "_load_combined_loader_states", self._make_cursors)
        patches.around(fit.loaders, "remake_train_iterator", self._with_cursors)
        patches.around(fit_loop, "reset", self._reset_fit_loop)
        patches.around(fit_loop, "on_advance_start", self._start_epoch)
        patches.around(loop, "reset", lambda original: None if self._saved else original())
        patches.around(loop, "on_run_start", self._start_batches)
        patches.before(fit_loop, "on_advance_end", self._report_late)
        patches.around(loop, "advance", self._advance)
        patches.around(loop.val_loop, "run", self._validate)

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.release()
        if self._gradients:
            self._gradients.close()
            self._buckets.stop_watching()

    # Following the data.

    def _setup_data(self, original: Any) -> None:
        # `train_dataloader()` may draw its data, so a resumed run calls it in the same random state.
        random, cursors = RandomState(self._trainer.strategy.root_device), self._cursors
        saved = self._saved["ranks"][self._fit.ranks.rank :] if self._saved else []
        if saved and saved[0]["built"]:
            random.set(random_state.decode(saved[0]["built"]))
        before = random.get()
        try:
            original()
        finally:
            self._hide_cursors()
        if self._cursors is not cursors:
            self._built = random_state.encode(before)

    def _make_cursors(self, original: Any) -> None:
        original()
        device, parked = self._trainer.strategy.root_device, self._saved is not None
        self._loaders = self._fit_loop._combined_loader._flattened
        self._cursors = [Cursor(loader, device, parked=parked) for loader in self._loaders]
        self._fit_loop._combined_loader._flattened = self._cursors

    def _hide_cursors(self) -> None:
        combined = self._fit_loop._combined_loader
        if combined is not None and combined._flattened is self._cursors:
            combined._flattened = self._loaders

    def _with_cursors(self, action: Any, *args: Any) -> None:
        """Lightning's iterator gets the cursors. All other code sees the user's loaders."""
        combined = self._fit_loop._combined_loader
        if [id(cursor.loader) for cursor in self._cursors] != list(map(id, combined._flattened)):
            self._make_cursors(lambda: None)  # The Tuner has made the loaders anew.
        combined._flattened = self._cursors
        try:
            action(*args)
        finally:
            self._hide_cursors()

    def _prefetches(self) -> bool:
        """Without a length, Lightning reads one batch ahead."""
        fetcher = self._fit_loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "batches")

    def _advance(self, original: Any, fetcher: Any) -> None:
        if self._prefetches():
            self._before_fetch = self._mark_data(self._random.get())
        original(fetcher)
        self._buckets.stop_watching()
        if self._unreported:
            self._report()

    def _validate(self, original: Any) -> Any:
        position = self._fit.position
        if self._trainer.sanity_checking or not (position.last_batch and position.validation_is_forced()):
            return original()
        # The epoch's end is saved as it is, so a validation that a longer run lacks must leave no trace.
        random = self._all_random()
        state = random.get()
        result = original()
        random.set(state)
        return result

    def _mark_data(self, random: Any = None) -> dict[str, Any]:
        fetcher = self._fit_loop._data_fetcher
        iterator = self._fit_loop._combined_loader._iterator
        place = {name: copy.copy(vars(iterator)[name]) for name in ("_idx", "_consumed") if name in vars(iterator)}
        cursors = [cursor.mark() for cursor in self._cursors]
        return {"cursors": cursors, "iterator": place, "fetched": fetcher.fetched, "random": random}

    def _all_random(self) -> RandomState:
        loaders = self._fit.loaders
        return RandomState(self._trainer.strategy.root_device, loaders.train + loaders.validation)

    def _shape(self) -> dict[str, list[Any]]:
        """What the position in the data depends on, for each loader."""
        shapes = [_shape_of(each) for each in self._fit.loaders.train]
        return {what: [each[what] for each in shapes] for what in _shape_of(None)}

    # Saving.

    def _capture(self) -> dict[str, Any] | None:
        position, loaders = self._fit.position, self._fit.loaders
        if position.phase in ("unstarted", "inside") or self._gradients is None:
            return None
        over = position.phase in _AFTER_EPOCH or position.last_batch
        reasons: list[str] = []
        book = self._fit.training.book if self._fit.training else None
        return {
            "random": self._all_random().get(),
            "data": self._before_fetch if self._prefetches() and not over else self._mark_data(),
            "data_over": over,
            "warm": [is_warm(each) for each in loaders.train],
            "validation_warm": [is_warm(each) for each in loaders.validation],
            "reloads": [self._fit_loop._last_train_dl_reload_epoch, self._loop.val_loop._last_val_dl_reload_epoch],
            "metrics": running_metrics.capture(self._trainer, book, reasons),
            "gradients": self._gradients.capture(reasons, between_epochs=position.phase in _AFTER_EPOCH),
            "module": self._module.capture(reasons, in_eval_mode=position.phase == "validation_ending"),
            "built": self._built,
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
                **running_metrics.on_cpu({part: own[part] for part in ("metrics", "gradients", "module")}),
                "random": random_state.encode(own["random"]),
                "data": {**data, "cursors": cursors, "random": random_state.encode(data["random"])},
                "shape": self._shape(),
            }
        # A signal handler may save while the ranks are at different points, so all must take part.
        ranks = self._fit.ranks.gather_on_first(own)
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
            self._saved = saved
            checkpoint["loops"]["fit_loop"] = copy.deepcopy(saved["loops"])
            checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # That is rank 0's.
        elif self._fit.ranks.first and not (saved and saved["phase"] == "unstarted"):
            why = "was saved in the middle of a batch" if saved else "holds no ExactResume state"
            warn(f"{self._fit.resumed} {why}, so training goes on as in stock Lightning, not bit for bit.")

    def begin(self) -> None:
        self._gradients = gradients.PendingGradients(self._trainer)
        self._module = ModuleState(self._trainer)
        self._buckets = gradients.Buckets(self._trainer)
        stoppers = stock(self._trainer.callbacks, "EarlyStopping")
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
        if self._saved["phase"] not in _AFTER_EPOCH:
            self._fit_loop._restart_stage = "restarted_mid_epoch"  # Or the epoch's first hooks would run again.

    def _start_epoch(self, original: Any) -> None:
        saved = self._saved
        if saved and saved["phase"] in _AFTER_EPOCH:
            self._with_cursors(lambda: None)
            self._resume(saved)
            if saved["phase"] == "epoch_ending":
                self._finish_epoch()
        original()

    def _start_batches(self, original: Any, fetcher: Any) -> None:
        saved = self._saved
        self._with_cursors(original, fetcher)
        self._random = self._all_random()
        if not saved:
            return
        self._with_cursors(iter, fetcher)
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
        self._watches = [cursor.draws for cursor in self._cursors]
        for loader, warm in zip(fit.loaders.validation, own["validation_warm"], strict=False):
            self._watches.append(DrawWatch())
            set_warm(loader, False)
            with self._watches[-1].watching(loader, warm):
                set_warm(loader, warm)
        self._fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = own["reloads"]
        if stock(trainer.callbacks, "GradientAccumulationScheduler"):
            trainer.accumulate_grad_batches = saved["accumulation"]
        fresh = self._all_random().get()
        self._restore_data(saved, own, moved=any(self._fit.ranks.gather(bool(changes))))
        if trainer.global_step > 0:
            self._reasons += self._buckets.restore(saved["buckets"])
        self._module.restore(own["module"])
        fit.partial_epoch = False
        if rank < size:
            self._restore_metrics(own)
            assert self._gradients is not None
            self._gradients.restore(own["gradients"])
        else:
            trainer._logger_connector._first_loop_iter = own["metrics"]["connector"]["_first_loop_iter"]
        if not self._all_random().set(random_state.decode(own["random"]) if rank < size else fresh):
            self._reasons.append("the loaders have other generators than before")
        fit.position.phase, fit.position.previous_step = saved["phase"], saved["previous_step"]
        self._unreported = True  # That takes a batch, and all reasons go into one warning.

    def _restore_metrics(self, own: dict[str, Any]) -> None:
        training = self._fit.training
        running_metrics.restore(self._trainer, training.book if training else None, own["metrics"])

    def _changes(self, saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
        pairs: dict[str, Any] = {"world size": (len(saved["ranks"]), self._fit.ranks.size)}
        if not (saved["phase"] in _AFTER_EPOCH and self._trainer.reload_dataloaders_every_n_epochs):
            pairs.update({what: (own["shape"][what], now) for what, now in self._shape().items()})
            if all(old == new for old, new in pairs.values()):
                pairs = {"number of batches": (saved["batches"], self._trainer.num_training_batches)}
        return [f"the {what} was {_one(old)} and is {_one(new)}" for what, (old, new) in pairs.items() if old != new]

    def _restore_data(self, saved: dict[str, Any], own: dict[str, Any], *, moved: bool) -> None:
        data, fetcher = own["data"], self._fit_loop._data_fetcher
        marks = [{**each, "start": random_state.decode(each["start"])} for each in data["cursors"]]
        marks = [marks[min(index, len(marks) - 1)] for index in range(len(self._cursors))]
        if moved:
            data, marks = self._rescaled(saved, data, marks, over=own["data_over"])
        if own["data_over"]:
            for index, (cursor, mark) in enumerate(zip(self._cursors, marks, strict=True)):
                cursor.go_to_epoch_start(mark, warm=any(own["warm"][index : index + 1]))
            return
        for cursor, mark in zip(self._cursors, marks, strict=True):
            cursor.go_to(mark, replay=self._replay, show_progress=self._fit.ranks.first)
        vars(self._fit_loop._combined_loader._iterator).update(copy.deepcopy(data["iterator"]))
        fetcher.fetched, fetcher.done = data["fetched"], False
        if self._prefetches():
            if (random := random_state.decode(data["random"])) is not None:
                self._random.set(random)
            self._before_fetch = self._mark_data(self._random.get())
            # The batch that Lightning had read ahead. Its `__next__` would hand that out, not keep it.
            for batch in _take_one(fetcher.iterator):
                fetcher.batches.append(batch)
                fetcher.fetched += 1

    def _rescaled(
        self, saved: dict[str, Any], data: dict[str, Any], marks: list[dict[str, Any]], *, over: bool
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The same share of the epoch, in the batches that it has now."""
        progress, batches = self._loop.batch_progress, self._trainer.num_training_batches
        done = progress.current.ready
        if saved["phase"] not in _AFTER_EPOCH and float("inf") not in (batches, saved["batches"]):
            done = done * batches // saved["batches"]
            done -= 0 if over else done % self._trainer.accumulate_grad_batches
            progress.current.load_state_dict(dict.fromkeys(progress.current.state_dict(), done))
        rescaled = []
        for cursor, mark in zip(self._cursors, marks, strict=True):
            start = {"at_first": mark["start"]["at_iter"], **mark["start"]}
            count = done % (_length(cursor) or done + 1)
            rescaled.append({"start": start, "count": count, "exhausted": False, "own": None})
        return {**data, "iterator": {"_idx": done}, "fetched": done}, rescaled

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
        if reasons and self._fit.ranks.first:
            warn(f"ExactResume cannot go on bit for bit: {'; '.join(reasons)}.")

    def _report_late(self) -> None:
        if self._watches:
            self._report()
            self._watches = []


def _shape_of(loader: Any) -> dict[str, int | None]:
    batcher = loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler
    size, dataset = getattr(batcher, "batch_size", None), getattr(loader, "dataset", loader)
    return {
        "batch size": size if isinstance(size, int) else None,
        "data length": _length(dataset),
        "number of stream workers": getattr(loader, "num_workers", None)
        if isinstance(dataset, IterableDataset)
        else None,
    }


def _take_one(iterator: Any) -> list[Any]:
    try:
        return [next(iterator)]
    except StopIteration:
        return []


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
