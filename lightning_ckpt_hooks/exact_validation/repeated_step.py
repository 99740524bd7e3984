"""Take an evaluation step back out of the logged values and the metric objects.

With fewer samples than ranks, some ranks have only padding. They must still run it: a rank that has logged nothing
would miss the collectives at the end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.metrics.recorder import LogRecorder
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.metric_objects import metric_objects


class RepeatedStep:
    def __init__(self, run: Run, recorder: LogRecorder) -> None:
        self._trainer, self._recorder = run.trainer, recorder
        self._before: list[tuple[Any, str, Any]] | None = None
        recorder.on_logged.subscribe(lambda entry: None if self._before is None else entry.take_back())
        run.on(Event.EVAL_BATCH_END, self._end_step, Order.TRACK)

    def comes_next(self) -> None:
        self._before = self._metric_states()

    def _end_step(self) -> None:
        before, self._before = self._before, None
        _restore(before or [])

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """For a step that will be run again."""
        metrics = self._metric_states()
        entries = {key: entry.totals() for key, entry in self._recorder.entries.items()}
        try:
            yield
        except Exception:
            _restore(metrics)
            for key, entry in self._recorder.entries.items():
                if key in entries:
                    entry.set_totals(entries[key])
                else:
                    entry.take_back()
            raise

    def _metric_states(self) -> list[tuple[Any, str, Any]]:
        """A copy of each tensor state, and the length of each list state."""
        held = (each for callback in callbacks_of(self._trainer) for each in vars(callback).values())
        holder = nn.ModuleList(
            [self._trainer.lightning_module, *(each for each in held if isinstance(each, nn.Module))]
        )
        metrics = metric_objects(holder).values()
        states = ((metric, name, getattr(metric, name)) for metric in metrics for name in metric._defaults)
        return [(metric, name, each.clone() if torch.is_tensor(each) else len(each)) for metric, name, each in states]


def _restore(states: list[tuple[Any, str, Any]]) -> None:
    for metric, name, before in states:
        now = getattr(metric, name)
        if torch.is_tensor(before):
            setattr(metric, name, before)
        elif isinstance(now, list):  # An empty part keeps the type and the shape that the other ranks have.
            now[before:] = [torch.atleast_1d(each)[:0] if torch.is_tensor(each) else each for each in now[before:]]
