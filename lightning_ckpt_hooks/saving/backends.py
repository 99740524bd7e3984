"""Who writes the files of a plan: this package, or the Trainer's strategy or plugin."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.saving.plan import SavePlan, without_optimizer
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated_weights import validated_weights
from lightning_ckpt_hooks.storage.commit import Output, commit
from lightning_ckpt_hooks.storage.folder import with_context
from lightning_ckpt_hooks.storage.formats.examine import description
from lightning_ckpt_hooks.storage.metadata import KEY
from lightning_ckpt_hooks.storage.staging.stager import SnapshotPart, Stager, on_host


class SaveReport(NamedTuple):
    savers: list[Saver]
    warnings: list[str]


@dataclass
class PendingSave:
    """Training may change its tensors again."""

    in_background: bool = False
    committed: "Future[SaveReport]" = field(default_factory=Future)


class Backend(Protocol):
    delegates: bool

    def start(self, plan: SavePlan, checkpoint: dict[str, Any]) -> PendingSave | None:
        """Called on all ranks. Rank 0 gets the pending save, which has any error that is that rank's alone."""


class FileBackend:
    """Rank 0 writes each checkpoint as one file."""

    delegates = False

    def __init__(self, trainer: Trainer, stager: Stager) -> None:
        self._trainer, self._stager = trainer, stager

    def start(self, plan: SavePlan, checkpoint: dict[str, Any]) -> PendingSave | None:
        background = all(saver.options.background for saver in plan.savers)
        return _commit(self._trainer, plan, checkpoint, self._stager if background else None)


class DelegatingBackend:
    """The strategy or a plugin writes and removes checkpoints, in the foreground. We write the exports."""

    delegates = True

    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    def start(self, plan: SavePlan, checkpoint: dict[str, Any]) -> PendingSave | None:
        strategy = self._trainer.strategy
        own = [(target.path, request.with_optimizer, target.entry) for _, request, target in plan.checkpoints]
        for path, with_optimizer, entry in self._ranks.broadcast(own):
            content = dict(checkpoint) if with_optimizer else without_optimizer(checkpoint)
            content[KEY] = {**checkpoint.get(KEY, {}), "file": description([entry])}
            try:
                self._ranks.on_each(partial(strategy.save_checkpoint, content, path))
            except Exception as error:
                raise with_context(error, f"Could not save {path}") from error
        return _commit(self._trainer, plan, checkpoint, None, strategy.remove_checkpoint)


def _commit(
    trainer: Trainer,
    plan: SavePlan,
    checkpoint: dict[str, Any],
    stager: Stager | None,
    remove: Callable[[str], None] | None = None,
) -> PendingSave | None:
    """With a stager, in the background."""
    if not plan.files:
        return None
    pending, savers = PendingSave(), plan.savers
    try:
        has_exports = len(plan.checkpoints) < len(plan.files)
        outputs, wait = _stage(
            plan.outputs(checkpoint, validated_weights(trainer) if has_exports else {}), stager, plan
        )
    except Exception as error:
        failure = with_context(error, f"Could not save {plan.files[0].target.path}")
        failure.__cause__ = error
        pending.committed.set_exception(failure)
        return pending

    def write() -> None:
        try:
            wait()
            pending.committed.set_result(SaveReport(savers, commit(outputs, remove)))
        except Exception as error:
            pending.committed.set_exception(error)

    if stager is None:
        write()
        return pending
    plan.kept_checkpoint = None
    checkpoint.clear()  # Freeing a tensor lets go of the GIL, which would be slow to get back from the writer.
    # Not a daemon: the interpreter must not exit under a write.
    threading.Thread(target=write, name="ckpt-hooks-writer", daemon=False).start()
    pending.in_background = True
    return pending


def _stage(outputs: list[Output], stager: Stager | None, plan: SavePlan) -> tuple[list[Output], Callable[[], None]]:
    """What to write, and a function to call before its tensors are read."""
    if stager:
        part: SnapshotPart = "rest of unchanged" if plan.weights_are_staged else "rest" if plan.kept else "whole"
        contents, wait = stager.take([output.content for output in outputs], part=part)
        return [Output(content, each.targets) for content, each in zip(contents, outputs, strict=True)], wait
    for output in outputs:
        if not output.targets[0].entry.is_checkpoint:
            output.content = on_host(output.content)
    return outputs, lambda: None
