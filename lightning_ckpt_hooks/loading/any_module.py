"""Read a file and load its weights on all ranks, whether or not the model is sharded. All ranks call these."""

from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.strategies import is_sharded
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.loading.delivery import load_on_all
from lightning_ckpt_hooks.loading.module_hook import load_content
from lightning_ckpt_hooks.loading.sharded.warm_start import load_shards, open_on_all
from lightning_ckpt_hooks.loading.warm_start import Loaded
from lightning_ckpt_hooks.run.run import Run


def read(run: Run, path: str, *, unpickle: bool) -> Any:
    if is_sharded(run.trainer):
        return open_on_all(run, path, unpickle=unpickle)
    return load_on_all(run.ranks, path, unpickle=unpickle)


def load(run: Run, submodule: str | None, content: Any, source: str, *, strict: bool, is_own: bool = False) -> Loaded:
    if is_sharded(run.trainer):
        return load_shards(run, submodule, find_weights(content, source).weights, source, strict=strict)
    own = partial(load_content, run.trainer.lightning_module, submodule, content, source)
    return run.ranks.on_each(partial(own, strict=strict, check_frozen=run.is_global_zero, is_own=is_own))[0]
