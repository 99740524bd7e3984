"""A value that rank 0 posts and any other rank can fetch, with no collective: the others go on meanwhile."""

import pickle
from contextlib import suppress
from typing import Any

import torch.distributed as dist


class Mailbox:
    """Holds only the latest value, in the default process group's key-value store."""

    def __init__(self, key: str) -> None:
        self._store, self._key = dist.distributed_c10d._get_default_store(), key

    def post(self, value: object) -> None:
        """From any thread."""
        with suppress(RuntimeError):
            self._store.set(self._key, pickle.dumps(value))  # type: ignore[arg-type]

    def fetch(self) -> Any:
        """None if nothing has been posted. A RuntimeError says that the store is gone, and so is rank 0."""
        return pickle.loads(self._store.get(self._key)) if self._store.check([self._key]) else None


class Counter:
    """A number that any rank can raise and read, from any thread, with no collective."""

    def __init__(self, key: str) -> None:
        self._store, self._key, self._value = dist.distributed_c10d._get_default_store(), key, 0

    def add(self, amount: int) -> int:
        """Returns its value. That stays as it was once the store is gone."""
        with suppress(RuntimeError):
            self._value = self._store.add(self._key, amount)
        return self._value
