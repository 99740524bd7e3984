"""Make Lightning read a reduced value in the place of this rank's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.logging import Readers
from lightning_ckpt_hooks.distributed.fused import Table, Total
from lightning_ckpt_hooks.metrics.recorder import Key, LogEntry, LogRecorder, Routing
from lightning_ckpt_hooks.run.run import Run


class _Reduced(NamedTuple):
    routing: Routing
    tensor: torch.Tensor
    number: float


class Overlay:
    def __init__(self, run: Run, recorder: LogRecorder) -> None:
        self._run, self._recorder, self._results = run, recorder, recorder.results
        self._readers = Readers(run.trainer)
        self._reduced: dict[bool, dict[Key, _Reduced]] = {True: {}, False: {}}
        """Step values under True, and epoch values under False."""
        recorder.on_logged.subscribe(self._drop)
        recorder.on_reduced.subscribe(self._take)
        run.on(Event.READ_VALUES, self._read)
        if self._results.training:  # Drop the reduced values where Lightning has reset its own.
            run.on(Event.EPOCH_DONE, self._reset, Order.TRACK)
        else:
            run.on(Event.EVALUATE, self._evaluate)

    def _drop(self, entry: LogEntry) -> None:
        self._reduced[True].pop(entry.step_key, None)
        self._reduced[False].pop(entry.epoch_key, None)

    def _take(self, table: Table[Key], totals: dict[Key, Total]) -> None:
        on_step = table is self._recorder.steps
        routings: Any = table.notes
        reduced = self._reduced[on_step] = {}
        for dtype in torch.float32, torch.float64:
            keys = [key for key in totals if routings[key].local and routings[key].double == (dtype == torch.float64)]
            if keys:
                on_cpu = torch.tensor([totals[key].value for key in keys], dtype=dtype, device="cpu")
                # On the device, like Lightning's: NCCL refuses a CPU tensor that is logged again with `sync_dist`.
                tensors = on_cpu.to(self._run.trainer.strategy.root_device).unbind()
                for key, tensor, number in zip(keys, tensors, on_cpu.tolist(), strict=True):
                    reduced[key] = _Reduced(routings[key], tensor, number)
        if self._reaches_callbacks(on_step):
            named = {name: each.tensor for key, each in reduced.items() for name in (each.routing.name, key.label)}
            self._readers.show(named)

    def _reaches_callbacks(self, on_step: bool) -> bool:
        return self._results.training or not on_step

    def _read(self, read: Callable[[], Any], training: bool, on_step: bool) -> Any:
        if training != self._results.training:
            return read()
        if not on_step:
            self._results.compute_unsynced()
        values, loader, to_callbacks = read(), self._results.loader, self._reaches_callbacks(on_step)
        for key, (routing, tensor, number) in self._reduced[on_step].items():
            if key.loader == loader:
                if routing.logger:
                    values["log"][key.label] = tensor
                if to_callbacks:
                    values["callback"][routing.name] = values["callback"][key.label] = tensor
                if routing.bar:
                    values["pbar"][key.label] = number
        return values

    def _reset(self) -> None:
        self._reduced = {True: {}, False: {}}

    def _evaluate(self, evaluate: Callable[[], Any]) -> Any:
        try:
            return evaluate()
        finally:
            self._reset()
