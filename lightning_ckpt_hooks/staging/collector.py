"""Keep Python's garbage collector out of a save.

A save makes several short-lived objects for each tensor. Enough of them would start a full collection, which holds the
GIL for a good part of a second in a process that has imported torch.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses:
    """It works through the threshold, so that a script's own `gc.disable` and `gc.enable` hold."""

    def __init__(self) -> None:
        self._lock, self._count, self._threshold = threading.RLock(), 0, 0

    @contextmanager
    def pause(self) -> Iterator[None]:
        with self._lock:
            self._count += 1
            self._threshold = gc.get_threshold()[0] or self._threshold
            gc.set_threshold(0)
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count:
                    self._resume()

    def after_fork(self) -> None:
        if self._count:
            self._resume()
        self._lock, self._count = threading.RLock(), 0

    def _resume(self) -> None:
        if not gc.get_threshold()[0]:
            gc.set_threshold(self._threshold)
        self._threshold = 0


_pauses = _Pauses()
without_collections = _pauses.pause
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pauses.after_fork)
