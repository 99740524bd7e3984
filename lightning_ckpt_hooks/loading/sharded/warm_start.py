"""Load another run's weights into a sharded model, so that no rank needs the memory for them all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_ckpt_hooks.filesystems.locate import is_local, split
from lightning_ckpt_hooks.formats.examine import require_intact
from lightning_ckpt_hooks.formats.kinds import Kind, kind_in
from lightning_ckpt_hooks.formats.unread import Unread
from lightning_ckpt_hooks.formats.weights import is_sharded_folder, load_mapped, open_sharded
from lightning_ckpt_hooks.frozen.loading import differing_shards
from lightning_ckpt_hooks.loading.delivery import load_on_all
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.loading.warm_start import Loaded, match
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import fill, sharded_weights


def open_on_all(run: Run, path: str, *, unpickle: bool) -> Any:
    """Like `load_on_all`. Of a sharded folder, or a file that all ranks see, tensors are read only as they are used."""
    checks, ranks, (store, name) = run.use(Verifier), run.ranks, split(path)
    if ranks.on_rank_zero(partial(is_sharded_folder, path)):
        open_lazily: Callable[..., Any] = open_sharded
    elif not ranks.any(not (is_local(path) and store.is_file(name) and kind_in(store, name) is Kind.ZIP)):
        open_lazily = load_mapped
    else:
        return load_on_all(ranks, path, unpickle=unpickle)
    checks.on_rank_zero(partial(require_intact, store, name, checks.verify))
    own = []
    ranks.on_each(lambda: own.append(open_lazily(store.path(name), unpickle=unpickle)))
    return own[0]


def load_shards(run: Run, path: str | None, weights: dict[str, Any], source: str, *, strict: bool) -> Loaded:
    """`load_weights`, for a sharded model. All ranks call this."""
    root = run.trainer.lightning_module
    prefix, own, apply = sharded_weights(run.trainer.strategy.model or root, root, path)

    def find_differing(note: dict[str, str], tensors: dict[str, Any]) -> list[str]:
        return run.ranks.broadcast(differing_shards(note, tensors))

    mismatch, usable, _ = match(own, weights, root, path, source, find_differing, strict=strict)
    run.ranks.on_each(partial(_fill, own, usable))
    apply()
    return Loaded(mismatch, [prefix + key for key in usable])


def _fill(own: dict[str, Any], usable: dict[str, Any]) -> None:
    for key, value in usable.items():
        if not (torch.is_tensor(own[key]) and isinstance(value, torch.Tensor | Unread)):
            own[key] = value.whole() if isinstance(value, Unread) else value
        elif isinstance(value, Unread):
            value.fill(own[key])
        else:
            fill(own[key], value)
