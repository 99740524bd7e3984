"""What savers are told, and what they ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.policy.scores import EarnedBy, Monitor


@dataclass(frozen=True)
class SavePoint:
    """A point where files can be written."""

    epoch: int
    step: int
    final: bool = False
    signal: int = 0
    out_of_time: bool = False
    after_error: bool = False
    stepped: bool = True
    """False in the middle of a gradient accumulation."""
    weights_changed: bool = False
    """The hooks after training have changed the weights since the final save."""
    values: Mapping[str, float] = field(default_factory=dict)
    """The latest global value of each metric, for file names."""

    @property
    def exiting(self) -> bool:
        return bool(self.signal) or self.out_of_time or self.after_error


@dataclass(frozen=True)
class SaveRequest:
    """A file that a saver wants written."""

    owner: str
    stem: str
    suffix: str = ".ckpt"
    obsolete: list[FileMetadata] = field(default_factory=list)
    monitor: Monitor | None = None
    score: float | None = None
    earned_by: EarnedBy | None = None
    """Hooks may have changed the weights since a step or a validation."""
    is_last: bool = False
    submodule: str | None = None
    """The path of the part to export. None for a checkpoint."""
    keep: int | None = None
    """How many diverged files to keep, beside the good ones."""
