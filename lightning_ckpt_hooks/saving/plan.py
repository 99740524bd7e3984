"""From the savers' requests to named files, and the fewest writes that serve them. Rank 0 plans."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.policy.naming import free_name
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.requests import SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.storage.commit import Output, Target
from lightning_ckpt_hooks.storage.metadata import FileMetadata


class PlannedFile(NamedTuple):
    saver: Saver
    request: SaveRequest
    target: Target


@dataclass
class SavePlan:
    """On the other ranks it has no files."""

    files: list[PlannedFile] = field(default_factory=list)
    validated: dict[str, Any] | None = None
    """The weights of an early score, where hooks have changed the module's since."""

    @property
    def savers(self) -> list[Saver]:
        return list(dict.fromkeys(each.saver for each in self.files))

    @property
    def checkpoints(self) -> list[PlannedFile]:
        return [each for each in self.files if not each.request.select]

    def add(self, saver: Saver, request: SaveRequest, folders: Folders, base: FileMetadata) -> None:
        """Name a file, and enter it in its folder's planned view. `base` has what the files of a save share."""
        folder, delegated = folders.of[saver], base.delegated and not request.select
        replaceable = [] if delegated else request.obsolete  # We cannot know that a plugin replaces a file in one act.
        name = free_name(request.stem, request.suffix, partial(folder.is_free, replaceable=replaceable))
        resumable = request.with_optimizer and not request.select and not (request.early and self.validated)
        entry = replace(base, name=name, owner=request.owner, resumable=resumable, delegated=delegated)
        if monitor := request.monitor:
            entry = replace(entry, monitor=monitor.name, mode=monitor.mode, ties=monitor.ties, score=request.score)
        for old in request.obsolete:
            folder.owned(request.owner).discard(old.name)
        folder.owned(request.owner).add(entry)
        obsolete = [old for old in request.obsolete if old.name != name]
        spare_names = folders.spare_last_names(folder) if request.is_last else None
        self.files.append(PlannedFile(saver, request, Target(folder, entry, obsolete, spare_names)))

    def outputs(self, checkpoint: dict[str, Any], weights: dict[str, Any]) -> list[Output]:
        """Exports come from `weights`."""
        outputs: list[Output] = []
        shared: dict[tuple[bool, bool], Output] = {}
        for _, request, target in self.files:
            own_weights = self.validated if request.early else None
            if request.select:
                outputs.append(Output(request.select(own_weights or weights), [target]))
                continue
            variant = request.with_optimizer, own_weights is not None
            output = shared.get(variant)
            if output is None or not output.has_room_for(target.entry):
                content = checkpoint if request.with_optimizer else without_optimizer(checkpoint)
                if own_weights:
                    content = {**content, "state_dict": own_weights}
                output = shared[variant] = Output(None if target.entry.delegated else content, [])
                outputs.append(output)
            output.targets.append(target)
        return outputs


def without_optimizer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
