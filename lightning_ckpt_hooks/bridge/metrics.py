"""When logged values are reduced, and the one notion of a global, fresh value.

A collective cannot wait until someone reads a value, because a progress bar or a user reads on one rank
alone. So values are reduced at fixed points that all ranks reach.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.compat import builtin_callbacks
from lightning_ckpt_hooks.bridge.logbook import Key, Logbook, is_scalar
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.distributed.fused import Total
from lightning_ckpt_hooks.distributed.ranks import Ranks

_HAS_LOGGER, _HAS_READER = 1, 2
_ROUND_SECONDS, _LONGEST_STRIDE = 0.2, 16


class Evaluation:
    """The values of a validation or test loop. Ranks may have different numbers of batches.

    Where something must be agreed after each batch, a rank that has run out goes on joining those rounds
    until all have.
    """

    def __init__(self, trainer: Any, loop: Any, ranks: Ranks, patches: Patches, *, show: bool) -> None:
        self.values: dict[str, float] = {}
        self.watch: Callable[[], None] | None = None
        """Called on all ranks in each round."""
        self._trainer, self._loop, self._ranks, self._show = trainer, loop, ranks, show
        self._tick = self._loaders_done = 0
        self._in_rounds = False
        self.book = Logbook(loop._results, ranks, patches, lambda: self._tick)
        if show:
            self.book.show_global_values(trainer.strategy.root_device)
        connector = trainer._logger_connector
        patches.before(loop, "on_run_start", self._start)
        patches.before(connector, "on_batch_end", self._end_batch)
        patches.before(loop, "_store_dataloader_outputs", lambda: self._end_loaders(self._loaders_done + 1))
        # A loader that was empty on this rank has to end too, and Lightning passes over it.
        patches.around(loop, "_evaluation_step", self._start_batch)
        patches.before(
            loop, "on_run_end", lambda: self._end_loaders(loop.num_dataloaders if loop._is_sequential else 1)
        )
        patches.before(connector, "on_epoch_end", self._end_epoch)

    def _start(self) -> None:
        self._loaders_done = 0
        self._start_loader()

    def _start_loader(self) -> None:
        self._in_rounds = self._show or self.watch is not None
        self._stride, self._since_round, self._round_ended = 1, 0, time.monotonic()

    def _end_batch(self) -> None:
        if self._trainer.training:
            return
        self._since_round += 1
        if self._in_rounds and self._since_round >= self._stride:
            self._round(has_batch=True)
        else:
            self._tick += 1

    def _round(self, *, has_batch: bool) -> bool:
        # A round makes the ranks wait for each other, so quick batches share one. All ranks take the same
        # stride, or one could wait here while another waits in a collective of the user's.
        pace = (time.monotonic() - self._round_ended) / max(self._since_round, 1)
        stride = min(2 * self._stride, _LONGEST_STRIDE, int(_ROUND_SECONDS / (pace + 1e-6)) + 1)
        flags = self._ranks.highest([has_batch, self._show and self.book.logs_steps(), -stride, self._tick])
        has_batch, logs_steps = bool(flags[0]), bool(flags[1])
        if has_batch and logs_steps:
            self.book.reduce_steps(show=True)
        if has_batch and self.watch:
            self.watch()
        self._in_rounds, self._tick = logs_steps or self.watch is not None, flags[3] + 1
        self._stride, self._since_round, self._round_ended = 1 if logs_steps else -flags[2], 0, time.monotonic()
        return has_batch

    def _start_batch(self, original: Any, batch: Any, batch_idx: int, loader: int, *args: Any) -> None:
        self._end_loaders(loader)
        original(batch, batch_idx, loader, *args)

    def _end_loaders(self, count: int) -> None:
        while self._loaders_done < count:
            while self._in_rounds and self._round(has_batch=False):
                pass
            self._reduce()
            self._loaders_done += 1
            if self._show:  # Ranks count batches apart outside rounds, and the next step values must pair.
                self._tick = self._ranks.highest([self._tick])[0]
            self._start_loader()

    def _end_epoch(self) -> None:
        if not self._trainer.training:
            self._reduce()

    def _reduce(self) -> None:
        self.values = self.book.reduce_epoch(show=self._show, complete=True)
        self._trainer._logger_connector._callback_metrics.update(self.book.shown(False))


class Training:
    """The values of the training loop. With `show`, steps are reduced only when something reads them."""

    def __init__(self, trainer: Any, ranks: Ranks, patches: Patches, *, show: bool) -> None:
        self._trainer, self._show = trainer, show
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._connector = trainer._logger_connector
        self.book = Logbook(loop._results, ranks, patches, lambda: loop.batch_progress.total.ready)
        self._totals: dict[Key, Total] = {}
        self._settled = -1
        self._first_batch = True
        self._ignore_reads = False
        if not show:
            return
        self.book.show_global_values(trainer.strategy.root_device)
        self.book.steps.own_flags = _HAS_LOGGER if trainer.loggers else 0
        patches.around(loop._results, "metrics", self._see_read)
        patches.after(loop.batch_progress, "increment_processed", self._before_batch_hooks)
        patches.before(self._connector, "on_batch_end", self._after_batch_hooks)
        patches.after(self._connector, "epoch_end_reached", self._before_epoch_hooks)
        if trainer.progress_bar_callback:
            patches.around(trainer.progress_bar_callback, "get_metrics", self._unseen)
        for monitor in builtin_callbacks(trainer.callbacks, "LearningRateMonitor"):
            patches.around(monitor, "_extract_stats", self._unseen)  # It gets `callback_metrics` only to add to it.
        for saver in builtin_callbacks(trainer.callbacks, "ModelCheckpoint"):
            patches.around(saver, "on_train_batch_end", partial(self._before_stock_saver, saver))

    def _see_read(self, original: Any, on_step: bool) -> Any:
        if on_step and not self._ignore_reads and self._trainer.lightning_module._current_fx_name:
            self.book.steps.own_flags |= _HAS_READER  # Some hook looks at `callback_metrics`.
        return original(on_step)

    def _unseen(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._ignore_reads = True
        try:
            return original(*args, **kwargs)
        finally:
            self._ignore_reads = False

    def _before_stock_saver(self, saver: Any, original: Any, *args: Any, **kwargs: Any) -> None:
        every = saver._every_n_train_steps
        if saver._train_time_interval or (every and self._trainer.global_step % every == 0):
            self._reduce_steps()
        self._unseen(original, *args, **kwargs)

    def _before_batch_hooks(self) -> None:
        if self._first_batch or self.book.steps.flags & _HAS_READER:
            self._reduce_steps()

    def _after_batch_hooks(self) -> None:
        trainer, flags = self._trainer, self.book.steps.flags
        if not trainer.training:
            return
        stepped = not (self._loop._should_accumulate() and trainer.lightning_module.automatic_optimization)
        logged = flags & _HAS_LOGGER and (self._connector.should_update_logs or trainer.fast_dev_run)
        plateau = any(each.reduce_on_plateau and each.interval == "step" for each in trainer.lr_scheduler_configs)
        if self._first_batch or flags & _HAS_READER or (stepped and (logged or plateau)):
            self.settle_steps()
        self._first_batch = False

    def _before_epoch_hooks(self) -> None:
        if self._trainer.training:
            self.settle_steps()
            self.epoch_values(complete=False)

    def _reduce_steps(self) -> None:
        self._totals = self.book.reduce_steps(show=self._show)
        self._connector._callback_metrics.update(self.book.shown(True))

    def settle_steps(self) -> None:
        """Reduce the values of the batch that is over, unless that is done."""
        if self._settled != self._loop.batch_progress.total.ready:
            self._settled = self._loop.batch_progress.total.ready
            self._reduce_steps()

    def step_values(self, *, this_batch: bool) -> dict[str, float]:
        """The latest values of this epoch, or only those of this batch."""
        self.settle_steps()
        totals = {key: t for key, t in self._totals.items() if t.tick == self._settled or not this_batch}
        return self.book.by_name(totals, self.book.steps)

    def epoch_values(self, *, complete: bool) -> dict[str, float]:
        values = self.book.reduce_epoch(show=self._show, complete=complete)
        self._connector._callback_metrics.update(self.book.shown(False))
        return values

    def own_values(self) -> dict[str, float]:
        """This rank's `callback_metrics`, which `LearningRateMonitor` and others fill without `self.log`."""
        return {name: float(value) for name, value in self._connector._callback_metrics.items() if is_scalar(value)}

    def publish(self, values: dict[str, float], step: int) -> None:
        """Hand values that are global already to Lightning's monitors and loggers."""
        device = self._trainer.strategy.root_device
        device = "cpu" if device.type == "mps" else device  # It has no float64.
        tensors = {name: torch.tensor(value, dtype=torch.float64, device=device) for name, value in values.items()}
        self._connector._callback_metrics.update(tensors)
        self._connector.log_metrics({"epoch": self._trainer.current_epoch, **tensors}, step)
