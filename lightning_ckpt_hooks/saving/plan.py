"""From the savers' requests to named files. Rank 0 plans."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.directory.commit import Target
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.policy.naming import free_name
from lightning_ckpt_hooks.policy.retention import obsolete_among_diverged
from lightning_ckpt_hooks.saving.costs import Stall
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.requests import SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights


class PlannedFile(NamedTuple):
    saver: Saver
    request: SaveRequest
    target: Target


@dataclass
class SavePlan:
    """On the other ranks it has no files."""

    files: list[PlannedFile] = field(default_factory=list)
    kept: KeptWeights | None = None
    """The weights of a score, where they are no longer the ones at hand."""
    kept_checkpoint: dict[str, Any] | None = None
    """The checkpoint with those weights, where the ordinary one has others."""
    weights_are_staged: bool = False
    """The kept weights are still the ones at hand, so they need no second copy."""
    gathered: dict[tuple[str, bool], dict[str, Any]] = field(default_factory=dict)
    """Of a sharded model: each export's content, by its submodule and by whether it has the frozen weights."""
    exiting: bool = False
    """The process is about to end, and may be killed soon."""
    after_error: bool = False
    made_at: float = 0.0
    stall: Stall = field(default_factory=Stall)

    @property
    def savers(self) -> list[Saver]:
        return list(dict.fromkeys(each.saver for each in self.files))

    @property
    def checkpoints(self) -> list[PlannedFile]:
        return [each for each in self.files if each.request.submodule is None]

    @property
    def exports(self) -> list[PlannedFile]:
        return [each for each in self.files if each.request.submodule is not None]

    @property
    def in_background(self) -> bool:
        return all(saver.options.background for saver in self.savers) and not self.after_error

    def add(self, saver: Saver, request: SaveRequest, folders: Folders, base: FileMetadata) -> None:
        """Name a file, and enter it in its folder's planned view. `base` has what the files of a save share."""
        folder, delegated = folders.of[saver], base.delegated and request.submodule is None
        entry = replace(base, owner=request.owner, resumable=saver.options.with_optimizer, delegated=delegated)
        if monitor := request.monitor:
            entry = replace(entry, monitor=monitor.name, mode=monitor.mode, ties=monitor.ties, score=request.score)
        good, diverged = folder.owned(request.owner), folder.owned(request.owner, diverged=True)
        if_good, if_diverged = obsolete_among_diverged(diverged.by_age, base.step, request.keep)
        find_name = partial(free_name, request.stem, request.suffix)
        spare_names = folders.spare_last_names(folder) if request.is_last else None
        target = Target(folder, entry, find_name, request.obsolete + if_good, if_diverged, spare_names)
        target.is_slim = not saver.options.with_frozen
        target.entry = replace(entry, name=find_name(partial(folder.looks_free, replaceable=target.replaceable)))
        for old in target.obsolete:
            (diverged if old.diverged else good).discard(old.name)
        good.add(target.entry)
        self.files.append(PlannedFile(saver, request, target))

    @property
    def kept_checkpoints(self) -> list[PlannedFile]:
        return [each for each in self.checkpoints if self.kept and self.kept.serve(each.request)]

    def use_for_kept(self, checkpoint: dict[str, Any]) -> None:
        """Training cannot go on from its weights."""
        self.kept_checkpoint = checkpoint
        for _, request, target in self.kept_checkpoints:
            target.entry = replace(target.entry, resumable=False)
            target.folder.owned(request.owner).add(target.entry)
