"""The step and the epoch of the current event, which Lightning's counters have often moved past."""

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.run import Run


class Position:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._progress = run, run.trainer, run.progress
        self.epoch = self.previous_step = self._batches_at_start = 0
        self.stepped = False
        """The latest batch made an optimizer step, or the epoch is over."""
        self.in_epoch_hooks = False
        self.epoch_finished = False
        """From the hooks at an epoch's end on: whether it ran to its last batch."""
        self.partial_epoch = False
        """This epoch was resumed without the running values of its earlier batches."""
        run.on(Event.RESTORED, self._start, Order.TRACK)
        run.on(Event.BATCH_END, self._end_batch, Order.TRACK)
        run.on(Event.BATCH_END, self._leave_batch, Order.EXIT)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._end_epoch, Order.TRACK)
        run.on(Event.EPOCH_DONE, self._leave_epoch, Order.TRACK)

    @property
    def new_steps(self) -> int:
        """At `BATCH_END`: how many optimizer steps the batch has made."""
        return self._trainer.global_step - self.previous_step

    def step_is_due(self, every: Every) -> bool:
        """From a batch's optimizer step to `BATCH_END`."""
        return every.due_between(self.previous_step, self._trainer.global_step)

    def epoch_is_due(self, every: Every) -> bool:
        """From the hooks at an epoch's end to `EPOCH_DONE`."""
        return self.epoch_finished and every.due_after(self.epoch)

    def resume_batch(self, previous_step: int) -> None:
        """An exact resume has brought back all of this epoch so far."""
        self.previous_step, self.partial_epoch = previous_step, False

    def resume_after_step(self) -> None:
        """The batch that is being ended made its optimizer step before the save."""
        self.stepped = True

    def resume_epoch_end(self, epoch: int) -> None:
        self.epoch = epoch

    def _start(self) -> None:
        self.epoch, self.previous_step = self._trainer.current_epoch, self._trainer.global_step
        self._batches_at_start = self._progress.batches_done
        self.partial_epoch = bool(self._run.state.source) and self._progress.in_epoch

    def _end_batch(self) -> None:
        self.epoch, self.stepped = self._trainer.current_epoch, self.new_steps != 0
        if self._run.state.source and self._progress.batches_done <= self._batches_at_start:
            self.stepped |= not self._progress.accumulating  # A resume ends the saved batch again.

    def _leave_batch(self) -> None:
        self.previous_step = self._trainer.global_step

    def _end_epoch(self) -> None:
        self.epoch, self.in_epoch_hooks = self._trainer.current_epoch, True
        self.epoch_finished = self._progress.last_batch or not self._progress.stopping

    def _leave_epoch(self) -> None:
        self.stepped, self.in_epoch_hooks, self.partial_epoch = True, False, False
