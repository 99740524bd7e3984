"""Many named scalars, of any mix of reductions, in one collective."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from lightning_ckpt_hooks.distributed.ranks import Ranks, gather_rows

K = TypeVar("K", bound=Hashable)
Scalar = float | torch.Tensor

# "mean" weighs each rank's value; "ratio" takes values that are weighted sums already.
_OPS = ("mean", "ratio", "sum", "min", "max")


class Share(NamedTuple):
    """One rank's part of a value. Only the parts with the highest `tick` count."""

    op: str
    value: Scalar
    weight: Scalar = 1.0
    tick: int = 0
    note: object = None
    """Sent once with a new key, for the ranks that never log that key."""


class Total(NamedTuple):
    value: float
    weight: float
    tick: int


def floats(scalars: Sequence[Scalar]) -> list[float]:
    """Python numbers, with one wait for each device and type, and not one for each tensor."""
    numbers: list[float] = list(scalars)  # type: ignore[arg-type]
    on_device: dict[tuple[torch.device, torch.dtype], list[int]] = {}  # A stack of mixed types would round.
    for place, scalar in enumerate(scalars):
        if isinstance(scalar, torch.Tensor):
            if scalar.is_cpu:
                numbers[place] = scalar.item()
            else:
                on_device.setdefault((scalar.device, scalar.dtype), []).append(place)
    for places in on_device.values():
        stacked = torch.stack([torch.as_tensor(scalars[place]).reshape(()) for place in places])
        for place, number in zip(places, stacked.tolist(), strict=True):
            numbers[place] = number
    return numbers


class Table(Generic[K]):
    """Pairs values by key. The ranks learn new keys together, and from then on send numbers only."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._columns: dict[K, int] = {}
        self._ops = np.empty(0, dtype=np.int64)
        self.notes: dict[K, object] = {}
        self._own_flags = 0
        self.flags = 0
        """The OR of all ranks' flag bits, as of the last reduction."""

    def raise_flag(self, bit: int) -> None:
        self._own_flags |= bit

    def reduce(self, shares: Mapping[K, Share]) -> dict[K, Total]:
        news = {key: (s.op, s.note) for key, s in shares.items() if key not in self._columns}
        rows = self._exchange({} if news else shares, bool(news))
        if rows is None:
            self._learn(self._ranks.gather(news))
            rows = self._exchange(shares, False)
            assert rows is not None
        totals = zip(self._columns, *self._combine(rows), strict=True)
        return {key: Total(value, weight, int(tick)) for key, value, weight, tick in totals if tick >= 0}

    def _learn(self, news: list[dict[K, tuple[str, object]]]) -> None:
        ops = self._ops.tolist()
        for key, (op, note) in (item for each in news for item in each.items()):
            if key not in self._columns:
                self._columns[key], self.notes[key] = len(ops), note
                ops.append(_OPS.index(op))
        self._ops = np.array(ops, dtype=np.int64)

    def _exchange(self, shares: Mapping[K, Share], has_news: bool) -> np.ndarray | None:
        """An array of shape (ranks, 3, keys) with value, weight and tick. None if any rank has a new key."""
        row = np.full((3, len(self._columns) + 1), -1.0)
        row[:2, -1] = has_news, self._own_flags
        if shares:
            _, values, weights, ticks, _ = zip(*shares.values(), strict=True)
            row[:, [self._columns[key] for key in shares]] = floats(values), floats(weights), ticks
        rows = gather_rows(torch.from_numpy(row)).numpy() if self._ranks.size > 1 else row[None]
        for flags in rows[:, 1, -1].tolist():
            self.flags |= int(flags)
        return None if rows[:, 0, -1].any() else rows[:, :, :-1]

    def _combine(self, rows: np.ndarray) -> tuple[list[float], list[float], list[float]]:
        values, weights, ticks = rows[:, 0], rows[:, 1], rows[:, 2]
        newest = ticks.max(0)
        counts = ticks == newest
        weight = weights.sum(0, where=counts)
        with np.errstate(all="ignore"):
            total = values.sum(0, where=counts)
            by_op = (
                (values * weights).sum(0, where=counts & (weights > 0)) / weight,
                values.sum(0, where=counts & (weights > 0)) / weight,
                total,
                values.min(0, where=counts, initial=np.inf),
                values.max(0, where=counts, initial=-np.inf),
            )
        return np.choose(self._ops, by_op).tolist(), weight.tolist(), newest.tolist()
