"""A second SIGTERM or Ctrl-C ends the process, whatever it is waiting for."""

import _thread
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.signals import Handler
from lightning_ckpt_hooks.run.run import Run

_SAME_SIGNAL_SECONDS = 0.5
"""A scheduler signals every process of a job, and a launcher passes its own signal on, so one may come twice."""
_END = b"\0"
_outboxes: list[socket.socket] = []


def _stop_waking() -> None:
    if _outboxes:
        if (taken := signal.set_wakeup_fd(-1)) != _outboxes[0].fileno():
            signal.set_wakeup_fd(taken)
        _outboxes.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_waking)  # A worker's signals are not its rank's.


def _deadly_handler() -> ctypes.c_void_p:
    """A container's first process ignores a signal that has the default handler. So it gets C's `_exit`."""
    if os.getpid() == 1:
        return ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p)
    return ctypes.c_void_p(signal.SIG_DFL)


class SecondSignal:
    def __init__(self, run: Run) -> None:
        """Make this before the `SaveDriver`, so that it closes later and a signal can end the wait for a write."""
        self._watched = {signal.SIGTERM, signal.SIGINT}
        self._armed: dict[int, object] = {}
        self._lock = threading.Lock()
        self._listener: threading.Thread | None = None
        run.on(Event.RESTORED, self._install, Order.EXIT)
        run.on(Event.EPOCH_START, partial(self._disarm, signal.SIGINT))  # A debugger caught the Ctrl-C.
        run.on_close(self._close)

    def spare(self, number: signal.Signals) -> None:
        """Do not exit on a second signal of this kind, which the job's launcher sends more than once."""
        self._watched.discard(number)

    def _install(self) -> None:
        """Lightning's teardown restores the earlier handlers."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in self._watched:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, partial(self._handle, handler))
        # A handler cannot run while the main thread waits in a collective, but this socket is written at once.
        inbox, outbox = socket.socketpair()
        outbox.setblocking(False)
        if (taken := signal.set_wakeup_fd(outbox.fileno(), warn_on_full_buffer=False)) == -1:
            _outboxes.append(outbox)
            self._listener = threading.Thread(target=self._listen, args=[inbox], name="ckpt-hooks-signals", daemon=True)
            self._listener.start()
        else:  # An event loop already owns the wakeup fd.
            signal.set_wakeup_fd(taken)
            inbox.close()
            outbox.close()

    def _listen(self, inbox: socket.socket) -> None:
        with inbox:
            while (received := inbox.recv(1)) not in (b"", _END):
                if received[0] in self._watched:
                    self._note(received[0])

    def _handle(self, handler: Handler, number: int, frame: Any) -> None:
        self._note(number)
        handler(number, frame)

    def _note(self, number: int) -> None:
        if number not in self._armed:
            token = self._armed[number] = object()
            # Not `threading`, which takes locks that a handler may have interrupted.
            _thread.start_new_thread(self._arm, (number, token))

    def _arm(self, number: int, token: object) -> None:
        time.sleep(_SAME_SIGNAL_SECONDS)
        with self._lock:
            if self._armed.get(number) is token:
                # Not `signal.signal`: only the main thread may call that, and it may be stuck in a collective.
                ctypes.pythonapi.PyOS_setsig(ctypes.c_int(number), _deadly_handler())

    def _disarm(self, number: int) -> None:
        with self._lock:
            if self._armed.pop(number, None):
                signal.signal(number, signal.getsignal(number))

    def _close(self) -> None:
        if self._listener and _outboxes:
            _outboxes[0].send(_END)  # A forked worker may still hold the socket open.
            _stop_waking()
            self._listener.join()
        for number in list(self._armed):
            self._disarm(number)
