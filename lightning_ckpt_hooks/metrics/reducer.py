"""When `LogReducer` reduces.

A collective cannot wait until someone reads a value, because a progress bar or a user reads on one rank
alone. So values are reduced at points that all ranks reach, wherever a reader is expected.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.logging import Readers, move_if_needed
from lightning_ckpt_hooks.bridge.progress import in_hook
from lightning_ckpt_hooks.metrics.evaluation import EvaluationValues
from lightning_ckpt_hooks.metrics.overlay import Overlay
from lightning_ckpt_hooks.metrics.recorder import LogEntry
from lightning_ckpt_hooks.metrics.rounds import EvalRounds
from lightning_ckpt_hooks.metrics.training import EpochValues, TrainingValues
from lightning_ckpt_hooks.run.run import Run

_HAS_LOGGER, _HAS_READER = 1, 2


class EvaluationReducer:
    def __init__(self, run: Run) -> None:
        recorder = run.use(EvaluationValues).recorder
        run.use(EvalRounds).reduce_each_step(recorder)
        Overlay(run, recorder)


class TrainingReducer:
    def __init__(self, run: Run) -> None:
        self._trainer, self._progress, self._readers = run.trainer, run.progress, Readers(run.trainer)
        self._training = run.use(TrainingValues)
        self._table = self._training.recorder.steps
        self._table.raise_flag(_HAS_LOGGER if run.trainer.loggers else 0)
        self._is_dev_run, self._first_batch = run.is_dev_run, True
        self._is_read_expected = False
        Overlay(run, self._training.recorder)
        run.use(EpochValues).reduce_after_monitors_too()
        run.on(Event.READ_VALUES, self._see_read)
        run.on(Event.BUILTIN_SAVER_STEP, self._before_builtin_saver)
        run.on(Event.BATCH_TRAINED, self._before_batch_hooks, Order.SYNC)
        run.on(Event.BATCH_HOOKS_DONE, self._after_batch_hooks, Order.SYNC)
        run.on(Event.BEFORE_VALIDATION, self._training.settle_steps, Order.SYNC)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._before_epoch_hooks, Order.SYNC)

    @contextmanager
    def expected_read(self, *, reduce: bool) -> Iterator[None]:
        """All ranks enter this. A read in the block does not make every later step reduce."""
        if reduce:
            self._training.reduce_steps()
        self._is_read_expected = True
        try:
            yield
        finally:
            self._is_read_expected = False

    def _see_read(self, read: Callable[[], Any], training: bool, on_step: bool) -> Any:
        is_news = training and on_step and not (self._is_read_expected or self._table.flags & _HAS_READER)
        if is_news and in_hook(self._trainer) and not self._readers.is_passive_read():
            self._table.raise_flag(_HAS_READER)  # Some hook looks at `callback_metrics`.
        return read()

    def _before_builtin_saver(self, call: Callable[[], None], may_save: bool) -> None:
        with self.expected_read(reduce=may_save):
            call()

    def _before_batch_hooks(self) -> None:
        if self._first_batch or self._table.flags & _HAS_READER:
            self._training.reduce_steps()

    @property
    def reduces_this_batch(self) -> bool:
        """Whether this batch's values are reduced after its hooks have run."""
        trainer, flags = self._trainer, self._table.flags
        stepped = not (self._progress.accumulating and trainer.lightning_module.automatic_optimization)
        logged = flags & _HAS_LOGGER and (self._readers.is_logging_step or self._is_dev_run)
        plateau = any(each.reduce_on_plateau and each.interval == "step" for each in trainer.lr_scheduler_configs)
        return bool(self._first_batch or flags & _HAS_READER or (stepped and (logged or plateau)))

    def _after_batch_hooks(self) -> None:
        if self.reduces_this_batch:
            self._training.settle_steps()
        self._first_batch = False

    def _before_epoch_hooks(self) -> None:
        self._training.settle_steps()
        self._training.recorder.reduce_epoch(complete=False)


def skip_needless_moves(run: Run) -> None:
    """At each `self.log`, Lightning walks the stored result to move it to the device that it is on."""

    def extend(entry: LogEntry) -> None:
        if entry.logged.is_tensor:
            run.seams.install_on(Event.MOVE_VALUE, entry.logged.result)

    run.on(Event.MOVE_VALUE, move_if_needed)
    run.use(EvaluationValues).recorder.on_new_entry.subscribe(extend)
    if run.is_fit:
        run.use(TrainingValues).recorder.on_new_entry.subscribe(extend)
