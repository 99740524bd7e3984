"""A count that one rank raises and any other can wait for, with no collective: the others go on meanwhile."""

import time
from contextlib import suppress

import torch.distributed as dist

_POLL_SECONDS = 0.005


class Tally:
    """It lies in the default group's store. If that is gone, so is rank 0, and there is nothing to wait for."""

    def __init__(self, key: str) -> None:
        self._store, self._key, self._reached = dist.distributed_c10d._get_default_store(), key, 0

    def add_one(self) -> None:
        """From any thread."""
        with suppress(RuntimeError):
            self._store.add(self._key, 1)

    def wait_for(self, count: int) -> None:
        with suppress(RuntimeError):
            while self._reached < count:
                self._reached = self._store.add(self._key, 0)
                time.sleep(_POLL_SECONDS if self._reached < count else 0)
