"""Find a monitor that will never get a value, as early as that can be known."""

from collections.abc import Iterable

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.messages import did_you_mean, listed
from lightning_ckpt_hooks.metrics.recorder import LogRecorder
from lightning_ckpt_hooks.policy.metric_names import is_misspelt
from lightning_ckpt_hooks.policy.scores import COUNTERS


class MonitorCheck:
    def __init__(self, trainer: Trainer, ranks: Ranks, recorders: Iterable[LogRecorder], epoch_end_code: bool) -> None:
        self.seen: set[str] = set()
        self._promised: set[str] = set()
        self._trainer, self._ranks, self._recorders = trainer, ranks, list(recorders)
        self._logged: set[str] = set()
        self._passed: set[str] = set() if epoch_end_code else {"epoch"}

    def see(self, names: Iterable[str]) -> None:
        self.seen.update(names)

    def promise(self, name: str) -> None:
        """An evaluation of this name has yet to run."""
        self._promised.add(name)

    def fulfil(self, name: str) -> None:
        self._promised.discard(name)

    def passed(self, kind: str) -> None:
        self._passed.add(kind)

    def require(self, who: str, name: str) -> None:
        """Raise if the name has had no value, no kind of hook is left that could log it, and none will later."""
        trainer = self._trainer
        if name in self.seen or name in self._logged or "batch" not in self._passed:
            return
        if any(name == each or name.startswith(f"{each}/") for each in self._promised):
            return
        validates = trainer.enable_validation and any(trainer.num_val_batches or [1])
        if (validates and "validation" not in self._passed) or "epoch" not in self._passed:
            return
        if not (problem := self.problem(who, name)) or name in self._logged:
            return
        # Without validation, a stock saver waits too: for the end of a warm-up, or in a refit on all the data.
        if validates or any(is_misspelt(name, each) for each in self.seen | self._logged):
            raise ValueError(problem)

    def problem(self, who: str, name: str) -> str | None:
        """A collective, if the name has had no value."""
        if name in self.seen or name in COUNTERS:
            return None
        self._logged.update(*self._ranks.gather({each for recorder in self._recorders for each in recorder.names()}))
        if name in self._logged:
            return f"{who} monitors {name!r}, but training ended before it had a value to judge."
        known = sorted(self.seen | self._logged | self._promised)
        return f"{who} monitors {name!r}, which was not logged. Logged: {listed(known)}.{did_you_mean(name, known)}"
