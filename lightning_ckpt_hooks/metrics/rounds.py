"""Keep the ranks in step in a validation or test loop, where they may have different numbers of batches.

A round is a small collective after a batch. A rank that has run out of batches joins rounds until all ranks have.
"""

import time
from collections.abc import Callable

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.metrics.listeners import Listeners
from lightning_ckpt_hooks.metrics.recorder import LogRecorder
from lightning_ckpt_hooks.run.run import Run

_ROUND_SECONDS, _LONGEST_STRIDE = 0.2, 16


class EvalRounds:
    def __init__(self, run: Run) -> None:
        self.tick = 0
        """Counts batches. In a round it is the same on all ranks."""
        self._watch: Callable[[], None] | None = None
        self._step_recorder: LogRecorder | None = None
        self.on_loader_end: Listeners[[]] = Listeners()
        self._run, self._ranks = run, run.ranks
        self._start()
        run.on(Event.EVAL_START, self._start, Order.TRACK)
        run.on(Event.EVAL_BATCH_END, self._end_batch, Order.SYNC)
        run.on(Event.EVAL_LOADER_END, self._end_loader, Order.SYNC)
        # A loader that was empty on this rank has to end too, and Lightning passes over it.
        run.on(Event.EVAL_BATCH_START, self._end_loaders, Order.SYNC)

    def call_each_round(self, watch: Callable[[], None] | None) -> None:
        """Set the function that runs in each round. All ranks call this."""
        self._watch = watch

    def reduce_each_step(self, recorder: LogRecorder) -> None:
        self._step_recorder = recorder

    def _start(self) -> None:
        self._loaders_done, self._start_hooks_may_read, self._is_between_loaders = 0, True, False
        self._start_loader()

    def _end_loader(self) -> None:
        """Two ends with no batch between them mean that the last loader has ended."""
        self._end_loaders(self._run.loaders.evaluation_passes if self._is_between_loaders else self._loaders_done + 1)
        self._is_between_loaders = True

    def _start_loader(self) -> None:
        self._in_rounds = self._step_recorder is not None or self._watch is not None
        self._stride, self._since_round, self._round_ended = 1, 0, time.monotonic()

    def _end_batch(self) -> None:
        self._since_round, self._is_between_loaders = self._since_round + 1, False
        if self._in_rounds and self._since_round >= self._stride:
            self._round(has_batch=True)
        else:
            self.tick += 1

    def _round(self, *, has_batch: bool) -> bool:
        """Returns whether any rank had a batch."""
        # A round makes the ranks wait for each other, so quick batches share one. All ranks take the same
        # stride, or one could wait here while another waits in a collective of the user's.
        pace = (time.monotonic() - self._round_ended) / max(self._since_round, 1)
        stride = min(2 * self._stride, _LONGEST_STRIDE, int(_ROUND_SECONDS / (pace + 1e-6)) + 1)
        recorder = self._step_recorder
        own = [has_batch, recorder is not None and recorder.has_unsynced_step_values(), -stride, self.tick]
        any_batch, any_step_values, minus_stride, tick = self._ranks.highest(own)
        if any_batch and any_step_values and recorder:
            recorder.reduce_steps()
        if any_batch and self._watch:
            self._watch()
        self._in_rounds, self.tick = bool(any_step_values) or self._watch is not None, tick + 1
        self._stride = 1 if any_step_values else -minus_stride
        self._since_round, self._round_ended = 0, time.monotonic()
        return bool(any_batch)

    def _end_loaders(self, count: int) -> None:
        # Not needed for `call_each_round` alone, whose rounds follow a training batch.
        if self._start_hooks_may_read and self._step_recorder:
            self._start_hooks_may_read = False
            self._run.lazy_syncs.finish()
        while self._loaders_done < count:
            while self._in_rounds and self._round(has_batch=False):
                pass
            self.on_loader_end.tell()
            self._loaders_done += 1
            if self._step_recorder:  # Ticks drift apart outside rounds, and the next step values must pair.
                self.tick = self._ranks.highest([self.tick])[0]
            self._start_loader()
