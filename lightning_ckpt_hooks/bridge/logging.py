"""What `self.log` has stored.

`trainer.callback_metrics` cannot serve: it mixes old values with fresh ones, has no batch sizes, and may
start a collective. So we read the loop's result collection, which every `self.log` goes through.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import data

from lightning_ckpt_hooks.bridge.compat import lightning_classes, require
from lightning_ckpt_hooks.bridge.progress import evaluation_loop

_OPS = "mean", "sum", "min", "max"
_PASSIVE_READS = "get_metrics", "_extract_stats"


class LoggedValue:
    """One `self.log` call site."""

    def __init__(self, results: Any, key: str) -> None:
        self.result = result = results[key]
        require(result, "is_tensor has_reset _forward_cache _computed _defaults meta.sync.should")
        meta = result.meta
        self.is_tensor: bool = result.is_tensor
        self.on_step, self.on_epoch, self.to_logger, self.to_bar = (
            meta.on_step,
            meta.on_epoch,
            meta.logger,
            meta.prog_bar,
        )
        self.loader: int | None = meta.dataloader_idx
        self.name, self.step_label = results._forked_name(result, True)
        _, self.epoch_label = results._forked_name(result, False)
        self.op = next(op for op in _OPS if getattr(meta, f"is_{op}_reduction")) if self.is_tensor else "mean"
        self.local = self.is_tensor and (not meta.sync.should or meta.sync.rank_zero_only)
        self.double = self.is_tensor and result.value.dtype == torch.float64
        self.per_batch = "epoch" not in meta.fx
        self.at_start = meta.fx == "on_train_start"

    @property
    def is_live(self) -> bool:
        return not self.result.has_reset

    @property
    def step_value(self) -> Any:
        return self.result._forward_cache

    @property
    def epoch_value(self) -> Any:
        """For a mean, the weighted sum. For a metric object, its result if that has been computed."""
        return self.result.value if self.is_tensor else self.result._computed

    @property
    def samples(self) -> Any:
        return self.result.cumulated_batch_size

    def count_in_floats(self) -> None:
        self.result.cumulated_batch_size = self.samples.to(self.epoch_value.dtype)

    def totals(self) -> dict[str, Any]:
        """A copy of what the epoch's value is computed from. A metric object has its own."""
        return {name: getattr(self.result, name).clone() for name in self.result._defaults}

    def set_totals(self, totals: dict[str, Any]) -> None:
        vars(self.result).update(totals)

    def zero_totals(self) -> None:
        self.set_totals({name: torch.zeros_like(each) for name, each in self.totals().items()})

    def add_weight(self, value: Any, samples: int) -> None:
        """Make a value that has gone into a mean count for so many more samples."""
        self.result.value = self.result.value + value * samples
        self.result.cumulated_batch_size = self.samples + samples


class Results:
    """The values of the training loop, or of the loop that validates or tests."""

    def __init__(self, trainer: Trainer, *, training: bool) -> None:
        loop = trainer.fit_loop.epoch_loop if training else evaluation_loop(trainer)
        require(loop, "_results._get_cache _results._forked_name _results.valid_items _results.batch")
        require(data, "_extract_batch_size")  # The public function warns, and raises for a batch with no size.
        self.training = training
        self._results: Any = loop._results

    @property
    def loader(self) -> int | None:
        return self._results.dataloader_idx  # type: ignore[no-any-return]

    @property
    def in_batch(self) -> bool:
        return self._results.batch is not None

    def describe(self, key: str) -> LoggedValue:
        return LoggedValue(self._results, key)

    def infer_batch_size(self) -> int:
        try:
            return next(data._extract_batch_size(self._results.batch), None) or 1
        except RecursionError:
            return 1

    def compute_synced(self) -> None:
        """Make the collectives that a read of the epoch's values would make, in Lightning's order."""
        for _, result in self._results.valid_items():
            if not result.is_tensor or result.meta.sync.should:
                self._results._get_cache(result, False)

    def compute_unsynced(self) -> None:
        """Lightning advises `sync_dist` only for a value that is not computed yet."""
        for _, result in self._results.valid_items():
            if result.is_tensor and result.meta.on_epoch and not result.meta.sync.should:
                result.compute()

    def has_computed_objects(self) -> bool:
        return any(result._computed is not None for result in self._objects())

    def forget_computed_objects(self) -> None:
        for result in self._objects():
            result._computed = result.value._computed = None

    def _objects(self) -> list[Any]:
        return [result for _, result in self._results.valid_items() if not result.is_tensor]


class Readers:
    """The Trainer's side: what loggers, monitors and hooks read."""

    def __init__(self, trainer: Trainer) -> None:
        require(trainer, "_logger_connector._callback_metrics _logger_connector._first_loop_iter")
        self._connector = trainer._logger_connector
        self._passive = lightning_classes("callbacks.ProgressBar") + lightning_classes("callbacks.LearningRateMonitor")

    def is_passive_read(self) -> bool:
        """Whether the current read is by a progress bar, which may show this rank's value, or `LearningRateMonitor`.

        The latter only adds to `callback_metrics`. If Lightning renames these methods, we merely reduce more often.
        """
        frame: FrameType | None = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name in _PASSIVE_READS and isinstance(frame.f_locals.get("self"), self._passive):
                return True
        return False

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """The raw dict. The Trainer's property would first compute missing values."""
        return self._connector._callback_metrics

    def show(self, values: dict[str, Any]) -> None:
        self._connector._callback_metrics.update(values)

    @property
    def see_epoch_values(self) -> bool:
        return self._connector._first_loop_iter is None

    @property
    def is_logging_step(self) -> bool:
        return self._connector.should_update_logs

    def log(self, values: dict[str, Any], step: int) -> None:
        self._connector.log_metrics(values, step)


def move_if_needed(move: Callable[[], Any], result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each `self.log` moves its result to the value's device, by a walk that takes most of the call's time."""
    if len(args) == 1 and not kwargs and all(getattr(result, name).device == args[0] for name in result._defaults):
        return result
    return move()
