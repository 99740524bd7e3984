"""Where in a file's content the weights are."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lightning_ckpt_hooks.messages import did_you_mean, listed
from lightning_ckpt_hooks.storage.formats import left_out
from lightning_ckpt_hooks.storage.formats.unread import Unread

USUAL = "state_dict", "model"


class Found(NamedTuple):
    weights: dict[str, Any]
    """With a `LeftOut` for each frozen parameter that the file lacks."""
    origin: str
    """Names the file, and the entry where another could have been meant."""


def find_weights(content: Any, source: str, entry: str | None = None) -> Found:
    """`entry` chooses among several state dicts. The names of nested ones are joined by slashes."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise ValueError(f"{source} holds a {type(content).__name__}. Expected a state dict, alone or in a dict.")
    lacking = {key: left_out.LeftOut(digest) for key, digest in left_out.note_in(content).items()}
    entries = dict(_state_dicts(content))
    if entry is None:
        entry = _choose(content, entries, source)
    elif entry not in entries:
        raise ValueError(f"{source} has no entry {entry!r}.{did_you_mean(entry, entries)} It has {listed(entries)}.")
    if entry is None:
        if not (lacking or any(map(_is_tensor, content.values()))):
            raise ValueError(f"{source} holds the keys {listed(content)}. Expected a state dict, alone or in a dict.")
        return Found({**lacking, **content}, source)
    others = [] if "pytorch-lightning_version" in content else [name for name in entries if name != entry]
    origin = f"the entry {entry!r} of {source} (which also has {listed(others)})" if others else source
    return Found({**lacking, **entries[entry]}, origin)


def _choose(content: Mapping[Any, Any], entries: dict[str, Any], source: str) -> str | None:
    """None if the content is itself the state dict."""
    if usual := next((name for name in USUAL if name in entries), None):
        return usual
    if any("." in str(key) and _is_array(value) for key, value in content.items()):
        return None
    if len(entries) > 1:
        raise ValueError(
            f"Several entries of {source} could be the weights: {listed(entries)}. "
            "Take one out with `ckpt-hooks export FILE OUT --entry NAME`."
        )
    return next(iter(entries), None)


def _state_dicts(node: Mapping[Any, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in node.items():
        if isinstance(value, torch.nn.Module):
            yield f"{prefix}{key}", value.state_dict()
        elif isinstance(value, Mapping) and "param_groups" not in value and not str(key).endswith("_extra_state"):
            inner = list(_state_dicts(value, f"{prefix}{key}/", depth - 1)) if depth else []
            if _looks_like_weights(key, value) or (key in USUAL and not prefix and not inner):
                yield f"{prefix}{key}", value
            else:
                yield from inner


def _looks_like_weights(name: Any, entry: Mapping[Any, Any]) -> bool:
    """Not a scheduler's state, a dict of losses, or the states of random generators."""
    tensors = [value for value in entry.values() if _is_tensor(value)]
    if not tensors or not all(isinstance(key, str) for key in entry):
        return False
    if any("." in key and _is_array(value) for key, value in entry.items()):
        return True
    is_named_so = name in (*USUAL, "model_state_dict")
    return 2 * len(tensors) > len(entry) and (is_named_so or any(map(_is_array, tensors)))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Unread)


def _is_array(value: Any) -> bool:
    return _is_tensor(value) and len(value.shape) > 0 and value.dtype != torch.uint8


def without_compile(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(p for p in str(key).split(".") if p != "_orig_mod"): value for key, value in weights.items()}


def under(weights: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {key[len(path) + 1 :]: value for key, value in weights.items() if key.startswith(f"{path}.")}
