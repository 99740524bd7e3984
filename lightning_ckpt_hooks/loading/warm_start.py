"""Put the content of another run's file into a Trainer that is about to start."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import set_global_step
from lightning_ckpt_hooks.formats.left_out import stand_ins
from lightning_ckpt_hooks.formats.state_dicts import under, without_compile
from lightning_ckpt_hooks.formats.unread import Unread
from lightning_ckpt_hooks.frozen.loading import differing, other_frozen_weights
from lightning_ckpt_hooks.loading.optimizer_states import pair_up
from lightning_ckpt_hooks.loading.ties import tied_keys
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, plain_key


class Loaded(NamedTuple):
    mismatch: str
    keys: list[str]
    """The keys that were loaded, with their full names in the root module."""


class Match(NamedTuple):
    mismatch: str
    usable: dict[str, Any]
    """What is to be loaded, by plain key."""
    lacking: list[str]
    """The frozen weights that the file leaves out."""


def load_weights(
    root: nn.Module, path: str | None, weights: dict[str, Any], source: str, *, strict: bool, check_frozen: bool = False
) -> Loaded:
    """Nothing is loaded if a mismatch is an error."""
    prefix, module = find_submodule(root, path) if path else ("", root)
    raw = module.state_dict()
    keys = {plain_key(module, key): key for key in raw}
    own, check = {key: raw[keys[key]] for key in keys}, differing if check_frozen else lambda note, own: []
    mismatch, usable, lacking = match(own, weights, root, path, source, check, strict=strict)
    loading = {**usable, **{key: own[key] for key in lacking}}
    module.load_state_dict({keys[key]: value for key, value in loading.items()}, strict=False)
    return Loaded(mismatch, [prefix + keys[key] for key in usable])


def match(
    own: dict[str, Any],
    weights: dict[str, Any],
    root: nn.Module,
    path: str | None,
    source: str,
    find_differing: Callable[[dict[str, str], dict[str, Any]], list[str]],
    *,
    strict: bool,
) -> Match:
    """Match a file's `weights` to `own`, the state dict of the submodule at `path`. Raises if they do not fit."""
    # "module." may be DDP's prefix or a real child, and the file may hold the whole model or just the part.
    readings = [without_compile(weights)]
    readings.append({key.removeprefix("module."): value for key, value in readings[0].items()})
    readings += [under(each, path) for each in readings if path]
    readings += [_as_default_adapter(each) for each in readings if any(".lora_" in key for key in each)]
    found = max(readings, key=lambda each: len(own.keys() & each.keys()))
    module = find_submodule(root, path)[1] if path else root
    found = _with_ties(_without_spare(found, own, module), own, module, source)
    reshaped = [key for key in found if key in own and _shapes_differ(own[key], found[key])]
    lacking = {key: digest for key, digest in stand_ins(found).items() if key in own}
    other_frozen = find_differing(lacking, own)
    if other_frozen and strict:
        raise other_frozen_weights(source, other_frozen)
    faults = {
        "Frozen weights that the file leaves out, and that differ here": other_frozen,
        "Missing keys": [key for key in own if key not in found],
        "Unexpected keys": [key for key in found if key not in own],
        "Other shapes": [f"{key}: {list(found[key].shape)} for {list(own[key].shape)}" for key in reshaped],
    }
    mismatch = " ".join(f"{what}: {listed(names)}." for what, names in faults.items() if names)
    usable = {key: value for key, value in found.items() if key in own and key not in reshaped and key not in lacking}
    if mismatch and (strict or not (usable or lacking)):
        raise ValueError(
            f"{source} does not fit {path or type(root).__name__}. {mismatch}{_better_place(own, found, path)}"
        )
    return Match(mismatch, usable, list(lacking))


def _as_default_adapter(weights: dict[str, Any]) -> dict[str, Any]:
    """peft leaves the adapter's name out of its files."""
    return {re.sub(r"(\.lora_\w+)(\.weight)?$", r"\1.default\2", key): value for key, value in weights.items()}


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
            if all(map(torch.is_tensor, stored)) and not all(each.equal(stored[0]) for each in stored[1:]):
                warn(f"{source} has different tensors for {listed(tied)}, which are one here. The last is loaded.")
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
    return are_tensors and not nn.parameter.is_lazy(own) and own.shape != other.shape


def step_in(content: dict[str, Any]) -> Any:
    return content.get("global_step", content.get("last_iter"))


def require_training_state(trainer: Trainer, content: dict[str, Any], source: str) -> None:
    if step_in(content) is None:
        raise ValueError(f"{source} has no step count (`global_step` or `last_iter`). Pass `resume=False`.")
    pair_up(trainer.optimizers, content, source)


def load_training_state(trainer: Trainer, content: dict[str, Any], source: str) -> None:
    states, unused = pair_up(trainer.optimizers, content, source)
    trainer.strategy.load_optimizer_state_dict({"optimizer_states": states})
    if unused and trainer.is_global_zero:
        warn(
            f"{source} has optimizer state that was not restored: {listed(unused)}. A named state goes to the "
            "optimizer whose parameters have its shapes, and only where no other state or optimizer has them too."
        )
    for config, state in zip(trainer.lr_scheduler_configs, content.get("lr_schedulers", ()), strict=False):
        config.scheduler.load_state_dict(state)
    if (precision := type(trainer.precision_plugin).__qualname__) in content:
        trainer.precision_plugin.load_state_dict(content[precision])
    if "current_model_state" in content:
        for averaging in builtin_callbacks(trainer, "WeightAveraging"):
            averaging.on_load_checkpoint(trainer, trainer.lightning_module, content)
    if "loops" in content:
        trainer.fit_loop.load_state_dict(content["loops"]["fit_loop"])
    else:
        set_global_step(trainer, int(step_in(content)))
