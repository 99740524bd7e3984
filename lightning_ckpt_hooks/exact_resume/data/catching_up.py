"""Skip a new pass over a loader to the saved position, unless the loader restores its position itself.

A loader's type does not tell which it does. So we skip only if its first item matches the saved pass's first item.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.exact_resume.fingerprints import fingerprint
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.random_state import RandomState
from lightning_ckpt_hooks.torch_state.skipping import END, rest_of

_NOT_REPEATABLE = (
    "the train loader has not begun this epoch as it did before, so no batch was skipped. Seed it, and save what it "
    "keeps in the datamodule's `state_dict`"
)
_OTHER_ORDER = (
    "the train loader has gone another way through this epoch than before, so samples may come twice or not at all. "
    "Give it a seeded generator of its own, and save what it keeps with `state_dict`"
)
_OTHER_NEXT = (
    "the train loader has not gone on with the batch that was next. If it saves its own position, let that count the "
    "batches that were trained, and not those that were read ahead"
)
_DREW = (
    "the train loader has gone on by itself, and draws from a global generator, so its first batch may differ. "
    "Give it a generator of its own, and save that with its position"
)


@dataclass
class CatchUp:
    count: int
    """How many items to skip."""
    fingerprints: dict[str, int | None]
    """The stored fingerprints. A missing one counts as a match."""
    random: RandomState
    before_last: dict[str, Any] | None
    reasons: list[str]
    knows_its_place: bool
    """The user's code has given the loader a position, or it reads the Trainer's."""
    is_noisy: Callable[[], bool]
    """Whether persistent workers draw random numbers. Fingerprints cannot match then, and another warning says so."""
    on_skipped: Callable[[], object] = lambda: None
    reloads: Callable[[], None] | None = None
    """For a replay: the items are indices, and the skipped ones are loaded too. Called before the skip."""
    undo: Callable[[], None] | None = None
    positions_itself: bool = False

    def undo_with(self, undo: Callable[[], None]) -> None:
        """`undo` reverts our changes to the sampler, in case the loader restores its position itself."""
        self.undo = undo

    def __call__(self, items: Iterator[Any], again: Callable[[], Iterator[Any]] | None = None) -> Iterator[Any]:
        """The items from the saved point on."""
        if not self.count:
            return items
        drawn = random_state.encode(self.random.get_global())
        first = next(items, END)
        if self._is(first, "first"):
            if self.reloads:
                self.reloads()
                return itertools.chain(self._skipped(first, items), rest_of(items))
            self._skip(first, items)
            return items
        self.positions_itself = True
        if self.undo and again:
            self.undo()
            return self._checked(rest_of(again()), drew=False)
        drew = drawn != random_state.encode(self.random.get_global())
        return self._checked(itertools.chain([first], rest_of(items)), drew=drew)

    def when_read(self, items: Iterator[Any], again: Any = None) -> Iterator[Any]:
        """For a loader whose position the user restored. Reads lazily, when stock Lightning would first read."""
        state = self.random.get_global()
        first = next(items, END)
        # If all batches have one fingerprint, a match proves nothing.
        is_distinctive = self.count == 1 or self.fingerprints["first"] != self.fingerprints["last"]
        if is_distinctive and first is not END and fingerprint(first) == self.fingerprints["first"]:
            self._skip(first, items)  # What the user had restored was no position.
            self.random.set_global(state)
            yield from rest_of(items)
        else:
            yield from self._checked(itertools.chain([first], rest_of(items)), drew=False)

    def _is(self, item: Any, which: str) -> bool:
        expected = self.fingerprints.get(which)
        return item is not END and (expected is None or fingerprint(item) == expected or self.is_noisy())

    def _skip(self, first: Any, items: Iterator[Any]) -> None:
        for _ in self._skipped(first, items):
            self.on_skipped()

    def _skipped(self, item: Any, items: Iterator[Any]) -> Iterator[Any]:
        for left in reversed(range(self.count - 1)):
            pulse.beat()
            yield item
            if self.before_last and not left:
                self.random.set_global(self.before_last)
            if (item := next(items, END)) is END:
                break
        if not self._is(item, "last"):
            self.reasons.append(_OTHER_ORDER)
        if item is not END:
            yield item

    def _checked(self, items: Iterator[Any], *, drew: bool) -> Iterator[Any]:
        first = next(items, END)
        if self.fingerprints.get("next") is not None:
            if not self._is(first, "next"):
                self.reasons.append(_OTHER_NEXT if self.knows_its_place else _NOT_REPEATABLE)
        elif not self.knows_its_place:
            self.reasons.append(_NOT_REPEATABLE)
        elif drew:
            self.reasons.append(_DREW)
        if first is not END:
            yield first
            yield from items
