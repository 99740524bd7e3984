"""Where Lightning's loops stand. The Trainer shows the step and the epoch, and none of the rest."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.compat import require

_NAMES = """
    fit_loop._can_stop_early fit_loop._data_fetcher fit_loop.epoch_loop._batches_that_stepped
    fit_loop.epoch_loop._num_ready_batches_reached fit_loop.epoch_loop._should_accumulate
    fit_loop.epoch_loop._should_check_val_fx fit_loop.epoch_loop.batch_progress.total.ready
    fit_loop.epoch_progress.current.processed lightning_module._current_fx_name
"""


def evaluation_loop(trainer: Trainer) -> Any:
    """The loop that validates or tests in the current call of the Trainer."""
    if trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if trainer.state.fn == "test" else trainer.validate_loop


def in_hook(trainer: Trainer) -> bool:
    return trainer.lightning_module._current_fx_name is not None


@contextmanager
def as_hook(trainer: Trainer, name: str) -> Iterator[None]:
    """In the block, `self.log` works as in that hook. A validation that the block runs leaves the batch unfinished."""
    require(trainer, "_logger_connector._first_loop_iter")
    module, connector = trainer.lightning_module, trainer._logger_connector
    earlier = module._current_fx_name, connector._first_loop_iter
    module._current_fx_name = name
    try:
        yield
    finally:
        module._current_fx_name, connector._first_loop_iter = earlier


class Progress:
    def __init__(self, trainer: Trainer) -> None:
        require(trainer, _NAMES)
        self._trainer = trainer
        self._fit_loop: Any = trainer.fit_loop
        self._loop: Any = trainer.fit_loop.epoch_loop

    @property
    def last_batch(self) -> bool:
        return bool(self._loop._num_ready_batches_reached())

    @property
    def accumulating(self) -> bool:
        return bool(self._loop._should_accumulate())

    @property
    def can_stop(self) -> bool:
        """Whether `min_epochs` and `min_steps` are met."""
        return bool(self._fit_loop._can_stop_early)

    @property
    def stopping(self) -> bool:
        """No further batch will be trained, in this epoch or another."""
        trainer = self._trainer
        return 0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and self.can_stop)

    @property
    def finished(self) -> bool:
        # `fit_loop.done` would print.
        return self.stopping or 0 <= self._fit_loop.max_epochs <= self.next_epoch

    @property
    def batches_done(self) -> int:
        return int(self._loop.batch_progress.total.ready)

    @property
    def batches_done_in_epoch(self) -> int:
        return int(self._loop.batch_progress.current.ready)

    @property
    def logging_step(self) -> int:
        """The step that Lightning gives its loggers."""
        return int(self._loop._batches_that_stepped)

    @property
    def next_epoch(self) -> int:
        """The epoch of the next batch. After a resume, `current_epoch` may still be that of the checkpoint."""
        return int(self._fit_loop.epoch_progress.current.processed)

    @property
    def in_epoch(self) -> bool:
        return bool(self._fit_loop.epoch_progress.current.started > self.next_epoch)

    @property
    def unfinished_scheduler_steps(self) -> int:
        """It rises by one while a scheduler steps, and stays there if that raises."""
        counts = self._loop.scheduler_progress.total
        return int(counts.ready - counts.completed)

    def validation_is_forced(self) -> bool:
        """Lightning validates when asked to stop, even where no validation is scheduled."""
        if not self._trainer.should_stop:
            return False
        self._trainer.should_stop = False
        try:
            return not self._loop._should_check_val_fx(self._fit_loop._data_fetcher)
        finally:
            self._trainer.should_stop = True

    @contextmanager
    def as_epoch(self, epoch: int) -> Iterator[None]:
        """In the block, `trainer.current_epoch` is this one."""
        counts = self._fit_loop.epoch_progress.current
        earlier, counts.completed = counts.completed, epoch
        try:
            yield
        finally:
            counts.completed = earlier

    def in_finished_epoch(self) -> AbstractContextManager[None]:
        """Between two epochs, make `trainer.current_epoch` the one that has just ended."""
        return self.as_epoch(self._trainer.current_epoch - 1)
