"""A thread on rank 0 that keeps a folder's notice current and takes its requests, so that no step waits for storage."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_ckpt_hooks.control import status_file
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import is_local, store_at

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 2.0
_CLOSING_SECONDS = 5.0


class Poller:
    def __init__(
        self,
        url: str,
        notice: Callable[[], status_file.Status],
        count_order: Callable[[], int],
        pass_on: Callable[[str, int], None],
    ) -> None:
        """The three are called on its thread. `pass_on` gets an order and the number that `count_order` gave it."""
        self._url, self._notice, self._count_order, self._pass_on = url, notice, count_order, pass_on
        self._launch = notice().launch
        self._poll = _LOCAL_POLL_SECONDS if is_local(url) else _REMOTE_POLL_SECONDS
        self._closing = threading.Event()
        self._next_post, self._rung = 0.0, False
        self._thread = threading.Thread(target=self._attend, name="ckpt-hooks-attendant", daemon=True)
        self._thread.start()

    def post_soon(self) -> None:
        self._next_post = 0.0

    def close(self) -> None:
        """A server that does not answer must not hold up the exit."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def _attend(self) -> None:
        with suppress(Exception):  # Faults of the storage are for the saves to report.
            store = store_at(self._url)  # On this thread, so that an SFTP connection is its own.
            while not self._closing.is_set():
                self._look(store)
                self._closing.wait(self._poll)
            try:
                status_file.post(store, self._notice())
            except OSError:  # As on a full disk. The last notice says that the run is live, and this process may be.
                store.remove(status_file.NAME)

    def _look(self, store: Store) -> None:
        try:
            if store.stat(bell := status_file.request_name(self._launch, status_file.BELL)):
                self._rung = True
                store.remove(bell)
            if self._rung:
                self._take_orders(store)
                self._rung, self._next_post = False, 0.0
            if time.monotonic() >= self._next_post:
                self._next_post = time.monotonic() + status_file.HEARTBEAT_SECONDS
                status_file.post(store, self._notice())
        except Exception:
            self._next_post = min(self._next_post, time.monotonic() + 4 * self._poll)
            with suppress(Exception):
                store.reconnect()

    def _take_orders(self, store: Store) -> None:
        for word in status_file.ORDERS:
            if store.stat(name := status_file.request_name(self._launch, word)):
                number = self._count_order()
                status_file.post(store, self._notice())  # Whoever sees the file gone reads the number from here.
                store.remove(name)
                self._pass_on(word, number)
