"""Fingerprints of one pass over a loader: of its first batch or draw of indices, and of the latest ones."""

from typing import Any

from lightning_ckpt_hooks.exact_resume.fingerprints import digest, sample


class FingerprintLog:
    def __init__(self, first: int | None = None, count: int = 0, last: int | None = None) -> None:
        """A resumed pass goes on after `count` items, and brings the fingerprints that were stored."""
        self._first: Any = first
        self._recent: dict[int, Any] = {count: last}
        """By batch number. Several are kept, because workers prefetch."""
        self._count = count

    def note(self, item: Any) -> None:
        self._count += 1
        self._recent[self._count] = sample(item)
        if self._count == 1:
            self._first = self._recent[1]

    def begin_again(self) -> None:
        self._count = 0

    def forget_up_to(self, number: int) -> None:
        self._recent.pop(number, None)

    @property
    def first(self) -> int | None:
        self._first = _digest(self._first)
        return self._first  # type: ignore[no-any-return]

    def stored(self, count: int) -> dict[str, int | None]:
        """For a save after `count` batches. The next one is known only where it has been read ahead."""
        last, following = (_digest(self._recent.get(number)) for number in (count, count + 1))
        return {"first": self.first, "last": last, "next": following}


def _digest(known: Any) -> int | None:
    return digest(known) if isinstance(known, list) else known
