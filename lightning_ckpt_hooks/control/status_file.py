"""The files through which a live run and the commands talk. This needs no torch. See docs/format.md."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.directory.lease import STATUS
from lightning_ckpt_hooks.directory.process import pid_space, start_of
from lightning_ckpt_hooks.filesystems.base import Store, temporary_name
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.metadata import decode, encode

NAME = STATUS
HEARTBEAT_SECONDS = 30.0
LOOK = "look"
"""The only request file that the run polls for. A client creates it after a `save` or `stop` file."""
COMMANDS = "save", "stop"


@dataclass(frozen=True)
class Status:
    """What one launch says of itself."""

    launch: str
    """New for each `fit`. Requests carry it in their names, so none can reach a later run."""
    running: bool = True
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    pid_space: str | None = field(default_factory=pid_space)
    started: str | None = field(default_factory=lambda: start_of(os.getpid()))
    """Tells its process from a later one with the same id."""
    posted: float = 0.0
    epoch: int = 0
    step: int = 0
    saved_step: int = 0
    """The step of the run's newest resumable file in any folder, or else the step at which it began."""
    saves: list[dict[str, Any]] = field(default_factory=list)
    mirrors: list[dict[str, Any]] = field(default_factory=list)
    obeys: bool = False
    """Whether it has a saver that can carry out requests."""
    taken: int = 0
    """How many requests it has taken."""
    answered: int = 0
    """How many of them `paths` or `error` answers."""
    paths: list[str] = field(default_factory=list)
    error: str | None = None
    resumable: bool = True
    """Whether a run can go on from one of `paths`."""


def post(store: Store, status: Status) -> None:
    content = encode(without_secrets(asdict(replace(status, posted=time.time()))))
    store.write(NAME, lambda stream: stream.write(content))


def read(store: Store) -> Status | None:
    for _ in range(3):  # The run may replace it while it is read, which object storage answers with an error.
        with suppress(OSError, ValueError):
            return _read(store)
        time.sleep(0.1)
    with suppress(ValueError):
        return _read(store)
    return None


def _read(store: Store) -> Status | None:
    if store.stat(NAME) is None:
        return None
    with store.open(NAME) as stream:
        stored = decode(stream.read())
    return Status(**{each.name: stored[each.name] for each in fields(Status) if each.name in stored})


def request_name(launch: str, word: str) -> str:
    """A request file's name. It counts as a temporary file, so the next run removes any that is left."""
    return temporary_name(f"{launch}.{word}")


def ask(store: Store, launch: str, *words: str) -> None:
    for name in (request_name(launch, word) for word in words):
        if isinstance(store, LocalStore):  # Two people may ask at once, and would share a temporary file.
            with suppress(FileExistsError):
                open(store.path(name), "x").close()
        else:
            store.write(name, lambda stream: stream.write(b"\n"))


def withdraw(store: Store, launch: str, *words: str) -> None:
    for word in words:
        with suppress(OSError):
            store.remove(request_name(launch, word))
