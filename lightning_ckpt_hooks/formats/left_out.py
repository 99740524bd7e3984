"""The note of the frozen parameters that a file leaves out: for each key, a digest. See docs/format.md."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_ckpt_hooks.formats.metadata import KEY

WEIGHTS = "state_dict", "current_model_state"
"""Where a checkpoint has weights. `WeightAveraging` adds the second."""
NOTE = "frozen"


@dataclass(frozen=True)
class LeftOut:
    """Stands in a state dict for a parameter that its file lacks."""

    digest: str


def sections_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: checkpoint[key] for key in WEIGHTS if isinstance(checkpoint.get(key), Mapping)}


def checkpoint_without(checkpoint: dict[str, Any], note: dict[str, str]) -> dict[str, Any]:
    if not note:
        return checkpoint
    sections = {key: _without(weights, note) for key, weights in sections_of(checkpoint).items()}
    return {**checkpoint, **sections, KEY: {**checkpoint.get(KEY, {}), NOTE: note}}


def weights_without(weights: dict[str, Any], note: dict[str, str]) -> dict[str, Any]:
    """The note goes in the state dict's `_metadata`, so that all its items are still weights."""
    if not note:
        return weights
    rest: Any = OrderedDict((key, value) for key, value in weights.items() if key not in note)
    rest._metadata = {**getattr(weights, "_metadata", {}), KEY: {NOTE: note}}
    return rest  # type: ignore[no-any-return]


def note_in(content: Any) -> dict[str, str]:
    """The note of left-out parameters in a checkpoint, or in a bare state dict."""
    if not isinstance(content, Mapping):
        return {}
    own = content.get(KEY) or (getattr(content, "_metadata", None) or {}).get(KEY)
    return dict(own.get(NOTE, {})) if isinstance(own, Mapping) else {}


def stand_ins(weights: Mapping[str, Any]) -> dict[str, str]:
    """The note for the `LeftOut` values of a state dict."""
    return {key: value.digest for key, value in weights.items() if isinstance(value, LeftOut)}


def _without(weights: Any, keys: Mapping[str, str]) -> Any:
    rest = copy.copy(weights)  # With its class and its `_metadata`.
    for key in keys:
        del rest[key]
    return rest
