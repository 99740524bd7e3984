"""The one notion of "is it time"."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Moment:
    """A point in training that every rank reaches, with the same figures on each.

    The kinds: a "batch" was trained; a "validation" ended; a callback made an "evaluation" in
    mid-epoch; an "epoch" ended, or was cut short by the end of training.
    """

    kind: Literal["batch", "validation", "evaluation", "epoch"]
    epoch: int
    step: int
    previous_step: int
    epoch_finished: bool = False
    values: Mapping[str, float] = field(default_factory=dict)
    """Global values that became known at this moment."""
    step_values: Callable[[], Mapping[str, float]] = dict
    """Global values of training steps. This may cost a collective, so all ranks must call it."""
    unjudged: Collection[str] = ()
    """Names whose training values must not be ranked."""


@dataclass(frozen=True)
class Every:
    """Every so many optimizer steps or finished epochs. 0 is off."""

    steps: int = 0
    epochs: int = 0
    first_epoch: int = 0
    """How many epochs are finished the first time."""

    def due(self, moment: Moment) -> bool:
        if moment.kind == "batch":
            return self.due_between(moment.previous_step, moment.step)
        return moment.epoch_finished and self.due_after(moment.epoch)

    def due_between(self, previous_step: int, step: int) -> bool:
        # With several optimizers a batch makes several steps, and may jump over a multiple.
        return self.steps > 0 and step // self.steps > previous_step // self.steps

    def due_after(self, epoch: int) -> bool:
        beyond = epoch + 1 - self.first_epoch
        return self.epochs > 0 and beyond >= 0 and beyond % self.epochs == 0
