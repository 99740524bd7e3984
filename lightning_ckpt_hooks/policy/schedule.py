"""Schedules by optimizer step and by epoch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Every:
    """Every so many optimizer steps or finished epochs. 0 is off."""

    steps: int = 0
    epochs: int = 0
    first_epoch: int = 0
    """How many epochs are finished when this is first due."""

    def due_between(self, previous_step: int, step: int) -> bool:
        # With several optimizers a batch makes several steps, and may jump over a multiple.
        return self.steps > 0 and step // self.steps > previous_step // self.steps

    def due_after(self, epoch: int) -> bool:
        beyond = epoch + 1 - self.first_epoch
        return self.epochs > 0 and beyond >= 0 and beyond % self.epochs == 0
