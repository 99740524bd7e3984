"""Who writes the files of a plan: rank 0, or the Trainer's strategy or plugin. `sharded/` has a third backend."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from lightning_ckpt_hooks.bridge.strategies import is_sharded
from lightning_ckpt_hooks.directory.commit import Commit, Output, Taken
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import description
from lightning_ckpt_hooks.formats.metadata import KEY, FileMetadata
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.contents import outputs_of, without_optimizer
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.snapshots import Staging
from lightning_ckpt_hooks.saving.writing import PendingSave, SaveReport, commit_outputs, failed_save, start_write
from lightning_ckpt_hooks.staging.stager import on_host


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
        return _commit(self._run, plan, checkpoint, self._staging if plan.in_background else None)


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
                ranks.on_rank_zero(partial(self._require_written, path))
            except Exception as error:
                raise with_context(error, f"Could not save {path}") from error
        return _commit(self._run, plan, checkpoint, None, strategy.remove_checkpoint)

    def _require_written(self, path: str) -> None:
        store, name = split(path)
        if retrying(store, partial(store.stat, name)) is None:
            strategy = self._run.trainer.strategy
            writer = type(strategy if is_sharded(self._run.trainer) else strategy.checkpoint_io).__name__
            raise FileNotFoundError(f"{writer} has left nothing there, so no relaunch would find this checkpoint")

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
    try:
        outputs, wait = _stage(run, plan, checkpoint, staging)
    except Exception as error:
        return failed_save(plan, error)

    def write() -> SaveReport:
        wait()
        # After an error, only this thread is kept from collectives.
        commit = Commit(remove, two_threads=staging is None and not plan.after_error)
        return commit_outputs(outputs, plan, run.use(Divergence), commit)

    return start_write(plan, write, background=staging is not None, if_cancelled=wait)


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
