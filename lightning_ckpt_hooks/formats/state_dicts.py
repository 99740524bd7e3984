"""Where in a file's content the weights are."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lightning_ckpt_hooks.formats import left_out
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.formats.unread import Unread
from lightning_ckpt_hooks.messages import did_you_mean, listed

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
    is_lightnings = "pytorch-lightning_version" in content or bool(lacking)
    if (is_lightnings or not entries) and isinstance(content.get("state_dict"), Mapping):
        entries["state_dict"] = content["state_dict"]  # It may be empty, as where all is frozen.
    if entry is None:
        entry = _choose(content, entries, source)
    elif entry not in entries:
        raise ValueError(f"{source} has no entry {entry!r}.{did_you_mean(entry, entries)} It has {listed(entries)}.")
    if entry is None:
        is_state_dict = hasattr(content, "_metadata") or all(map(_is_tensor, content.values()))
        if not (lacking or _size(content) or (content and is_state_dict)):
            raise ValueError(f"{source} holds the keys {listed(content)}. Expected a state dict, alone or in a dict.")
        return Found(with_values(content, {**lacking, **content}), source)
    others = [] if is_lightnings else [name for name in entries if name != entry]
    origin = f"the entry {entry!r} of {source} (which also has {listed(others)})" if others else source
    return Found(with_values(entries[entry], {**lacking, **entries[entry]}), origin)


def _choose(content: Mapping[Any, Any], entries: dict[str, Any], source: str) -> str | None:
    """None if the content is itself the state dict."""
    if usual := next((name for name in USUAL if name in entries), None):
        return usual
    if _size(_dotted(content)) > sum(map(_size, entries.values())):
        return None
    if len(entries) > 1:
        raise ValueError(
            f"Several entries of {source} could be the weights: {listed(entries)}. "
            "Take one out with `ckpt-hooks export FILE OUT --entry NAME`."
        )
    return next(iter(entries), None)


def _state_dicts(node: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        value = child.state_dict() if isinstance(child, torch.nn.Module) else child
        if str(key).endswith("_extra_state") or (isinstance(value, Mapping) and "param_groups" in value):
            continue
        if isinstance(value, Mapping) and _looks_like_weights(key, value):
            yield f"{prefix}{key}", value
        elif depth and isinstance(value, Mapping | list | tuple):
            yield from _state_dicts(value, f"{prefix}{key}/", depth - 1)


def _looks_like_weights(name: Any, entry: Mapping[Any, Any]) -> bool:
    """Not a config, a scheduler's state, a dict of losses, or the states of random generators."""
    tensors = sum(map(_is_tensor, entry.values()))
    if not tensors or not all(isinstance(key, str) for key in entry):
        return False
    if name in (*USUAL, "model_state_dict"):
        return not any(_size(each) > _size(entry) for each in entry.values() if isinstance(each, Mapping))
    return bool(_size(_dotted(entry) or (entry if 2 * tensors > len(entry) else {})))


def _dotted(node: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in node.items() if "." in str(key)}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Unread)


def _size(node: Mapping[Any, Any]) -> int:
    """The elements of its tensors, without single numbers and without bytes."""
    tensors = (each for each in node.values() if _is_tensor(each) and not torch.nn.parameter.is_lazy(each))
    return sum(count for each in tensors if each.dtype != torch.uint8 and (count := each.shape.numel()) > 1)


def with_values(weights: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with the `_metadata` of `weights`. It has each layer's version, without which some refuse to load."""
    versions = getattr(weights, "_metadata", None)
    if not isinstance(versions, Mapping):
        return dict(values)
    result: Any = OrderedDict(values)
    result._metadata = {path: each for path, each in versions.items() if path != KEY}
    return result  # type: ignore[no-any-return]


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """The state dict and its `_metadata` under other keys. `rename` gives None for one that is left out."""
    result = with_values(weights, {new: each for key, each in weights.items() if (new := rename(str(key)))})
    if versions := getattr(result, "_metadata", None):
        paths = ((rename(f"{path}.?".lstrip(".")), each) for path, each in versions.items())
        vars(result)["_metadata"] = {new.rpartition(".")[0]: each for new, each in paths if new}
    return result


def without_compile(weights: Mapping[str, Any]) -> dict[str, Any]:
    return renamed(weights, lambda key: ".".join(part for part in key.split(".") if part != "_orig_mod"))


def under(weights: Mapping[str, Any], path: str) -> dict[str, Any]:
    return renamed(weights, lambda key: key[len(path) + 1 :] if key.startswith(f"{path}.") else None)
