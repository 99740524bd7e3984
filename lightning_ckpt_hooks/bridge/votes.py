"""Agree on what any one rank may know: a failed write, a signal, a request, the time."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from lightning_ckpt_hooks.bridge.saving import Saving
from lightning_ckpt_hooks.bridge.signals import Signals
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.messages import log

if TYPE_CHECKING:
    from lightning_ckpt_hooks.bridge.base import Hook


class Votes:
    def __init__(self, ranks: Ranks, hooks: list["Hook"], saving: Saving, signals: Signals) -> None:
        self.signal = self._requeue = 0
        self._ranks, self._saving, self._signals = ranks, saving, signals
        self._askers = [hook for hook in hooks if hook._takes_requests]
        self._needed = bool(self._askers) or any(hook._saves for hook in hooks)
        self._result: Callable[[], list[int]] | None = None

    def before_batch(self) -> None:
        """The vote runs beside the batch. Waiting for it at the batch's end would cost a short step a tenth."""
        if self._ranks.size > 1:
            self._open()

    def after_batch(self) -> None:
        if self._result:
            self._close()
        else:
            self.now()

    def now(self) -> None:
        self._open()
        self._close()

    def _open(self) -> None:
        self._close()
        if self._needed:
            own = [self._saving.has_failed(), self._signals.received, self._signals.requeue]
            self._result = self._ranks.propose(own + [hook._asks() for hook in self._askers])

    def _close(self) -> None:
        result, self._result = self._result, None
        if result is None:
            return
        failed, self.signal, self._requeue, *asked = result()
        if failed:
            self._saving.finish()
        for hook, wanted in zip(self._askers, asked, strict=True):
            if wanted:
                hook._grant(wanted)

    def obey_signals(self, step: int) -> None:
        """At an optimizer step, once the savers have had their turn."""
        if self.signal or self._requeue:
            self._saving.finish()
        if self._requeue:
            self._signals.run_requeue(self._requeue)
            self._requeue = 0
        if self.signal:
            if self._ranks.is_global_zero:
                log.info(f"{signal.Signals(self.signal).name}: step {step} is saved. Exiting.")
            self._signals.exit(self.signal, lambda: self._ranks.any(True))
