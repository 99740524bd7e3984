"""What a checkpoint holds under our key. See docs/format.md."""

import os
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.formats import metadata
from lightning_ckpt_hooks.formats.upgrade import upgrade
from lightning_ckpt_hooks.messages import log


class Part(NamedTuple):
    capture: Callable[[], Any]
    """Gives plain data, or None."""
    restore: Callable[[Any], None]
    """Gets that data, or None if the checkpoint lacks it."""
    capture_alone: Callable[[], Any] | None = None
    """Takes the place of a `capture` that is a collective, when the other ranks may be gone."""


class RunState:
    def __init__(self, earlier_id: str | None) -> None:
        self.launch_id = uuid.uuid4().hex
        self._kept_id = earlier_id
        self.source = ""
        """The file that this run goes on from."""
        self.loading: dict[str, Any] = {}
        """The loaded checkpoint, while the parts are being restored."""
        self.interrupted = False
        """The savers' folders say that this run's last launch did not reach the end of training."""
        self.highest_order = 0
        self.line: metadata.Line = ()
        self._passed_over: dict[str, str] = {}
        self._order_after_error: Callable[[], int] = self.next_order
        self._parts: dict[str, Part] = {}
        self._fields: dict[str, Any] = {"seen": [], "validated": [], "latest": {}}
        self._fields_part = Part(lambda: self._fields, self._fields.update)
        self._captured = False

    @property
    def id(self) -> str:
        """A resumed run, and a second `fit` of one Trainer, are the same run."""
        return self._kept_id or self.launch_id

    def agree_on_id(self, ranks: Ranks) -> None:
        self.launch_id = ranks.broadcast(self.launch_id)

    def adopt(self, run_id: str) -> None:
        self._kept_id = run_id

    def take_line(self, line: metadata.Line) -> None:
        self.line = line

    def note_unfinished(self, run_ids: Collection[str]) -> None:
        """These runs have opened the savers' folders, and have not trained to their end."""
        self.interrupted = self.id in run_ids

    def note_passed_over(self, reasons: dict[str, str]) -> None:
        """The files that are newer than the one to load, each with the reason why it is not that one."""
        self._passed_over = reasons

    def add(self, kind: str, part: Part) -> None:
        count = sum(key.rpartition(" #")[0] == kind for key in self._parts)
        self._parts[f"{kind} #{count + 1}"] = part

    def set_metric_fields(self, part: Part) -> None:
        """For the fields "seen", "validated" and "latest", which are otherwise passed on as they were loaded."""
        self._fields_part = part

    def note_order(self, order: int) -> None:
        """A file has this order, so ours must be higher."""
        self.highest_order = max(self.highest_order, order)

    def next_order(self) -> int:
        """The time in microseconds, forced to increase. A time also orders files from different folders."""
        self.highest_order = max(self.highest_order + 1, time.time_ns() // 1000)
        return self.highest_order

    def after_errors_order_by(self, order: Callable[[], int]) -> None:
        self._order_after_error = order

    @property
    def has_collectives(self) -> bool:
        return any(part.capture_alone for part in self._parts.values())

    def capture(self, *, alone: bool) -> dict[str, Any]:
        self._captured = True
        captures = {key: (alone and part.capture_alone) or part.capture for key, part in self._parts.items()}
        states = {key: state for key, capture in captures.items() if (state := capture()) is not None}
        order = self._order_after_error() if alone else self.next_order()
        own = {"format": metadata.FORMAT, "run": self.id, "order": order, "line": self.line}
        return {**own, **self._fields_part.capture(), "callbacks": states}

    def restore(self, checkpoint: dict[str, Any], source: str) -> bool:
        """False where the Tuner goes back to a checkpoint that it has just made."""
        if self.source or self._captured:
            return False
        stored = upgrade(checkpoint.get(metadata.KEY, {}), source)
        self.source, self._kept_id, self.loading = source, stored.get("run"), checkpoint
        self.line = metadata.as_line(stored.get("line"))
        try:
            self._fields_part.restore({name: stored.get(name, empty) for name, empty in self._fields.items()})
            for key, part in self._parts.items():
                part.restore(stored.get("callbacks", {}).get(key))
        finally:
            self.loading = {}
        return True

    def replace_fit_loop(self, state: dict[str, Any]) -> None:
        """For a part that is being restored: Lightning is to load this in the place of the checkpoint's."""
        self.loading["loops"]["fit_loop"] = state

    def announce(self, step: object) -> None:
        reasons = [f"{os.path.basename(path)} ({reason})" for path, reason in self._passed_over.items()]
        more = f" and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        newer = f" Passed over {', '.join(reasons[:3])}{more}." if reasons else ""
        log.info(f"Resuming from {self.source} at step {step}.{newer}")
