"""Put the weights of another run's file into a module, whatever wrappers and prefixes either has."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.formats.left_out import LeftOut, stand_ins
from lightning_ckpt_hooks.formats.state_dicts import renamed, under, with_values, without_compile
from lightning_ckpt_hooks.formats.unread import Unread
from lightning_ckpt_hooks.frozen.loading import differing, other_frozen_weights
from lightning_ckpt_hooks.loading.ties import tied_keys
from lightning_ckpt_hooks.loading.trial import Faults, faults_of
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.torch_state.digests import has_digest
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, plain_key, wrapped_key


class Loaded(NamedTuple):
    mismatch: str
    keys: list[str]
    """The keys that were loaded, with their full names in the root module."""


class Match(NamedTuple):
    mismatch: str
    usable: dict[str, Any]
    """What is to be loaded, by plain key. It may have keys that only the module's hooks know."""
    lacking: list[str]
    """The frozen weights that the file leaves out."""


def load_weights(
    root: nn.Module, path: str | None, weights: dict[str, Any], source: str, *, strict: bool, check_frozen: bool = False
) -> Loaded:
    """Nothing is loaded if a mismatch is an error."""
    prefix, module = find_submodule(root, path) if path else ("", root)
    raw, plain, wrapped = module.state_dict(), partial(plain_key, module), partial(wrapped_key, module)
    keys = {plain(key): key for key in raw}

    def for_module(found: dict[str, Any]) -> dict[str, Any]:
        """A file that has all the keys and no `_metadata` is taken to have the module's versions."""
        result = renamed(found, lambda key: keys.get(key) or wrapped(key))
        result.update({key: raw[key] for key in stand_ins(result) if key in raw})
        return result if hasattr(result, "_metadata") or result.keys() != raw.keys() else with_values(raw, result)

    def ask_module(found: dict[str, Any], apparent: Faults) -> Faults:
        faults = faults_of(module, for_module(found), raw, Faults(*([keys.get(k, k) for k in e] for e in apparent)))
        return Faults(*(list(map(plain, each)) for each in faults))

    own, check = {key: raw[keys[key]] for key in keys}, differing if check_frozen else lambda note, own: []
    mismatch, usable, lacking = match(own, weights, root, path, source, check, ask_module, strict=strict)
    module.load_state_dict(for_module(with_values(usable, usable | {k: own[k] for k in lacking})), strict=not mismatch)
    loaded = (key for key in (usable if mismatch else own) if key in keys and key not in lacking)
    return Loaded(mismatch, [prefix + keys[key] for key in loaded])


def match(
    own: dict[str, Any],
    weights: dict[str, Any],
    root: nn.Module,
    path: str | None,
    source: str,
    find_differing: Callable[[dict[str, str], dict[str, Any]], list[str]],
    ask_module: Callable[[dict[str, Any], Faults], Faults] = lambda found, apparent: apparent,
    *,
    strict: bool,
) -> Match:
    """Match a file's `weights` to `own`, the state dict of the submodule at `path`. Raises if they do not fit."""
    module = find_submodule(root, path)[1] if path else root
    found = _reading(weights, own, path)
    found = with_values(found, _with_ties(_without_spare(found, own, module), own, module, source))
    has_objects = not all(isinstance(each, torch.Tensor | LeftOut) for each in found.values())
    if any(faults := _apparent_faults(own, found)) or has_objects:
        faults = ask_module(found, faults)
    lacking = {key: digest for key, digest in stand_ins(found).items() if key in own}
    other_frozen = find_differing(lacking, own)
    if other_frozen and strict:
        raise other_frozen_weights(source, other_frozen)
    words = {
        "Frozen weights that the file leaves out, and that differ here": other_frozen,
        "Missing keys": faults.missing,
        "Unexpected keys": faults.unexpected,
        "Other shapes": [f"{key}: {list(found[key].shape)} for {list(own[key].shape)}" for key in faults.reshaped],
    }
    mismatch = " ".join(f"{what}: {listed(names)}." for what, names in words.items() if names)
    left = {*faults.unexpected, *faults.reshaped, *lacking}
    usable = with_values(found, {key: value for key, value in found.items() if key not in left})
    if mismatch and (strict or not (usable or lacking)):
        raise ValueError(
            f"{source} does not fit {path or type(root).__name__}. {mismatch}{_better_place(own, found, path)}"
        )
    return Match(mismatch, usable, list(lacking))


