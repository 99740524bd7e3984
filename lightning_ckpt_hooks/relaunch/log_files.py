"""Take the steps that a kill has lost out of a CSVLogger's or a TensorBoardLogger's folder.

A checkpoint notes how far the logs had come. A marker in their folder tells whose they are.
"""

import csv
import io
import json
import os
import socket
import uuid
from contextlib import suppress
from typing import Any

from lightning_ckpt_hooks.bridge import loggers
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at

_MARKER, _TABLE, _EVENTS = ".ckpt-hooks.run", "metrics.csv", "events.out.tfevents."


def owner_of(log_dir: str) -> str | None:
    """The run whose logs are in a folder. None if it has no files, and "" if they are of no run that we know."""
    store = store_at(log_dir)
    return str(_marker(store).get("run", "")) if store.files() else None


def open_table(logger: Any) -> None:
    """Let a CSVLogger add to the file that it finds."""
    loggers.open_csv(logger, _read(store_at(logger.log_dir))[0])


class LogFiles:
    """One logger's folder, on rank 0."""

    def __init__(self, logger: Any, run: str, patches: Patches) -> None:
        self._logger, self._store, self._patches = logger, store_at(logger.log_dir), patches
        self._is_table = loggers.kind_of(logger) == "csv"
        found = _marker(self._store)
        self._marker = found if found.get("run") == run else {"run": run, "id": uuid.uuid4().hex, "events": []}
        self._rows = 0

    def go_back_to(self, mark: dict[str, Any] | None, step: int) -> None:
        """`step` serves where the mark is from another machine's copy of the folder, or where there is none."""
        own = mark if mark and mark["id"] == self._marker["id"] else None
        if self._is_table:
            self._cut_table(own["rows"] if own else None, step)
        elif isinstance(self._store, LocalStore) and (own or not step):
            self._cut_events(own["events"] if own else {})
        else:
            self._purge_events(step)

    def follow(self) -> None:
        if self._is_table:
            writer = self._logger.experiment
            self._rows, log = len(_read(self._store)[1]) + len(writer.metrics), writer.log_metrics

            def counted(*args: Any, **kwargs: Any) -> None:
                log(*args, **kwargs)
                self._rows += 1

            self._patches.set(writer, "log_metrics", counted)
        self._write_marker()

    def mark(self) -> dict[str, Any]:
        """How far the logs have come. What is still in a buffer is written first."""
        self._logger.save()
        if self._is_table or not isinstance(self._store, LocalStore):
            return {"id": self._marker["id"], "rows": self._rows, "events": {}}
        if self._own_events():  # A `validate` inside `fit` makes it start a new file.
            self._write_marker()
        stats = {name: self._store.stat(name) for name in self._marker["events"]}
        return {
            "id": self._marker["id"],
            "rows": 0,
            "events": {name: each.size for name, each in stats.items() if each},
        }

    def _cut_table(self, count: int | None, step: int) -> None:
        self._logger.save()
        columns, rows = _read(self._store)
        kept = (
            rows[:count]
            if count is not None
            else [e for e in rows if e.get("step", "").isdigit() and int(e["step"]) < step]
        )
        if len(kept) < len(rows):
            text = io.StringIO(newline="")
            writer = csv.DictWriter(text, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(kept)
            self._store.write(_TABLE, lambda stream: stream.write(text.getvalue().encode()))

    def _cut_events(self, sizes: dict[str, int]) -> None:
        """TensorBoard's own purge goes by step, and a run's curves do not all count steps in one way."""
        for name in self._marker["events"]:
            if name not in sizes:
                self._store.remove(name)
            elif (stat := self._store.stat(name)) and stat.size > sizes[name]:
                os.truncate(self._store.path(name), sizes[name])

    def _purge_events(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        for _ in range(2):  # Some readers take the first of these for the run's start.
            self._logger.experiment.file_writer.add_event(
                Event(step=step, session_log=SessionLog(status=SessionLog.START))
            )

    def _own_events(self) -> set[str]:
        """The event files that this process has begun since the marker was written. Others may write here too."""
        if not isinstance(self._store, LocalStore):
            return set()
        host = socket.gethostname()
        names = (name for name in os.listdir(self._store.url) if name.startswith(_EVENTS))
        own = {name for name in names if f".{host}.{os.getpid()}." in name or name.endswith(f".{host}")}
        return own - set(self._marker["events"])

    def _write_marker(self) -> None:
        self._marker["events"] = [
            name for name in (*self._marker["events"], *self._own_events()) if self._store.stat(name)
        ]
        self._store.write(_MARKER, lambda stream: stream.write(json.dumps(self._marker).encode()))


def _marker(store: Store) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError), store.open(_MARKER) as stream:
        stored = json.loads(stream.read())
        return {key: stored[key] for key in ("run", "id", "events")}
    return {}


def _read(store: Store) -> tuple[list[str], list[dict[str, str]]]:
    with suppress(FileNotFoundError), store.open(_TABLE) as stream:
        reader = csv.DictReader(io.StringIO(stream.read().decode(), newline=""), restval="")
        rows = list(reader)
        return list(reader.fieldnames or ()), rows
    return [], []
