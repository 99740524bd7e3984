"""A second SIGTERM or Ctrl-C ends the process, whatever it is waiting for."""

import _thread
import ctypes
import signal
import threading
import time
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.signals import Handler
from lightning_ckpt_hooks.run.run import Run

_SAME_SIGNAL_SECONDS = 0.5
"""A scheduler signals every process of a job, and a launcher passes its own signal on, so one may come twice."""


class SecondSignal:
    def __init__(self, run: Run) -> None:
        self.spared: set[int] = set()
        """Signals that the job's launcher sends more than once."""
        self._armed: dict[int, object] = {}
        self._lock = threading.Lock()
        run.on(Event.RESTORED, self._install, Order.EXIT)
        run.on(Event.EPOCH_START, partial(self._disarm, signal.SIGINT))  # A debugger has caught it.
        run.on_close(self._close)

    def _install(self) -> None:
        """Lightning's teardown restores the earlier handlers."""
        if threading.current_thread() is threading.main_thread():
            for number in {signal.SIGTERM, signal.SIGINT} - self.spared:
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, partial(self._handle, handler))

    def _handle(self, handler: Handler, number: int, frame: Any) -> None:
        if number not in self._armed:
            token = self._armed[number] = object()
            _thread.start_new_thread(
                self._arm, (number, token)
            )  # `threading` takes locks that we may have interrupted.
        handler(number, frame)

    def _arm(self, number: int, token: object) -> None:
        time.sleep(_SAME_SIGNAL_SECONDS)
        with self._lock:
            if self._armed.get(number) is token:
                # Not `signal.signal`: only the main thread may call that, and it may be stuck in a collective.
                ctypes.pythonapi.PyOS_setsig(ctypes.c_int(number), ctypes.c_void_p(signal.SIG_DFL))

    def _disarm(self, number: int) -> None:
        with self._lock:
            if self._armed.pop(number, None):
                signal.signal(number, signal.getsignal(number))

    def _close(self) -> None:
        for number in list(self._armed):
            self._disarm(number)
