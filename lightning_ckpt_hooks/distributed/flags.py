"""Agree on what any one rank may know: a failed write, a signal, a request, the time."""

from collections.abc import Callable

from lightning_ckpt_hooks.distributed.ranks import Ranks


class SyncedFlags:
    """All flags travel in one collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._flags: list[tuple[Callable[[], int], Callable[[int], None]]] = []
        self._pending: Callable[[], list[int]] | None = None

    def add(self, read: Callable[[], int], on_raised: Callable[[int], None], *, first: bool = False) -> None:
        """If `read` is not 0 on some rank, all ranks call `on_raised` with the highest value."""
        self._flags.insert(0 if first else len(self._flags), (read, on_raised))

    def start(self) -> None:
        """Read the flags, and exchange them in the background."""
        self._finish_pending()
        self._pending = self._ranks.propose([read() for read, _ in self._flags])

    def finish(self) -> None:
        """Act on the exchange that was started, or else on a new one."""
        if self._pending is None:
            self.start()
        self._finish_pending()

    def sync(self) -> None:
        """Act on the flags as they are now."""
        self.start()
        self._finish_pending()

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            for (_, on_raised), value in zip(self._flags, pending(), strict=True):
                if value:
                    on_raised(value)
