"""Who writes the files of a plan: rank 0, or the Trainer's strategy or plugin. `sharded/` has a third backend."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.bridge.strategies import has_writing_plugin
from lightning_ckpt_hooks.directory.commit import Commit, Output
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import description
from lightning_ckpt_hooks.formats.metadata import KEY, FileMetadata
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.contents import outputs_of, without_optimizer
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.dumper import Dump
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.saving.writer import Write
from lightning_ckpt_hooks.staging.stager import on_host


class Backend(Protocol):
    def stage(self, plan: SavePlan, dump: Dump, ranks: Ranks, cost: SaveCost) -> Write | None:
        """Called on all `ranks`. Rank 0 gets the write, which raises any error that is that rank's alone."""


class FileBackend:
    """Rank 0 writes each checkpoint as one file."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def stage(self, plan: SavePlan, dump: Dump, ranks: Ranks, cost: SaveCost) -> Write | None:
        return _stage(self._run, plan, dump, Commit(), cost) if ranks.is_global_zero else None


class DelegatingBackend:
    """The strategy or a plugin writes and removes checkpoints, in the foreground. We write the exports."""

    def __init__(self, run: Run) -> None:
        self._run, self._strategy = run, run.trainer.strategy
        self._has_explained = not run.is_global_zero

    def stage(self, plan: SavePlan, dump: Dump, ranks: Ranks, cost: SaveCost) -> Write | None:
        commit, checkpoint = Commit(self._strategy.remove_checkpoint), dump.checkpoint
        if plan.checkpoints and not self._has_explained:
            self._has_explained = True
            log.info(f"{self._writer} writes checkpoints in a way of its own, so training waits for each whole write.")
        names = ranks.on_rank_zero(partial(self._name, plan, checkpoint, commit))
        for (saver, _), named in zip(plan.checkpoints, names, strict=True):
            if named is None:
                continue
            path, entry = named
            content = dict(checkpoint) if saver.options.with_optimizer else without_optimizer(checkpoint)
            content[KEY] = {**checkpoint.get(KEY, {}), "file": description([entry])}
            if not saver.options.with_frozen:
                content = self._run.use(FrozenWeights).strip_checkpoint(content, {})
            try:
                with pulse.writing():
                    ranks.on_each(partial(self._strategy.save_checkpoint, content, path))
                ranks.on_rank_zero(partial(self._require_written, path))
            except Exception as error:
                raise with_context(error, f"Could not save {path}") from error
        return _stage(self._run, plan, dump, commit, cost) if ranks.is_global_zero else None

    def _name(
        self, plan: SavePlan, checkpoint: dict[str, Any], commit: Commit
    ) -> list[tuple[str, FileMetadata] | None]:
        diverged, folders = self._run.use(Divergence).in_checkpoint(checkpoint), self._run.use(Folders)
        named = (commit.name(plan.new_file(each, folders), diverged) for each in plan.checkpoints)
        return [(each.folder.store.path(each.entry.name), each.entry) if each else None for each in named]

    def _require_written(self, path: str) -> None:
        store, name = split(path)
        if retrying(store, partial(store.stat, name)) is None:
            raise FileNotFoundError(f"{self._writer} has left nothing there, so no relaunch would find this checkpoint")

    @property
    def _writer(self) -> str:
        plugin = self._strategy.checkpoint_io
        return type(plugin if has_writing_plugin(self._run.trainer) else self._strategy).__name__


def commit_outputs(commit: Commit, outputs: list[Output], plan: SavePlan, divergence: Divergence) -> None:
    """On the thread that writes, once the tensors can be read."""
    outputs = [replace(each, diverged=each.diverged or divergence.in_output(each)) for each in outputs]
    if not plan.is_last:
        return commit.run(outputs)
    for is_local in True, False:  # A server that does not answer must not use up the time that is left.
        files = ([f for f in each.files if isinstance(f.folder.store, LocalStore) == is_local] for each in outputs)
        commit.run([replace(output, files=own) for output, own in zip(outputs, files, strict=True)])
    return None


def _stage(run: Run, plan: SavePlan, dump: Dump, commit: Commit, cost: SaveCost) -> Write:
    try:
        outputs, wait = _copies(run, plan, dump, cost) if plan.in_background else (_unstaged(run, plan, dump), None)
    except Exception as error:
        saver, request = plan.files[0]
        failure = with_context(error, f"Could not save {run.use(Folders).store_of[saver].path(request.name)}")
        return Write(commit, partial(_raise, failure))

    def write() -> None:
        if wait:
            wait()
        commit_outputs(commit, outputs, plan, run.use(Divergence))

    return Write(commit, write, wait)


def _unstaged(run: Run, plan: SavePlan, dump: Dump) -> list[Output]:
    """The outputs without staging. Only exports are copied to the host, since they must open without a GPU."""
    outputs = outputs_of(run, plan, plan.files, dump)
    return [
        each if each.files[0].entry.is_checkpoint else replace(each, content=on_host(each.content)) for each in outputs
    ]


def _copies(run: Run, plan: SavePlan, dump: Dump, cost: SaveCost) -> tuple[list[Output], Callable[[], None]]:
    """What to write, and a function to call before its tensors are read."""
    outputs = outputs_of(run, plan, plan.files, dump)
    contents = [copy.copy(each.content) for each in outputs]
    outputs = [replace(each, content=None) for each in outputs]
    dump.release()
    staged, wait = run.use(Snapshots).stage(plan, dump, contents, cost)
    return [replace(output, content=each) for output, each in zip(outputs, staged, strict=True)], wait


def _raise(error: Exception) -> None:
    raise error
