"""What savers are told, and what they ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_ckpt_hooks.directory.retention import Outlook
from lightning_ckpt_hooks.policy.scores import EarnedBy


@dataclass(frozen=True)
class SavePoint:
    """A point where files can be written. It is the same on all ranks."""

    epoch: int
    step: int
    stepped: bool = True
    """False in the middle of a gradient accumulation."""
    between_epochs: bool = False
    final: bool = False
    weights_changed: bool = False
    """The hooks after training have changed the weights since the final save."""
    requested: bool = False
    """By `ckpt-hooks save` or `stop`."""
    signal: int = 0
    out_of_time: bool = False
    after_error: bool = False
    values: Mapping[str, float] = field(default_factory=dict)
    """The latest global value of each metric, for file names."""

    @property
    def exiting(self) -> bool:
        return bool(self.signal) or self.out_of_time or self.after_error


@dataclass(frozen=True)
class SaveRequest:
    """A file that a saver wants written."""

    owner: str
    """The series that it joins."""
    name: str
    """It gets `-v1` or the like if this one is taken."""
    score: float | None = None
    earned_by: EarnedBy | None = None
    """Hooks may have changed the weights since a step or a validation."""
    submodule: str | None = None
    """The path of the part to export. None for a checkpoint."""
    outlook: Outlook | None = None
    """For a file with a score."""
