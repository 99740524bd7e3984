"""What one of Lightning's loops has logged on this rank, and its values over all ranks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.logging import LoggedValue, Results
from lightning_ckpt_hooks.distributed.fused import Share, Table, Total
from lightning_ckpt_hooks.metrics.listeners import Listeners
from lightning_ckpt_hooks.run.run import Run


class Key(NamedTuple):
    label: str
    """As loggers see it, with `_step` or `_epoch` where a value is logged both ways."""
    op: str
    loader: int | None


class Routing(NamedTuple):
    """Where Lightning sends a value."""

    name: str
    logger: bool
    bar: bool
    local: bool
    """Neither `sync_dist` nor torchmetrics reduces it."""
    double: bool
    per_batch: bool


@dataclass(slots=True)
class LogEntry:
    """One `self.log` call site, and what it logged last."""

    logged: LoggedValue
    step_key: Key
    epoch_key: Key
    routing: Routing
    value: Any = None
    weight: float = 1
    tick: int = 0
    samples: Any = None
    """For a synced mean, this rank's own count. Lightning's sync overwrites the result's."""

    def note(self, value: Any, weight: float, tick: int) -> None:
        self.value, self.weight, self.tick = value if self.logged.is_tensor else self.logged.step_value, weight, tick
        if not self.routing.local and self.epoch_key.op == "ratio":
            self.samples = self.logged.samples.clone()

    def stored(self) -> dict[str, Any]:
        return {"value": self.value, "weight": self.weight, "tick": self.tick, "samples": self.samples}

    def restore(self, stored: dict[str, Any]) -> None:
        for name, value in (stored or {"value": self.logged.step_value}).items():
            setattr(self, name, value)

    def add_weight(self, samples: int) -> None:
        """Make the last value count for so many more samples in its epoch's mean."""
        self.logged.add_weight(self.value, samples)
        self._recount()

    def take_back(self) -> None:
        """Undo all that this rank has logged here. A repeated sample cannot change a minimum or maximum."""
        self.weight = 0
        if self.logged.is_tensor and self.logged.on_epoch and self.logged.op in ("mean", "sum"):
            self.logged.zero_totals()
            self._recount()

    def totals(self) -> tuple[Any, dict[str, Any]]:
        return self.samples, self.logged.totals()

    def set_totals(self, totals: tuple[Any, dict[str, Any]]) -> None:
        self.samples = totals[0]
        self.logged.set_totals(totals[1])

    def _recount(self) -> None:
        if self.samples is not None:
            self.samples = self.logged.samples.clone()


class LogRecorder:
    def __init__(self, run: Run, *, training: bool, tick: Callable[[], int]) -> None:
        """`tick` counts batches, so that only values of the same batch are combined."""
        self.results = Results(run.trainer, training=training)
        self.entries: dict[str, LogEntry] = {}
        self.steps: Table[Key] = Table(run.ranks)
        self.epochs: Table[Key] = Table(run.ranks)
        self.on_new_entry: Listeners[[LogEntry]] = Listeners()
        self.on_logged: Listeners[[LogEntry]] = Listeners()
        self.on_reduced: Listeners[[Table[Key], dict[Key, Total]]] = Listeners()
        self._tick = tick
        self.size_was_given = False
        """Whether the latest `self.log` call passed `batch_size`."""
        self._inferred_size = (-1, 1)
        run.on(Event.VALUE_LOGGED, self._see_value, Order.TRACK)

    def _see_value(self, training: bool, key: str, value: Any, batch_size: int | None) -> None:
        if training != self.results.training:
            return
        entry, tick = self.entries.get(key) or self.add_entry(key), self._tick()
        entry.note(value, self._batch_size(tick) if batch_size is None else batch_size, tick)
        self.size_was_given = batch_size is not None
        self.on_logged.tell(entry)

    def _batch_size(self, tick: int) -> int:
        """Lightning infers this for epoch means only, and we need it for steps too."""
        if not self.results.in_batch:
            return 1
        if self._inferred_size[0] != tick:
            self._inferred_size = tick, self.results.infer_batch_size()
        return self._inferred_size[1]

    def add_entry(self, key: str) -> LogEntry:
        logged = self.results.describe(key)
        entry = self.entries[key] = LogEntry(
            logged,
            Key(logged.step_label, logged.op, logged.loader),
            Key(logged.epoch_label, "ratio" if logged.is_tensor and logged.op == "mean" else logged.op, logged.loader),
            Routing(logged.name, logged.to_logger, logged.to_bar, logged.local, logged.double, logged.per_batch),
        )
        self.on_new_entry.tell(entry)
        return entry

    def forget_entry(self, key: str) -> None:
        self.entries.pop(key, None)

    def _live(self) -> Iterator[LogEntry]:
        return (entry for entry in self.entries.values() if entry.logged.is_live)

    def names(self, *, placeholders: bool = True) -> set[str]:
        """What a monitor could name, so far, on this rank. A placeholder is logged in `on_train_start`."""
        found = set()
        for entry in self.entries.values():
            if entry.logged.at_start and not placeholders:
                continue
            if entry.logged.on_epoch:
                found |= {entry.routing.name, entry.epoch_key.label}
            if entry.logged.on_step and self.results.training:
                found |= {entry.routing.name, entry.step_key.label}
        return found

    def names_over_batches(self) -> set[str]:
        """The epoch values, of all ranks, that are made up batch by batch."""
        routings: Any = self.epochs.notes
        return {name for key, routing in routings.items() if routing.per_batch for name in (routing.name, key.label)}

    def step_names(self) -> set[str]:
        own = (entry for entry in self.entries.values() if entry.logged.on_step)
        return {name for entry in own for name in (entry.routing.name, entry.step_key.label)}

    def has_unsynced_step_values(self) -> bool:
        return any(entry.routing.local and entry.logged.on_step for entry in self.entries.values())

    def reduce_steps(self) -> dict[Key, Total]:
        shares = {
            entry.step_key: Share(entry.step_key.op, entry.value, entry.weight, entry.tick, entry.routing)
            for entry in self._live()
            if entry.logged.on_step and is_scalar(entry.value)
        }
        return self._reduce(self.steps, shares)

    def reduce_epoch(self, *, complete: bool) -> dict[str, float]:
        """Reduce the epoch's values. `complete` means that nothing more will be logged.

        Synced values are then computed first. Otherwise no hook may have read them yet: see `run.lazy_syncs`.
        """
        if complete:
            self.results.compute_synced()
        shares = {}
        for entry in self._live():
            key, value, weight = entry.epoch_key, entry.logged.epoch_value, 1.0
            if key.op == "ratio":
                weight = entry.logged.samples if entry.samples is None else entry.samples
            if entry.logged.on_epoch and is_scalar(value):
                shares[key] = Share(key.op, value, weight, 0, entry.routing)
        return by_name(self._reduce(self.epochs, shares), self.epochs)

    def _reduce(self, table: Table[Key], shares: dict[Key, Share]) -> dict[Key, Total]:
        totals = table.reduce(shares)
        self.on_reduced.tell(table, totals)
        return totals


def by_name(totals: dict[Key, Total], table: Table[Key]) -> dict[str, float]:
    values = {}
    for key, total in totals.items():
        routing: Any = table.notes[key]
        values[routing.name] = values[key.label] = as_logged(total.value, double=routing.double)
    return values


def as_logged(value: float, *, double: bool) -> float:
    """The shortest decimal with the same float32 value: a logged 0.6 reads as 0.6."""
    with np.errstate(over="ignore"):
        return value if double else float(str(np.float32(value)))


def is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def scalars_in(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if is_scalar(value)}
