"""Which value is judged, which score is better, and when patience runs out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every, Moment


class Scored(Protocol):
    @property
    def score(self) -> float | None: ...
    @property
    def order(self) -> int: ...


S = TypeVar("S", bound=Scored)


class Candidate(NamedTuple):
    score: float
    early: bool
    """It was earned before the hooks at the epoch's end."""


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

    def looks_at(self, moment: Moment) -> bool:
        return moment.kind != "batch" or (self.every is not None and self.every.due(moment))

    def fresh(self, moment: Moment) -> float | None:
        """The value to judge at this moment, if there is one."""
        if not self.looks_at(moment) or self.name in moment.unjudged:
            return None
        if moment.kind == "batch":
            return moment.step_values().get(self.name)
        if moment.kind != "epoch":
            return moment.values.get(self.name)
        last_step = moment.step_values().get(self.name)
        if self.every is not None and last_step is not None:
            return None  # It has been judged by the step.
        return moment.values.get(self.name, last_step)

    def nominate(self, moment: Moment, earlier: Candidate | None) -> Candidate | None:
        """The value for the next save. Where one step has several, the best stands for it."""
        score = self.fresh(moment)
        if score is None or not self.beats(score, earlier.score if earlier else None):
            return earlier
        return Candidate(score, early=moment.kind != "epoch")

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

    def rank(self, file: Scored) -> tuple[float, int]:
        """Sorts the best first."""
        return self.gain(0, file.score or 0), file.order if self.ties == "first" else -file.order

    def displaced(self, score: float, ranked: Sequence[S], top_k: int) -> list[S] | None:
        """What `score` pushes out of the top k (-1 keeps all), or None if it does not get in."""
        if top_k == 0 or not math.isfinite(score):
            return None
        if top_k == -1 or len(ranked) < top_k:
            return []
        losers = list(ranked[top_k - 1 :])
        return losers if self.beats(score, losers[0].score) else None


@dataclass
class Patience:
    """Counts the checks since the last one that improved on the best and beat the baseline."""

    monitor: Monitor
    limit: int
    baseline: float | None = None
    best: float | None = None
    wait: int = 0

    def check(self, score: float) -> None:
        self.wait += 1
        if self.monitor.beats(score, self.best):
            self.best = score
            if self.baseline is None or self.monitor.gain(score, self.baseline) > 0:
                self.wait = 0

    @property
    def spent(self) -> bool:
        return self.wait >= max(self.limit, 1)
