"""Rank 0's write of one save, on the training thread or beside it, and its outcome."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_ckpt_hooks.directory.commit import Commit, Output
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.saving.costs import Stall
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.savers.base import Saver

SLOW_WRITE_SECONDS = 120.0


class SavedFile(NamedTuple):
    path: str
    step: int
    size: int
    resumable: bool

    @classmethod
    def of(cls, folder: Folder, entry: FileMetadata) -> "SavedFile":
        size = folder.entries.get(entry.name, entry).size  # It is known once the file is committed.
        return cls(folder.path(entry), entry.step, size, entry.resumable and entry.is_good)


class SaveReport(NamedTuple):
    files: list[tuple[Saver, SavedFile]]
    warnings: list[str]
    revised: bool
    """Some file has turned out otherwise than planned."""
    diverged: FileMetadata | None
    seconds: float
    """From the plan to the end of the commit."""
    stall: Stall


@dataclass
class PendingSave:
    """Training may change its tensors again."""

    in_background: bool = False
    committed: "Future[SaveReport]" = field(default_factory=Future)


def failed_save(plan: SavePlan, error: Exception) -> PendingSave:
    pending, failure = PendingSave(), with_context(error, f"Could not save {plan.files[0].target.path}")
    failure.__cause__ = error
    pending.committed.set_exception(failure)
    return pending


def start_write(
    plan: SavePlan, write: Callable[[], SaveReport], *, background: bool, if_cancelled: Callable[[], None]
) -> PendingSave:
    pending, path = PendingSave(), plan.files[0].target.path

    def watched() -> None:
        if not pending.committed.set_running_or_notify_cancel():
            return
        message = f"The write of {path} has not returned after {SLOW_WRITE_SECONDS:g} s. The next save waits for it."
        watchdog = threading.Timer(SLOW_WRITE_SECONDS, lambda: warn(message))
        watchdog.daemon = True
        try:
            watchdog.start()
            pending.committed.set_result(write())
        except Exception as error:
            pending.committed.set_exception(error)
        finally:
            watchdog.cancel()

    if not background:
        watched()
        return pending
    try:
        start_writer(watched)
    except BaseException:  # After Ctrl-C here, nobody else would wait for the write.
        if pending.committed.cancel():
            if_cancelled()
        else:
            pending.committed.exception()
        raise
    pending.in_background = True
    return pending


def start_writer(work: Callable[[], None]) -> threading.Thread:
    # Not a daemon: the interpreter must not exit under a write.
    thread = threading.Thread(target=work, name="ckpt-hooks-writer", daemon=False)
    thread.start()
    return thread


def commit_outputs(outputs: list[Output], plan: SavePlan, divergence: Divergence, commit: Commit) -> SaveReport:
    for output in outputs:
        if output.content is not None and not output.diverged:
            check = divergence.in_checkpoint if output.targets[0].entry.is_checkpoint else divergence.in_weights
            output.diverged = check(output.content)
    for group in _local_first(outputs) if plan.exiting else [outputs]:
        commit.run(group)
    if commit.errors:
        raise commit.errors[0]
    targets, seconds = [each.target for each in plan.files], time.monotonic() - plan.made_at
    diverged = next((each.entry for each in targets if each.entry.diverged), None)
    files = [
        (saver, SavedFile.of(target.folder, target.entry)) for saver, _, target in plan.files if not target.is_dropped
    ]
    return SaveReport(files, commit.warnings, any(each.revised for each in targets), diverged, seconds, plan.stall)


def _local_first(outputs: list[Output]) -> list[list[Output]]:
    """A server that does not answer must not use up the time that is left."""
    return [
        [
            replace(output, targets=[t for t in output.targets if isinstance(t.folder.store, LocalStore) == is_local])
            for output in outputs
        ]
        for is_local in (True, False)
    ]
