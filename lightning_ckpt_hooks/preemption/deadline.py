"""When to stop, so that the last save is done within a time limit."""

import time

from torch.nn.parameter import is_lazy

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.torch_state.shards import local

_ASSUMED_BYTES_PER_SECOND = 50e6


class Deadline:
    def __init__(self, run: Run, seconds: float) -> None:
        self._run, self._pending = run, run.use(PendingSave)
        self._end = run.load_request.made_at + seconds
        self._last_stop_point: float | None = None
        self._longest_gap = self._assumed_write = 0.0
        self._first_step, self._warned = 0, False
        run.on(Event.RESTORED, self._start)

    def _start(self) -> None:
        self._first_step = self._run.trainer.global_step
        self._guess_write()

    def _guess_write(self) -> None:
        """Estimate a write's duration until one has been timed. An optimizer commonly adds two copies of a weight."""
        weights = self._run.trainer.lightning_module.parameters()
        sizes = (local(each).nbytes * (3 if each.requires_grad else 1) for each in weights if not is_lazy(each))
        self._assumed_write = sum(sizes) / _ASSUMED_BYTES_PER_SECOND

    def note_stop_point(self) -> None:
        """Record a point where the run could stop, to learn the longest gap between two."""
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap, now - (self._last_stop_point or now))
        self._last_stop_point = now

    def is_near(self) -> bool:
        """The ranks agree during one step and save after the next. A pending write comes before the last one."""
        write = self._assumed_write if self._pending.longest_write is None else self._pending.longest_write
        is_near = time.monotonic() + 2 * self._longest_gap + 2.5 * write >= self._end
        if is_near and self._run.trainer.global_step == self._first_step:  # Each launch would stop at this step.
            if self._run.is_global_zero and self._run.state.source and not self._warned:
                self._warned = True
                warn(
                    "The time of `stop_after` is up before this launch has trained a step. It trains one, and so "
                    "overruns the limit. Allow more time."
                )
            return False
        return is_near
