"""Work on other threads. `ThreadPoolExecutor` takes none once the main thread has ended, which `fit` may outlive."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager


class Worker:
    """Does its jobs in order, on a thread that lives while there are any."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._jobs: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], None]) -> "Future[None]":
        future: Future[None] = Future()
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name=self._name, daemon=False)
                thread.start()
                self._thread = thread
            self._jobs.append((future, job))
        return future

    def join(self) -> None:
        if thread := self._thread:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    job()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(None)


@contextmanager
def helped_by(job: Callable[[], None], threads: int) -> Iterator[None]:
    """That many threads each run `job` beside the block, which waits for them however it ends."""
    with ExitStack() as stack:
        for _ in range(threads):
            stack.callback(Worker("ckpt-hooks-helper").submit(job).result)
        yield
