"""A thread on rank 0 that keeps a folder's status current and takes its requests, so that no step waits for storage."""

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
        status: Callable[[], status_file.Status],
        count_request: Callable[[], int],
        pass_on: Callable[[str, int], None],
    ) -> None:
        """The functions run on the poller's thread. `pass_on` gets a request and its number from `count_request`."""
        self._url, self._status, self._count_request, self._pass_on = url, status, count_request, pass_on
        self._launch = status().launch
        self._interval = _LOCAL_POLL_SECONDS if is_local(url) else _REMOTE_POLL_SECONDS
        self._closing = threading.Event()
        self._next_post, self._has_requests = 0.0, False
        self._thread = threading.Thread(target=self._poll, name="ckpt-hooks-poller", daemon=True)
        self._thread.start()

    def post_soon(self) -> None:
        self._next_post = 0.0

    def close(self) -> None:
        """A server that does not answer must not hold up the exit."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def _poll(self) -> None:
        with suppress(Exception):  # Faults of the storage are for the saves to report.
            store = store_at(self._url)  # On this thread, so that an SFTP connection is its own.
            while not self._closing.is_set():
                self._look(store)
                self._closing.wait(self._interval)
            try:
                status_file.post(store, self._status())
            except OSError:  # As on a full disk. Remove the old status, which says that the run is live.
                store.remove(status_file.NAME)

    def _look(self, store: Store) -> None:
        try:
            if store.stat(look := status_file.request_name(self._launch, status_file.LOOK)):
                self._has_requests = True
                store.remove(look)
            if self._has_requests:
                self._take_requests(store)
                self._has_requests, self._next_post = False, 0.0
            if time.monotonic() >= self._next_post:
                self._next_post = time.monotonic() + status_file.HEARTBEAT_SECONDS
                status_file.post(store, self._status())
        except Exception:
            self._next_post = min(self._next_post, time.monotonic() + 4 * self._interval)
            with suppress(Exception):
                store.reconnect()

    def _take_requests(self, store: Store) -> None:
        for word in status_file.COMMANDS:
            if store.stat(name := status_file.request_name(self._launch, word)):
                number = self._count_request()
                status_file.post(store, self._status())  # Whoever sees the file gone reads the number from here.
                store.remove(name)
                self._pass_on(word, number)
