"""What is known of one run through a loader."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.distributed.pickling import dumps
from lightning_ckpt_hooks.exact_resume.data.field_forms import Forms
from lightning_ckpt_hooks.exact_resume.data.fingerprint_log import FingerprintLog


@dataclass
class _OwnState:
    count: int
    pickled: bytes
    """Pickling is many times faster than `deepcopy`, and most of these copies are never read."""


@dataclass
class Pass:
    """One run through a loader.

    A sampler draws its order when the iterator is made, or when its first batch is asked for. So the random state and
    the loader's fields are kept for both moments, "at_iter" and "at_first".
    """

    iterator: Iterator[Any] = field(default_factory=lambda: iter(()))
    start: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Forms] = field(default_factory=dict)
    fingerprints: FingerprintLog = field(default_factory=FingerprintLog)
    count: int = 0
    exhausted: bool = False
    length: int | None = None
    """The `len` that Lightning got. We never call `len` ourselves, since a sampler may shuffle to compute it."""
    own: _OwnState | None = None
    own_before: Any = None
    """The loader's own state at the end of the pass before."""
    shift: dict[str, Any] | None = None
    """After a change of the global batch: the samples "seen" by then, their "order", and that batch's "count"."""
    before_last: dict[str, Any] | None = None
    """The global random state before the latest batch was loaded. A skip lacks the model's draws between batches."""
    is_from_own_state: bool = False
    is_second_try: bool = False
    older_iterators: dict[str, Any] = field(default_factory=dict)
    """The iterators that the loader's samplers and streams held before this pass."""

    def go_on_with(self, iterator: Iterator[Any], *, from_own_state: bool = False) -> None:
        self.iterator = iterator
        self.is_from_own_state |= from_own_state

    def note_length(self, length: int) -> None:
        self.length = length

    def note_second_try(self) -> None:
        self.is_second_try = True

    def note_fields(self, moment: str, fields: Forms) -> None:
        self.fields[moment] = fields

    def before_first(self, random: dict[str, Any]) -> None:
        self.start = {**self.start, "at_first": random}

    def before_next(self, random: dict[str, Any] | None) -> None:
        self.before_last = random

    def count_batch(self) -> None:
        self.count += 1

    def end(self) -> None:
        self.exhausted = True

    def note_own_state(self, state: Any) -> None:
        self.own = _OwnState(self.count, dumps(state))
