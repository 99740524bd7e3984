"""A launch's hyperparameters as plain values to compare, without those that say nothing of what is trained."""

import dataclasses
import enum
import hashlib
import math
import numbers
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_ckpt_hooks.relaunch.dates import is_alike, undated
from lightning_ckpt_hooks.torch_state.submodules import unwrapped

Values = dict[str, str | None]
"""By dotted name, a short text of each value. None for one that is not to be compared."""
_NO_SETTING = re.compile(
    r"""(^|\.)(
        _(?!target_|class_path).* | callbacks? | loggers? | hydra | (wandb|slurm)\w* | profiler | timestamp
        | (\w+_|n)?(workers|threads|num_proc|prefetch_factor|pin_memory|devices?|[cg]pus?|num_nodes|world_size)
        | (max|min|total|num_train(ing)?|train(ing)?)_(epochs?|steps?|iters?|iterations|time) | (n_|nb_|num_)?epochs
        | (\w+_)?(run|job|exp|experiment)_?(name|id) | (local|global|node)_rank | \w*(host|hostname) | (\w+_)?port
        | n_jobs | resume\w* | verbose | enable_progress_bar | log_every_n_steps
    )(\.|$)""",
    re.X | re.I,
)
_NAMES_A_PATH = re.compile(
    r"(?<!name_or_)(?<!class_)(path|dir|directory|folder|root|(?<!pro)file|filename|url|uri|ckpt)s?(\.\d+)?$", re.I
)
_IS_A_PATH = re.compile(
    r"""^(\.{0,2}[/\\] | ~ | [A-Za-z]:[/\\] | [\w+]+:// | (out|outputs?|runs|logs|results|data|checkpoints)[/\\])
    | [/\\].*\.[a-z]{1,8}\d?$ | [/\\].*[/\\].*[A-Za-z] | [A-Za-z].*[/\\].*[/\\] | \.(ckpt|pth?|safetensors)$""",
    re.X,
)
_COUNTS_STEPS = re.compile(r"(step|epoch|iter|iteration)s?$", re.I)
_LONGEST_TEXT, _DEEPEST, _MOST_ITEMS, _SAMPLE = 60, 12, 1000, 64


def described(hyperparameters: Mapping[Any, Any], lengths: Iterable[int | None] = ()) -> Values:
    """A count of steps or epochs that is one of the Trainer's `lengths` is taken for the length of training."""
    texts = {str(each) for each in lengths if each}
    values = _values(hyperparameters, "", _DEEPEST)
    return {name: None if text in texts and _COUNTS_STEPS.search(name) else text for name, text in values}


def differences(old: Values, new: Values) -> dict[str, str]:
    """By name, the change in words. A name that only one has counts, unless it is not set."""
    unknown = tuple(f"{name}." for name, text in (*old.items(), *new.items()) if text is None)
    pairs = ((name, old.get(name, "None"), new.get(name, "None")) for name in {**old, **new})
    return {
        name: f"{name} from {before} to {after}"
        for name, before, after in pairs
        if before != after and not f"{name}.".startswith(unknown) and not is_alike(str(before), str(after))
    }


def text_of(value: Any) -> str | None:
    """The same for equal values in any process. None for an object that has no value to compare."""
    text = _text(value, _DEEPEST)
    if text is None or len(text) <= _LONGEST_TEXT or (isinstance(value, str) and undated(text) != text):
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]})"


def _values(value: Any, name: str, depth: int) -> Iterator[tuple[str, str | None]]:
    try:
        parts = None if _NO_SETTING.search(name) or not depth else _parts(value)
        own = None if parts is None else list(parts.items())
        is_compared = not (_NO_SETTING.search(name) or (isinstance(value, str) and _is_path(name, value)))
        text = text_of(value) if own is None and is_compared else None
    except Exception:  # Such as a config value that cannot be resolved.
        own, text = None, None
    if own is None:
        yield name, text
    for key, each in own or ():
        yield from _values(each, f"{name}.{key}" if name else str(key), depth - 1)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a value, if it is best compared by them."""
    if isinstance(value, Mapping):
        return {key: _item(value, key) for key in value} if len(value) <= _MOST_ITEMS else None
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | range) and len(value) <= _MOST_ITEMS
    return dict(enumerate(value)) if is_list and not all(isinstance(each, numbers.Number) for each in value) else None


def _item(mapping: Mapping[Any, Any], key: Any) -> Any:
    try:
        return mapping[key]
    except Exception:  # OmegaConf raises for a value that is missing.
        return object()


def _is_path(name: str, text: str) -> bool:
    return bool(_NAMES_A_PATH.search(name) or _IS_A_PATH.search(text))


def _text(value: Any, depth: int) -> str | None:
    if isinstance(value, enum.Enum):
        return repr(value.name)
    if isinstance(value, str):
        return repr(str(value))
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return value.__qualname__
    if isinstance(value, os.PathLike) or not depth:
        return None
    if hasattr(value, "tolist"):  # A tensor, or one of NumPy's arrays and numbers.
        if math.prod(shape := getattr(value, "shape", ())) > _MOST_ITEMS:
            return f"{list(shape)} {sample_of(value)}"
        return _text(value.tolist(), depth - 1)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e9:
        return str(int(value))
    if value is None or isinstance(value, numbers.Number | bytes | range | slice | torch.dtype):
        return repr(value)
    if isinstance(value, Mapping | Set | Sequence):
        items = [_text(each, depth - 1) or "?" for each in (value.items() if isinstance(value, Mapping) else value)]
        return f"[{', '.join(items if isinstance(value, Sequence) else sorted(items))}]"
    if not isinstance(value, torch.nn.Module):
        return None
    kind = type(layer := unwrapped(value))
    return repr(layer) if kind.__module__.startswith("torch.nn.") and not list(layer.children()) else kind.__qualname__


def sample_of(array: Any) -> list[Any]:
    """Some elements from all over a tensor or an array, which may be huge or on a disk."""
    count = math.prod(array.shape)
    places = range(0, count, count // _SAMPLE + 1)
    return [array[tuple(map(int, np.unravel_index(place, array.shape)))].item() for place in places]
