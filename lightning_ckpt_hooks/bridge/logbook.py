"""What one of Lightning's loops has logged on this rank, and its values over all ranks.

`trainer.callback_metrics` cannot serve: it mixes old values with fresh ones and has no batch sizes. So
we watch the loop's result collection, which every `self.log` goes through.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.data import _extract_batch_size

from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.lazy_sync import compute_synced
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.distributed.fused import Share, Table, Total
from lightning_ckpt_hooks.distributed.ranks import Ranks


class Key(NamedTuple):
    label: str
    """As loggers see it, with `_step` or `_epoch` where a value is logged both ways."""
    op: str
    loader: int | None


class Use(NamedTuple):
    """Where Lightning sends a value."""

    name: str
    logger: bool
    bar: bool
    local: bool
    """Neither `sync_dist` nor torchmetrics reduces it."""
    double: bool
    per_batch: bool


@dataclass(slots=True)
class Line:
    """One `self.log` call site, and what it logged last."""

    step_key: Key
    epoch_key: Key
    use: Use
    value: Any = None
    weight: float = 1
    tick: int = 0
    samples: Any = None
    """For a synced mean, this rank's own count. Lightning's sync overwrites the result's."""


class Logbook:
    def __init__(self, results: Any, ranks: Ranks, patches: Patches, tick: Callable[[], int]) -> None:
        require(results, "training batch dataloader_idx _get_cache _forked_name valid_items")
        self.results = results
        self.lines: dict[str, Line] = {}
        self.listeners: list[Callable[[Line], None]] = []
        self.steps: Table[Key] = Table(ranks)
        self._epochs: Table[Key] = Table(ranks)
        self._tick = tick
        self._given_size: int | None = None
        self._inferred = (-1, 1)
        self._shown: dict[bool, dict[Key, tuple[Use, torch.Tensor, float]]] = {True: {}, False: {}}
        self._patches = patches
        patches.around(results, "_extract_batch_size", self._see_batch_size)
        patches.around(results, "update_metrics", self._see_value)

    def _see_batch_size(self, original: Any, metric: Any, batch_size: int | None, meta: Any) -> Any:
        self._given_size = batch_size
        return original(metric, batch_size, meta)

    def _see_value(self, original: Any, key: str, value: Any, batch_size: int) -> None:
        original(key, value, batch_size)
        metric = self.results[key]
        line = self.lines.get(key) or self.line_for(key)
        line.tick = self._tick()
        line.value = value if metric.is_tensor else metric._forward_cache
        line.weight = self._batch_size() if self._given_size is None else self._given_size
        if not line.use.local and line.epoch_key.op == "ratio":
            line.samples = metric.cumulated_batch_size.clone()
        self._shown[True].pop(line.step_key, None)
        self._shown[False].pop(line.epoch_key, None)
        for listener in self.listeners:
            listener(line)

    def _batch_size(self) -> int:
        """Lightning infers this for epoch means only, and we need it for steps too."""
        if self.results.batch is None:
            return 1
        if self._inferred[0] != self._tick():
            try:
                size = next(_extract_batch_size(self.results.batch), None)
            except RecursionError:
                size = None
            self._inferred = self._tick(), size or 1
        return self._inferred[1]

    def line_for(self, key: str) -> Line:
        metric = self.results[key]
        require(metric, "is_tensor has_reset _forward_cache _computed meta.sync.should")
        meta, op = metric.meta, "mean"
        if metric.is_tensor:
            op = next(each for each in ("mean", "sum", "min", "max") if getattr(meta, f"is_{each}_reduction"))
            self._patches.around(metric, "to", partial(_move_if_needed, metric))
        name, step_label = self.results._forked_name(metric, True)
        _, epoch_label = self.results._forked_name(metric, False)
        local = metric.is_tensor and (not meta.sync.should or meta.sync.rank_zero_only)
        double = metric.is_tensor and metric.value.dtype == torch.float64
        self.lines[key] = Line(
            Key(step_label, op, meta.dataloader_idx),
            Key(epoch_label, "ratio" if metric.is_tensor and op == "mean" else op, meta.dataloader_idx),
            Use(name, meta.logger, meta.prog_bar, local, double, "epoch" not in meta.fx),
        )
        return self.lines[key]

    def _live(self) -> Iterator[tuple[Line, Any]]:
        for key, line in self.lines.items():
            if not (metric := self.results[key]).has_reset:
                yield line, metric

    def names(self) -> set[str]:
        """What a monitor could name, so far, on this rank."""
        found = set()
        for key, line in self.lines.items():
            meta = self.results[key].meta
            if meta.on_epoch:
                found |= {line.use.name, line.epoch_key.label}
            if meta.on_step and self.results.training:
                found |= {line.use.name, line.step_key.label}
        return found

    def names_over_batches(self) -> set[str]:
        """The epoch values, of all ranks, that are made up batch by batch."""
        uses: Any = self._epochs.notes
        return {name for key, use in uses.items() if use.per_batch for name in (use.name, key.label)}

    def logs_steps(self) -> bool:
        return any(line.use.local and self.results[key].meta.on_step for key, line in self.lines.items())

    def reduce_steps(self, *, show: bool) -> dict[Key, Total]:
        shares = {
            line.step_key: Share(line.step_key.op, line.value, line.weight, line.tick, line.use)
            for line, metric in self._live()
            if metric.meta.on_step and is_scalar(line.value)
        }
        return self._reduce(self.steps, shares, show)

    def reduce_epoch(self, *, show: bool, complete: bool) -> dict[str, float]:
        """`complete` says that nothing more will be logged, so torchmetrics objects can be computed."""
        if complete:
            compute_synced(self.results)
        shares = {}
        for line, metric in self._live():
            key, weight = line.epoch_key, 1.0
            if not metric.meta.on_epoch:
                continue
            if metric.is_tensor:
                value = metric.value
                if key.op == "ratio":
                    weight = metric.cumulated_batch_size if line.samples is None else line.samples
            else:
                value = metric._computed
            if is_scalar(value):
                shares[key] = Share(key.op, value, weight, 0, line.use)
        return self.by_name(self._reduce(self._epochs, shares, show), self._epochs)

    def by_name(self, totals: dict[Key, Total], table: Table[Key]) -> dict[str, float]:
        values = {}
        for key, total in totals.items():
            use: Any = table.notes[key]
            # The shortest decimal with the same float32 value: a logged 0.6 reads as 0.6.
            with np.errstate(over="ignore"):
                value = total.value if use.double else float(str(np.float32(total.value)))
            values[use.name] = values[key.label] = value
        return values

    def _reduce(self, table: Table[Key], shares: dict[Key, Share], show: bool) -> dict[Key, Total]:
        totals = table.reduce(shares)
        if show:
            shown = self._shown[table is self.steps] = {}
            uses: Any = table.notes
            for dtype in torch.float32, torch.float64:
                keys = [k for k in totals if uses[k].local and uses[k].double == (dtype == torch.float64)]
                if keys:
                    tensors = torch.tensor([totals[key].value for key in keys], dtype=dtype, device="cpu")
                    both = zip(keys, tensors.to(self._device).unbind(), tensors.tolist(), strict=True)
                    shown.update((key, (uses[key], tensor, number)) for key, tensor, number in both)
        return totals

    def show_global_values(self, device: torch.device) -> None:
        """From now on, Lightning reads a reduced value in the place of this rank's own.

        It is on `device` as Lightning's own are: NCCL refuses a CPU tensor that is logged again with `sync_dist`.
        """
        self._device = device
        self._patches.around(self.results, "metrics", self._metrics)
        self._patches.around(self.results, "reset", self._reset)

    def _metrics(self, original: Any, on_step: bool) -> Any:
        if not on_step:
            for _, metric in self.results.valid_items():
                if metric.is_tensor and metric.meta.on_epoch and not metric.meta.sync.should:
                    metric.compute()  # Lightning advises `sync_dist` only for what is not computed yet.
        metrics = original(on_step)
        for key, (use, value, number) in self._shown[on_step].items():
            if key.loader == self.results.dataloader_idx:
                if use.logger:
                    metrics["log"][key.label] = value
                if self.results.training or not on_step:
                    metrics["callback"][use.name] = metrics["callback"][key.label] = value
                if use.bar:
                    metrics["pbar"][key.label] = number
        return metrics

    def _reset(self, original: Any, metrics: bool | None = None, fx: str | None = None) -> None:
        original(metrics=metrics, fx=fx)
        if fx is None:
            self._shown = {True: {}, False: {}}

    def shown(self, on_step: bool) -> dict[str, torch.Tensor]:
        items = self._shown[on_step].items()
        return {name: value for key, (use, value, _) in items for name in (use.name, key.label)}


def _move_if_needed(metric: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Each `self.log` moves its result to the value's device, by a walk that takes most of the call's time."""
    if len(args) == 1 and not kwargs and all(getattr(metric, name).device == args[0] for name in metric._defaults):
        return metric
    return original(*args, **kwargs)


def is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
