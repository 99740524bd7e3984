"""Pre-emption: a handler that only sets a flag, and DataLoader workers that outlive the signal."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks.bridge.compat import package_of
from lightning_ckpt_hooks.bridge.patches import Patches


class Signals:
    def __init__(self, trainer: Any, wanted: Iterable[signal.Signals]) -> None:
        self.wanted = frozenset(wanted)
        self.received = 0
        self.requeue = 0
        self._trainer = trainer
        self._requeue_handler: Callable[..., Any] | None = None
        self._fitting = torch.ones((), device="cpu")
        self._shielded: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        """Call this after Lightning has set its handlers. Its teardown restores the earlier ones."""
        if not self.wanted or threading.current_thread() is not threading.main_thread():
            return
        connector, loop = self._trainer._signal_connector, self._trainer.fit_loop.epoch_loop
        if signal.SIGTERM in self.wanted and hasattr(loop, "_broadcast_sigterm_tensor"):
            # This waits for the device at every step, to send a flag that nothing will set any more.
            patches.around(loop, "_broadcast_sigterm_tensor", lambda original: None)
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            chain = getattr(handler, "signal_handlers", [handler])
            # Lightning's own handlers run collectives, which hang unless all ranks are in them at once.
            own = [each for each in chain if getattr(each, "__self__", None) is connector]
            requeues = [each for each in own if each.__name__ == "_slurm_sigusr_handler_fn"]
            if requeues:
                self._requeue_handler = requeues[0]
            if requeues or number in self.wanted:
                users = [h for h in chain if callable(h) and h not in own and h is not signal.default_int_handler]
                signal.signal(number, partial(self._handle, bool(requeues), users))

    def _handle(self, requeues: bool, users: list[Callable[..., Any]], number: int, frame: Any) -> None:
        if requeues:
            self.requeue = number
        if number in self.wanted:
            self.received = number
        for handler in users:
            handler(number, frame)

    def run_requeue(self, number: int) -> None:
        """Lightning's SLURM handler, put off until every rank is at the same step."""
        self.requeue = 0
        if self._requeue_handler:
            self._requeue_handler(number, None)

    def exit(self, number: int, barrier: Callable[[], object]) -> NoReturn:
        for thread in threading.enumerate():
            # Rank 0 of a `ddp` script kills itself when it sees another rank exit with an error status.
            if thread.name == "child-process-observer":
                thread._child_processes = []  # type: ignore[attr-defined]
        barrier()
        raise package_of(self._trainer).utilities.exceptions.SIGTERMException(128 + number)

    def shield(self, loaders: Iterable[Any]) -> None:
        """SLURM signals every process of a job, and a dead worker would crash its rank before the save."""
        for loader in loaders if self.wanted else ():
            if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, _Shield):
                loader.worker_init_fn = _Shield(self.wanted, self._fitting.share_memory_(), loader.worker_init_fn)
                self._shielded.add(loader)

    def close(self) -> None:
        self._fitting.data.fill_(0)
        for loader in self._shielded:
            if isinstance(loader.worker_init_fn, _Shield):
                loader.worker_init_fn = loader.worker_init_fn.inner


class _Shield:
    """A `worker_init_fn` after which the worker ignores these signals, as long as `fitting` is set."""

    def __init__(
        self, numbers: frozenset[signal.Signals], fitting: torch.Tensor, inner: Callable[[int], None] | None
    ) -> None:
        self.numbers, self.fitting, self.inner = numbers, fitting, inner

    def __call__(self, worker_id: int) -> None:
        for number in self.numbers:
            signal.signal(number, self._handle)
        if self.inner:
            self.inner(worker_id)

    def _handle(self, number: int, frame: Any) -> None:
        if not self.fitting:  # Python ends its leftover workers this way, and waits for them.
            os._exit(0)