def _reading(weights: dict[str, Any], own: dict[str, Any], path: str | None) -> dict[str, Any]:
    """The prefix "module." may be DDP's or a real child's, and the file may hold the whole model or the part."""
    readings = [without_compile(weights)]
    readings.append(renamed(readings[0], lambda key: key.removeprefix("module.")))
    readings += [under(each, path) for each in readings if path]
    readings += [renamed(each, _as_default_adapter) for each in readings if any(".lora_" in key for key in each)]
    firsts = {key.partition(".")[0] for key in own}

    def likeness(reading: dict[str, Any]) -> tuple[int, int, int]:
        """The module's hooks may rename every key. The fewest prefixes are then the best guess."""
        alike = sum(key.partition(".")[0] in firsts for key in reading)
        return len(own.keys() & reading.keys()), alike, -sum(key.count(".") for key in reading)

    return max(filter(None, readings), key=likeness, default=readings[0])


def _apparent_faults(own: dict[str, Any], found: dict[str, Any]) -> Faults:
    reshaped = [key for key in found if key in own and _shapes_differ(own[key], found[key])]
    return Faults([key for key in own if key not in found], [key for key in found if key not in own], reshaped)


def count_misfits(root: nn.Module, path: str | None, weights: dict[str, Any]) -> int:
    module = find_submodule(root, path)[1] if path else root
    own = renamed(module.state_dict(), partial(plain_key, module))
    found = _reading(weights, own, path)
    return sum(map(len, _apparent_faults(own, {key: each for key, each in found.items() if each is not None})))


def _as_default_adapter(key: str) -> str:
    """peft leaves the adapter's name out of its files."""
    return re.sub(r"(\.lora_\w+)(\.weight)?$", r"\1.default\2", key)


def _without_spare(found: dict[str, Any], own: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Drop keys that older files have: buffers that are now non-persistent, and keys that transformers ignores."""
    buffers = {plain_key(module, name) for name, _ in module.named_buffers(remove_duplicate=False)}
    patterns = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    spare = {key for key in found.keys() - own.keys() if key in buffers or any(re.search(p, key) for p in patterns)}
    return {key: value for key, value in found.items() if key not in spare}


def _with_ties(found: dict[str, Any], own: dict[str, Any], module: nn.Module, source: str) -> dict[str, Any]:
    """safetensors stores a tied weight under one of its keys."""
    for tied in tied_keys(module):
        if stored := [found[key] for key in tied if key in found]:
            if all(map(has_digest, stored)) and not all(each.equal(stored[0]) for each in stored[1:]):
                warn(f"{source} has different tensors for {listed(tied)}, which this model ties. The last is loaded.")
            found = {**{key: stored[0] for key in tied if key in own}, **found}
    return found


def _better_place(own: dict[str, Any], found: dict[str, Any], path: str | None) -> str:
    """Suggest the submodule whose keys the file has, as where a module wraps a pretrained model."""
    splits = ((key[:i], key[i + 1 :]) for key in own for i, letter in enumerate(key) if letter == ".")
    for child, count in Counter(child for child, rest in splits if rest in found).most_common(1):
        if 2 * count > len(found) and count > len(own.keys() & found.keys()):
            return f" Did you mean `submodule={f'{path}.{child}' if path else child!r}`?"
    return ""


def refresh_averages(trainer: Trainer) -> None:
    """`WeightAveraging` has copied the module at set-up, and validates that copy until its first update."""
    for average in averaged_modules(trainer):
        average.load_state_dict(trainer.lightning_module.state_dict())


def _shapes_differ(own: Any, other: Any) -> bool:
    are_tensors = torch.is_tensor(own) and isinstance(other, torch.Tensor | Unread)
    if not are_tensors or nn.parameter.is_lazy(own):
        return False
    return not nn.parameter.is_lazy(other) and own.shape != other.shape and (own.shape, other.shape) != ((), (1,))
