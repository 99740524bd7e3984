"""Put the content of another run's file into a Trainer that is about to start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import set_global_step
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.resume.frozen import differing, other_frozen_weights
from lightning_ckpt_hooks.storage.formats.left_out import stand_ins
from lightning_ckpt_hooks.storage.formats.unread import Unread
from lightning_ckpt_hooks.storage.formats.weights import under, without_compile
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, plain_key


class Loaded(NamedTuple):
    mismatch: str
    keys: list[str]
    """Those of the whole module that the file has filled."""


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
    mismatch, usable, lacking = match(own, weights, path, source, type(root).__name__, check, strict=strict)
    loading = {**usable, **{key: own[key] for key in lacking}}
    module.load_state_dict({keys[key]: value for key, value in loading.items()}, strict=False)
    return Loaded(mismatch, [prefix + keys[key] for key in usable])


def match(
    own: dict[str, Any],
    weights: dict[str, Any],
    path: str | None,
    source: str,
    model_name: str,
    find_differing: Callable[[dict[str, str], dict[str, Any]], list[str]],
    *,
    strict: bool,
) -> Match:
    """Lay a file's `weights` beside `own`, which are those of the submodule at `path`. Raises if they do not fit."""
    # "module." may be DDP's prefix or a real child, and the file may hold the whole model or just the part.
    readings = [without_compile(weights)]
    readings.append({key.removeprefix("module."): value for key, value in readings[0].items()})
    readings += [under(each, path) for each in readings if path]
    found = max(readings, key=lambda each: len(own.keys() & each.keys()))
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
        raise ValueError(f"{source} does not fit {path or model_name}. {mismatch}")
    return Match(mismatch, usable, list(lacking))


def refresh_averages(trainer: Trainer) -> None:
    """`WeightAveraging` has copied the module at set-up, and validates that copy until its first update."""
    for average in averaged_modules(trainer):
        average.load_state_dict(trainer.lightning_module.state_dict())


def _shapes_differ(own: Any, other: Any) -> bool:
    are_tensors = torch.is_tensor(own) and isinstance(other, torch.Tensor | Unread)
    return are_tensors and not nn.parameter.is_lazy(own) and own.shape != other.shape


def _optimizer_states(content: dict[str, Any]) -> list[Any]:
    states = content.get("optimizer_states", content.get("optimizer", []))
    return list(states) if isinstance(states, list | tuple) else [states]


def step_in(content: dict[str, Any]) -> Any:
    return content.get("global_step", content.get("last_iter"))


def require_training_state(trainer: Trainer, content: dict[str, Any], source: str) -> None:
    states, optimizers = _optimizer_states(content), trainer.optimizers
    if step_in(content) is None:
        raise ValueError(f"{source} has no step count (`global_step` or `last_iter`). Pass `resume=False`.")
    if len(states) != len(optimizers) and (states or "last_iter" not in content):
        raise ValueError(
            f"{source} has the state of {len(states)} optimizers, and the module has {len(optimizers)}. "
            "Pass `resume=False` to load the weights alone."
        )


def load_training_state(trainer: Trainer, content: dict[str, Any]) -> None:
    trainer.strategy.load_optimizer_state_dict({"optimizer_states": _optimizer_states(content)})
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
