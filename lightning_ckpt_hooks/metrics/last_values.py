"""`callback_metrics` after the relaunch of a finished job, which trains nothing and so logs nothing."""

import torch

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.logging import Readers
from lightning_ckpt_hooks.metrics.recorder import scalars_in
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class LastValues:
    def __init__(self, run: Run) -> None:
        self._run, self._readers = run, Readers(run.trainer)
        self._loaded: dict[str, float] = {}
        run.keep("last values", Part(self._capture, self._restore))
        run.on(Event.EPOCH_START, self._loaded.clear)
        run.on(Event.FIT_LOOP_DONE, self._fill_callback_metrics)

    def _capture(self) -> dict[str, float] | None:
        if not self._run.progress.finished:
            return None
        return {**self._loaded, **scalars_in(self._readers.callback_metrics)}

    def _restore(self, values: dict[str, float] | None) -> None:
        self._loaded.update(values or {})

    def _fill_callback_metrics(self) -> None:
        present = self._readers.callback_metrics
        self._readers.show({name: _tensor(value) for name, value in self._loaded.items() if name not in present})


def _tensor(value: float) -> torch.Tensor:
    """In single precision, as most were logged, unless that would round it."""
    single = torch.tensor(value, dtype=torch.float32, device="cpu")
    return single if single.item() == value else torch.tensor(value, dtype=torch.float64, device="cpu")
