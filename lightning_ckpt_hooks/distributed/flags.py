"""Agree on what any one rank may know: a failed write, a signal, a request, the time."""

from collections.abc import Callable

from lightning_ckpt_hooks.distributed.ranks import Ranks


class Flag:
    """The highest value that any rank has had since it was last taken. It is the same on all ranks."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.read, self.value = read, 0

    def raise_to(self, value: int) -> None:
        self.value = max(self.value, value)

    def take(self) -> int:
        value, self.value = self.value, 0
        return value


class SyncedFlags:
    """All flags travel in one collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._flags: list[Flag] = []
        self._pending: Callable[[], list[int]] | None = None

    def flag(self, read: Callable[[], int]) -> Flag:
        """`read` gives this rank's own value."""
        self._flags.append(Flag(read))
        return self._flags[-1]

    def start(self) -> None:
        """Read the flags, and exchange them in the background."""
        self._finish()
        self._pending = self._ranks.propose([each.read() for each in self._flags])

    def agree(self) -> None:
        """Wait for the exchange that was started, if there is one. A lone process reads its flags now."""
        if self._ranks.size == 1:
            self.start()
        self._finish()

    def sync(self) -> None:
        """Agree on the flags as they are now."""
        self.start()
        self._finish()

    def _finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            for flag, value in zip(self._flags, pending(), strict=True):
                flag.raise_to(value)
