"""Which value is judged, which score is better, and when patience runs out."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every

EarnedBy = Literal["step", "validation", "epoch"]
Kind = Literal["batch", "validation", "evaluation", "epoch"]
COUNTERS = "epoch", "step"
"""These can be monitored without being logged."""


@dataclass(frozen=True)
class Observation:
    """The global values at a point in training, the same on every rank.

    The kinds: a "batch" was trained; a "validation" ended; a callback made an "evaluation" in
    mid-epoch; an "epoch" ended, or was cut short by the end of training.
    """

    kind: Kind
    epoch: int
    step: int
    previous_step: int
    values: Mapping[str, float]
    """The values that became known at this point."""
    step_values: Callable[[], Mapping[str, float]]
    """Returns the values of training steps. This may cost a collective, so all ranks must call it."""
    unjudged: Collection[str]
    """Names whose training values must not be ranked."""
    counters: Mapping[str, float]
    """Those of `COUNTERS` whose names have not been logged."""


class Candidate(NamedTuple):
    score: float
    earned_by: EarnedBy


@dataclass(frozen=True)
class Monitor:
    """A metric, and how its values compare."""

    name: str
    mode: str
    min_delta: float = 0.0
    ties: str = "first"
    every: Every | None = None

    def __post_init__(self) -> None:
        arguments.text("monitor", self.name)
        arguments.choice("mode", self.mode, "max", "min")
        arguments.number("min_delta", self.min_delta, least=0)
        arguments.choice("ties", self.ties, "first", "last")

    def looks_at(self, seen: Observation) -> bool:
        if seen.kind != "batch":
            return True
        return self.every is not None and self.every.due_between(seen.previous_step, seen.step)

    def fresh(self, seen: Observation) -> float | None:
        """The value to judge at this point, if there is one."""
        if not self.looks_at(seen) or self.name in seen.unjudged:
            return None
        if self.name in seen.counters and self.name not in seen.step_values():
            is_turn = seen.kind == "batch" if self.every else seen.kind != "evaluation"
            return seen.counters[self.name] if is_turn else None
        if seen.kind == "batch":
            return seen.step_values().get(self.name, seen.values.get(self.name))
        if seen.kind != "epoch":
            return seen.values.get(self.name)
        last_step = seen.step_values().get(self.name)
        if self.every is not None and last_step is not None:
            return None  # It has been judged by the step.
        return seen.values.get(self.name, last_step)

    def nominate(self, seen: Observation, earlier: Candidate | None) -> Candidate | None:
        """The score for the next save. If one step has several, the best is used."""
        score = self.fresh(seen)
        if score is None or not self.beats(score, earlier.score if earlier else None):
            return earlier
        return Candidate(score, seen.kind if seen.kind in ("validation", "epoch") else "step")

    def gain(self, score: float, other: float) -> float:
        return score - other if self.mode == "max" else other - score

    def beats(self, score: float, other: float | None) -> bool:
        if not math.isfinite(score):
            return False
        if other is None:
            return True
        gain = self.gain(score, other)
        if math.isclose(gain, self.min_delta):  # 0.8 - 0.7 is a hair above 0.1.
            return self.ties == "last"
        return gain > self.min_delta


@dataclass
class Patience:
    """Counts the checks since the last one that improved on the best and beat the baseline."""

    monitor: Monitor
    limit: int
    baseline: float | None = None
    best: float | None = None
    wait: int = 0

    def go_on_from(self, best: float | None, wait: int) -> None:
        self.best, self.wait = best, wait

    def check(self, score: float) -> None:
        self.wait += 1
        if self.monitor.beats(score, self.best):
            self.best = score
            if self.baseline is None or self.monitor.gain(score, self.baseline) > 0:
                self.wait = 0

    @property
    def spent(self) -> bool:
        return self.wait >= max(self.limit, 1)
