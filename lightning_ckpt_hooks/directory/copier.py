"""A thread for the copies that no save has to wait for. One that a newer has overtaken is skipped."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.threads import Worker


class Copier:
    """One thread at a time may give it work."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error, self._worker = on_error, Worker("ckpt-hooks-copier")
        self._waiting: dict[str, Future[None]] = {}
        self._newest: Future[None] | None = None

    def start(self, path: str, copy: Callable[[], None], tidy: Callable[[], None]) -> None:
        """`tidy` is called in any case."""
        if earlier := self._waiting.get(path):
            earlier.cancel()
        self._waiting[path] = self._worker.submit(partial(self._run, path, copy))
        self._waiting[path].add_done_callback(lambda _: tidy())
        self._newest = self._worker.submit(lambda: None)

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once the copies so far are done, which may be at once."""
        if self.is_busy:
            self._newest = self._worker.submit(action)
        else:
            action()

    @property
    def is_busy(self) -> bool:
        """Any thread may ask."""
        return self._newest is not None and not self._newest.done()

    def wait(self) -> None:
        if self._newest:
            wait([self._newest])

    def close(self) -> None:
        self._worker.join()

    @pulse.writing()
    def _run(self, path: str, copy: Callable[[], None]) -> None:
        try:
            copy()
        except Exception as error:
            self._on_error(with_context(error, f"Could not save {path}"))
