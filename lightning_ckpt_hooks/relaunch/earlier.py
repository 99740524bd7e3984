"""What the savers' folders say of the launch that this one goes on from, before any checkpoint is loaded."""

import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.lease import InUse
from lightning_ckpt_hooks.directory.lock import Lock
from lightning_ckpt_hooks.directory.scanning import Survey, entry_for, survey
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.integrity import reading
from lightning_ckpt_hooks.formats.metadata import KEY, LAST
from lightning_ckpt_hooks.formats.skim import skim


@dataclass
class Earlier:
    run: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """What that run's latest launch has noted in the manifest."""
    file: catalog.Located | None = None
    """The checkpoint that `"last"` means, unless it turns out to be damaged."""
    stopped: dict[str, Any] = field(default_factory=dict)
    """The notes of the launch that has last had the folder, if that was told to stop."""
    is_live: bool = False

    def state(self, kind: str) -> Any:
        """A part of the file's state, or None. This runs none of the file's code, and reads none of its tensors."""
        with suppress(Exception):  # The load will say what is wrong with the file.
            assert self.file is not None
            store, name = self.file[0], self.file[1].name
            if shards.is_folder(store, name):
                return shards.skim_head(store.inner(name))[KEY]["callbacks"][f"{kind} #1"]
            with reading(store, name) as stream:
                return skim(stream)[KEY]["callbacks"][f"{kind} #1"]
        return None

    def is_named_by(self, path: Any) -> bool:
        """Whether a `ckpt_path` is the file that `"last"` would mean, or the `last.ckpt` beside it."""
        with suppress(Exception):
            store, name = split(path)
            stat = store.stat(name)
            entry = stat and entry_for(store, name, stat)
            if entry and self.file and entry.run == self.run and store.identity == self.file[0].identity:
                return name == LAST or entry.step >= self.file[1].step
        return False


def look_back(folders: Collection[Store], mirrors: Collection[Store]) -> Earlier:
    """Faults of the storage are left for the resume to report."""
    surveys = _surveys(folders, None)
    give_up = threading.Event()
    if any(each.entries for _, each in surveys):
        give_up.set()  # A mirror that is down has its minute later.
    surveys += _surveys(mirrors, give_up)
    found = catalog.furthest_first(
        ((store, e) for store, each in surveys for e in each.entries.values()), resumable=True
    )
    file = next((each for each in found if each[1].is_good and each[1].step >= 0), None)
    unfinished = [(store, each.recorded) for store, each in surveys if each.recorded.unfinished]
    run = file[1].run if file else next((recorded.unfinished for _, recorded in unfinished), None)
    notes = (each.recorded.launches[run] for _, each in surveys if run in each.recorded.launches)
    latest = (recorded.launches.get(str(recorded.unfinished), {}) for _, recorded in unfinished)
    return Earlier(
        run,
        latest_of(notes),
        file,
        next((each for each in latest if each.get("stopped")), {}),
        any(_is_in_use(store) for store, _ in unfinished if store in folders),
    )


def latest_of(launches: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The notes of the launch that began last."""
    return max(launches, key=lambda each: each.get("began", 0), default={})


def _surveys(stores: Collection[Store], give_up: threading.Event | None) -> list[tuple[Store, Survey]]:
    found = []
    for store in stores:
        with suppress(OSError, RuntimeError):
            found.append((store, survey(store, give_up)))
    return found


def _is_in_use(store: Store) -> bool:
    try:
        with suppress(OSError):
            Lock(store).release()
    except InUse:
        return True
    return False
