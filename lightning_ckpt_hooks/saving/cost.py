"""What a save has cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class SaveCost:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self.stall_seconds = 0.0
        """For how long the save has held up rank 0's training thread."""
        self.commit_seconds = 0.0

    @contextmanager
    def stalling(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.stall_seconds += time.monotonic() - start

    def note_commit(self) -> None:
        self.commit_seconds = self.seconds_so_far()

    def seconds_so_far(self) -> float:
        return time.monotonic() - self._started
