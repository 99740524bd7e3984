"""What savers are told and what they ask for, and the fewest writes that serve them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.storage.commit import Output, Target
from lightning_ckpt_hooks.storage.metadata import FileMetadata


@dataclass(frozen=True)
class Occasion:
    """A point where files can be written."""

    epoch: int
    step: int
    final: bool = False
    signal: int = 0
    stepped: bool = True
    """False in the middle of a gradient accumulation."""
    weights_changed: bool = False
    """The hooks after training have changed the weights since the final save."""
    values: Mapping[str, float] = field(default_factory=dict)
    """The latest global value of each metric, for file names."""


@dataclass(frozen=True)
class Wish:
    """A file that a saver wants written."""

    owner: str
    stem: str
    suffix: str = ".ckpt"
    obsolete: list[FileMetadata] = field(default_factory=list)
    monitor: Monitor | None = None
    score: float | None = None
    early: bool = False
    """The score was earned before the hooks at the epoch's end, which may change the weights."""
    with_optimizer: bool = True
    is_last: bool = False
    select: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    """For an export: its content, from the module's state dict."""


def outputs_for(
    wishes: Iterable[tuple[Wish, Target]],
    checkpoint: dict[str, Any],
    weights: dict[str, Any],
    earned: dict[str, Any] | None,
) -> list[Output]:
    """Exports come from `weights`. An early score gets the `earned` weights, where those differ."""
    outputs: list[Output] = []
    shared: dict[tuple[bool, bool], Output] = {}
    for wish, target in wishes:
        own_weights = earned if wish.early else None
        if wish.select:
            outputs.append(Output(wish.select(own_weights or weights), [target]))
            continue
        variant = wish.with_optimizer, own_weights is not None
        output = shared.get(variant)
        if output is None or not output.has_room_for(target.entry):
            content = checkpoint if wish.with_optimizer else without_optimizer(checkpoint)
            if own_weights:
                content = {**content, "state_dict": own_weights}
            output = shared[variant] = Output(None if target.entry.delegated else content, [])
            outputs.append(output)
        output.targets.append(target)
    return outputs


def without_optimizer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
