"""The files of one save."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_ckpt_hooks.directory.commit import NewFile
from lightning_ckpt_hooks.formats.metadata import WHOLE, FileMetadata, Line
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver


class PlannedFile(NamedTuple):
    saver: Saver
    request: SaveRequest


@dataclass(frozen=True)
class SavePlan:
    """It is the same on all ranks."""

    point: SavePoint
    files: list[PlannedFile]
    order: int = 0
    run_id: str = ""
    line: Line = ()
    is_delegated: bool = False
    """The strategy or a plugin writes the checkpoints."""
    uses_kept: bool = False
    """Rank 0 has kept the weights that earned one of the scores."""
    after_failure: bool = False
    """An earlier save has failed. That ends the run, once the folders that work have this one."""

    @property
    def checkpoints(self) -> list[PlannedFile]:
        return [each for each in self.files if each.request.submodule is None]

    @property
    def exports(self) -> list[PlannedFile]:
        return [each for each in self.files if each.request.submodule is not None]

    @property
    def is_last(self) -> bool:
        """The process is about to end, and may be killed soon."""
        return self.point.exiting or self.after_failure

    @property
    def in_background(self) -> bool:
        is_allowed = all(saver.options.background for saver, _ in self.files)
        return is_allowed and not (self.is_delegated or self.point.after_error)

    def new_file(self, file: PlannedFile, folders: Folders, *, has_training_weights: bool = True) -> NewFile:
        """On rank 0: what the commit needs to know of it."""
        (saver, request), point = file, self.point
        folder, options = folders.of[saver], saver.options
        entry = FileMetadata(
            request.name,
            point.epoch,
            point.step,
            self.order,
            self.run_id,
            resumable=options.with_optimizer and has_training_weights,
            owner=request.owner,
            delegated=self.is_delegated and request.submodule is None,
            line=self.line,
            measure=request.outlook.measure if request.outlook else WHOLE,
        )
        if (monitor := saver.monitor) and request.score is not None:
            entry = replace(entry, monitor=monitor.name, mode=monitor.mode, ties=monitor.ties, score=request.score)
        last = folders.last_in.get(folder) if saver.save_last else None
        return NewFile(folder, entry, saver.keeps()[request.owner], last, without_frozen=not options.with_frozen)
