"""Who writes the files of a plan: this package, or the Trainer's strategy or plugin."""

import copy
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.contents import outputs_of, without_optimizer
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.frozen import FrozenWeights
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.staging import Staging
from lightning_ckpt_hooks.storage.commit import Commit, Output, Taken
from lightning_ckpt_hooks.storage.errors import with_context
from lightning_ckpt_hooks.storage.formats.examine import description
from lightning_ckpt_hooks.storage.metadata import KEY, FileMetadata
from lightning_ckpt_hooks.storage.staging.stager import on_host
from lightning_ckpt_hooks.storage.stores.local import LocalStore

SLOW_WRITE_SECONDS = 120.0


class SaveReport(NamedTuple):
    savers: list[Saver]
    warnings: list[str]
    revised: bool
    """Some file has turned out otherwise than planned."""
    diverged: FileMetadata | None
    seconds: float
    """From the plan to the end of the commit."""


@dataclass
class PendingSave:
    """Training may change its tensors again."""

    in_background: bool = False
    committed: "Future[SaveReport]" = field(default_factory=Future)


class Backend(Protocol):
    delegates: bool

    def start(self, plan: SavePlan, checkpoint: dict[str, Any], ranks: Ranks) -> PendingSave | None:
        """Called on all `ranks`. Rank 0 gets the pending save, which has any error that is that rank's alone."""


class FileBackend:
    """Rank 0 writes each checkpoint as one file."""

    delegates = False

    def __init__(self, run: Run) -> None:
        self._run, self._staging = run, run.use(Staging)

    def start(self, plan: SavePlan, checkpoint: dict[str, Any], ranks: Ranks) -> PendingSave | None:
        background = all(saver.options.background for saver in plan.savers) and not plan.after_error
        return _commit(self._run, plan, checkpoint, self._staging if background else None)


class DelegatingBackend:
    """The strategy or a plugin writes and removes checkpoints, in the foreground. We write the exports."""

    delegates = True

    def __init__(self, run: Run) -> None:
        self._run, self._divergence = run, run.use(Divergence)

    def start(self, plan: SavePlan, checkpoint: dict[str, Any], ranks: Ranks) -> PendingSave | None:
        strategy = self._run.trainer.strategy
        for path, with_optimizer, with_frozen, entry in ranks.on_rank_zero(partial(self._settle, plan, checkpoint)):
            content = dict(checkpoint) if with_optimizer else without_optimizer(checkpoint)
            content[KEY] = {**checkpoint.get(KEY, {}), "file": description([entry])}
            if not with_frozen:
                content = self._run.use(FrozenWeights).slim_checkpoint(content, {})
            try:
                ranks.on_each(partial(strategy.save_checkpoint, content, path))
            except Exception as error:
                raise with_context(error, f"Could not save {path}") from error
        return _commit(self._run, plan, checkpoint, None, strategy.remove_checkpoint)

    def _settle(self, plan: SavePlan, checkpoint: dict[str, Any]) -> list[tuple[str, bool, bool, FileMetadata]]:
        diverged, taken = self._divergence.in_checkpoint(checkpoint), Taken()
        for each in plan.checkpoints:
            each.target.settle(diverged, taken)
        wanted = ((saver.options, target) for saver, _, target in plan.checkpoints if not target.is_dropped)
        return [(target.path, each.with_optimizer, each.with_frozen, target.entry) for each, target in wanted]


def _commit(
    run: Run,
    plan: SavePlan,
    checkpoint: dict[str, Any],
    staging: Staging | None,
    remove: Callable[[str], None] | None = None,
) -> PendingSave | None:
    """With `staging`, in the background."""
    if not plan.files:
        return None
    pending, path, divergence = PendingSave(), plan.files[0].target.path, run.use(Divergence)
    try:
        outputs, wait = _stage(run, plan, checkpoint, staging)
    except Exception as error:
        failure = with_context(error, f"Could not save {path}")
        failure.__cause__ = error
        pending.committed.set_exception(failure)
        return pending

    def write() -> None:
        if not pending.committed.set_running_or_notify_cancel():
            return
        message = f"The write of {path} has not returned after {SLOW_WRITE_SECONDS:g} s. The next save waits for it."
        watchdog = threading.Timer(SLOW_WRITE_SECONDS, lambda: warn(message))
        watchdog.daemon = True
        try:
            wait()
            watchdog.start()
            # After an error, only this thread is kept from collectives.
            commit = Commit(remove, two_threads=staging is None and not plan.after_error)
            pending.committed.set_result(_write(outputs, plan, divergence, commit))
        except Exception as error:
            pending.committed.set_exception(error)
        finally:
            watchdog.cancel()

    if staging is None:
        write()
        return pending
    try:
        # Not a daemon: the interpreter must not exit under a write.
        threading.Thread(target=write, name="ckpt-hooks-writer", daemon=False).start()
    except BaseException:  # After Ctrl-C here, nobody else would wait for the write.
        if not pending.committed.cancel():
            pending.committed.exception()
        wait()
        raise
    pending.in_background = True
    return pending


def _write(outputs: list[Output], plan: SavePlan, divergence: Divergence, commit: Commit) -> SaveReport:
    for output in outputs:
        if output.content is not None:
            check = divergence.in_checkpoint if output.targets[0].entry.is_checkpoint else divergence.in_weights
            output.diverged = check(output.content)
    for group in _local_first(outputs) if plan.exiting else [outputs]:
        commit.run(group)
    if commit.errors:
        raise commit.errors[0]
    targets, seconds = [each.target for each in plan.files], time.monotonic() - plan.made_at
    diverged = next((each.entry for each in targets if each.entry.diverged), None)
    return SaveReport(plan.savers, commit.warnings, any(each.revised for each in targets), diverged, seconds)


def _local_first(outputs: list[Output]) -> list[list[Output]]:
    """A server that does not answer must not use up the time that is left."""
    return [
        [
            replace(output, targets=[t for t in output.targets if isinstance(t.folder.store, LocalStore) == is_local])
            for output in outputs
        ]
        for is_local in (True, False)
    ]


def _stage(
    run: Run, plan: SavePlan, checkpoint: dict[str, Any], staging: Staging | None
) -> tuple[list[Output], Callable[[], None]]:
    """What to write, and a function to call before its tensors are read."""
    outputs = outputs_of(run, plan, checkpoint)
    if staging is None:
        for output in outputs:
            if not output.targets[0].entry.is_checkpoint:
                output.content = on_host(output.content)
        return outputs, lambda: None
    contents, targets = [copy.copy(each.content) for each in outputs], [each.targets for each in outputs]
    outputs.clear()
    checkpoint.clear()
    plan.kept_checkpoint = None
    staged, wait = staging.stage(plan, contents)
    return list(map(Output, staged, targets)), wait
