"""What a callback shows of its files, and how every rank comes to know that."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.distributed.mailbox import Mailbox
from lightning_ckpt_hooks.formats.metadata import Measure

_POLL_SECONDS = 0.005


class View(NamedTuple):
    """A saver's files after a commit."""

    changed: dict[str, tuple[str, float | None] | None]
    """By name, each added file's path and score, or None for a removed one. The full list could be long."""
    best_path: str = ""
    best_epoch: int | None = None
    worst_path: str = ""
    last_path: str = ""
    newest_score: float | None = None
    newest_step: int = 0
    best_score: float | None = None
    lost_score: float | None = None
    """That of a best file which has vanished with its folder. It is still the run's."""
    measure: Measure | None = None


@dataclass
class SavedFiles:
    """It is the same on all ranks, and outlives the run."""

    view: View = field(default_factory=lambda: View({}))
    scores: dict[str, float | None] = field(default_factory=dict)
    """By path."""
    _paths: dict[str, str] = field(default_factory=dict)
    _expected: tuple[float, float] | None = None
    _late: "SharedViews | None" = None

    @property
    def best_score(self) -> float | None:
        self.catch_up(wait=False)
        if self._expected:
            return self._expected[1]
        return self.scores.get(self.view.best_path) if self.view.lost_score is None else self.view.best_score

    @property
    def newest_score(self) -> float | None:
        self.catch_up(wait=False)
        return self._expected[0] if self._expected else self.view.newest_score

    def expect(self, *, newest: float, best: float) -> None:
        """The scores once the pending write is committed, so that a reader of them need not wait for it."""
        self._expected = newest, best

    def catch_up_later(self, views: "SharedViews") -> None:
        """An exception has ended the run on this rank while rank 0 was still writing."""
        self._late = views

    def catch_up(self, *, wait: bool, copies: bool = False) -> None:
        if self._late:
            self._late.fetch(wait=wait, copies=copies)

    def show(self, view: View) -> None:
        for name, file in view.changed.items():
            earlier = self._paths.pop(name, "")
            if not (file and file[0] == earlier):  # Otherwise it keeps its place in the order.
                self.scores.pop(earlier, None)
            if file:
                self._paths[name], self.scores[file[0]] = file
        self.view, self._expected = view._replace(changed={}), None

    def forget_files(self) -> None:
        """Opening the folder shows them all again."""
        self.scores, self._paths, self._late = {}, {}, None

    def show_loaded(self, path: str, score: float | None) -> None:
        """`ckpt_path="best"` has turned out to mean this file."""
        changed: Any = {os.path.basename(path): (path, score)}
        self.show(self.view._replace(changed=changed, best_path=path, worst_path=self.view.worst_path or path))

    def assign(self, **paths: str) -> None:
        """Tools may set a stock saver's paths."""
        self.view = self.view._replace(**paths)  # type: ignore[arg-type]


class Posted(NamedTuple):
    number: int
    """How many saves had ended."""
    views: list[View | None]
    copied: int = 0
    """How many of them had their `last.ckpt`."""
    is_last: bool = False


class SharedViews(Transient):
    """Rank 0 posts the savers' views after each save. The other ranks get them with the next plan.

    A rank that needs them sooner, for a reader of `best_model_path`, fetches them, and no other rank waits with it.
    """

    def __init__(self, mailbox: Mailbox | None, show: Callable[[list[View | None]], None]) -> None:
        self._mailbox, self._show = mailbox, show
        self.latest = Posted(0, [])
        """On rank 0."""
        self._posting = threading.Lock()
        self._copied = self._shown = 0
        self.number = 0
        """That of the latest save to have started. Opening the folders counts as one."""

    def count_save(self) -> int:
        self.number += 1
        return self.number

    def is_behind(self, *, copies: bool) -> bool:
        return (self._copied if copies else self._shown) < self.number

    def post(self, number: int, views: list[View | None]) -> None:
        """On rank 0, from any thread."""
        self._post(number=number, views=views)

    def post_copied(self, number: int) -> None:
        self._post(copied=number)

    def show(self, posted: Posted) -> None:
        self._copied = max(self._copied, posted.copied)
        if posted.number > self._shown:
            self._shown = posted.number
            self._show(posted.views)

    def fetch(self, *, wait: bool = True, copies: bool = False) -> None:
        """On another rank: show the views of the latest save. With `copies`, wait for its `last.ckpt` too."""
        with suppress(RuntimeError):
            while self._mailbox and self.is_behind(copies=copies):
                posted = self._mailbox.fetch() or Posted(0, [])
                if posted.number == self.number:
                    self.show(posted)
                if posted.number > self.number or posted.is_last or not (wait and self.is_behind(copies=copies)):
                    return
                time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """On rank 0. No rank may go on waiting for a save that an error has kept from starting."""
        self._post(is_last=True)

    def _post(self, **fields: Any) -> None:
        with self._posting:
            self.latest = self.latest._replace(**fields)
            if self._mailbox:
                self._mailbox.post(self.latest)
