"""When the module's `on_load_checkpoint` sees a file of which only the weights are loaded."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule

from lightning_ckpt_hooks.bridge.callbacks import overrides
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.loading.trial import Backup
from lightning_ckpt_hooks.loading.warm_start import Loaded, count_misfits, load_weights
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch, instructions_of
from lightning_ckpt_hooks.torch_state.random_state import RandomState


def load_content(
    root: LightningModule,
    path: str | None,
    content: Any,
    source: str,
    *,
    strict: bool,
    check_frozen: bool,
    is_own: bool,
) -> Loaded:
    """The hook always sees a file of this run. Of another's it may give the weights, but no counters or generators.

    What it does to the module stays only where that makes the weights fit better.
    """
    load = partial(load_weights, root, path, source=source, strict=strict, check_frozen=check_frozen)
    weights = find_weights(content, source).weights
    is_checkpoint = isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping)
    if not (is_checkpoint and overrides(root, "on_load_checkpoint")):
        return load(weights)
    if is_own:
        with _without_draws(root):
            root.on_load_checkpoint(checkpoint := {**content, "state_dict": weights})
        return load(checkpoint["state_dict"])
    if not ((misfits := count_misfits(root, path, weights)) or _names_the_weights(root)):
        return load(weights)
    backup, before = Backup(root.modules()), dict(root.named_parameters())
    checkpoint, fits_better = {**content, "state_dict": copy.deepcopy(weights)}, False
    with _without_draws(root), suppress(Exception):  # The hook may count on what only its own checkpoints have.
        root.on_load_checkpoint(checkpoint)
        if (after := count_misfits(root, path, checkpoint["state_dict"])) <= misfits:
            weights, fits_better = checkpoint["state_dict"], after < misfits
    if not fits_better:
        backup.restore()
        return load(weights)
    try:
        _require_trainable(root, before, source)
        return load(weights)
    except Exception:
        backup.restore()
        raise


@contextmanager
def _without_draws(root: LightningModule) -> Iterator[None]:
    generators = RandomState(root.device)
    state = generators.get_global()
    yield
    generators.set_global(state)


def _names_the_weights(root: LightningModule) -> bool:
    functions = CodeSearch([root.on_load_checkpoint], (), forwards=False).functions
    return any(each.argval == "state_dict" for function in functions for each in instructions_of(function))


def _require_trainable(root: LightningModule, before: dict[str, Any], source: str) -> None:
    known = set(map(id, before.values()))
    new = [name for name, each in root.named_parameters() if each.requires_grad and id(each) not in known]
    if new and root.trainer.optimizers:
        raise ValueError(
            f"To fit {source}, `on_load_checkpoint` made new parameters: {listed(new)}. They would not be trained, "
            "since CheckpointLoader runs after `configure_optimizers`. Build the module with those layers, as "
            "`load_from_checkpoint` does."
        )
