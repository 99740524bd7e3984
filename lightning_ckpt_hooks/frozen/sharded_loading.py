"""Let a strategy that shards load a folder that leaves out frozen parameters."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.frozen.loading import FrozenLoading, differing_shards, other_frozen_weights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import sharded_weights
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


@contextmanager
def loading_without(run: Run, note: dict[str, str], path: str) -> Iterator[None]:
    """All ranks enter this, to load the folder at `path` with that `note`. The model must have those weights."""
    model = run.trainer.strategy.model or run.trainer.lightning_module
    if (differing := _differing(run, model, note)) and run.use(FrozenLoading).supply():
        differing = _differing(run, model, note)
    if differing:
        raise other_frozen_weights(path, differing)
    with _hiding(model, note):
        yield


def _differing(run: Run, model: nn.Module, note: dict[str, str]) -> list[str]:
    module = run.trainer.lightning_module
    own = sharded_weights(model, module, None).own
    note = {uncompiled(key): digest for key, digest in note.items()}
    return run.ranks.broadcast([key for key in differing_shards(note, own) if key in own or module.strict_loading])


@contextmanager
def _hiding(model: nn.Module, keys: Collection[str]) -> Iterator[None]:
    """In the block, the model's state dict lacks these keys, and it loads one without them."""
    names, hidden, patches = set(map(uncompiled, keys)), {}, Patches()
    dump, load = model.state_dict, model.load_state_dict

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        weights = dump(*args, **kwargs)
        hidden.update({key: weights.pop(key) for key in list(weights) if uncompiled(key) in names})
        return weights

    def load_state_dict(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        patches.undo()
        whole = copy.copy(state_dict)
        whole.update(hidden)
        return load(whole, *args, **kwargs)

    patches.set(model, "state_dict", state_dict)
    patches.set(model, "load_state_dict", load_state_dict)
    try:
        yield
    finally:
        patches.undo()
