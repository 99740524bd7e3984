"""Tensors of which each rank holds a part. torch's modules for them are imported only once a model is sharded."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ckpt_hooks.torch_state.digests import digests, has_digest
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, uncompiled

_KINDS = {
    "torch.distributed.tensor": "DTensor",
    "torch.distributed._tensor": "DTensor",
    "torch.distributed._shard.sharded_tensor": "ShardedTensor",
}


def is_shard(value: Any, kind: str | None = None) -> bool:
    return isinstance(value, Tensor) and _is_shard_type(type(value), kind)


@lru_cache(256)
def _is_shard_type(own: type, kind: str | None) -> bool:
    names = ((module, name) for module, name in _KINDS.items() if kind in (None, name))
    return issubclass(own, tuple(getattr(sys.modules.get(module), name, ()) for module, name in names))


def local(value: Any) -> Any:
    """This rank's part of a DTensor. Anything else as it is."""
    if not is_shard(value, "DTensor"):
        return value
    with torch.no_grad():
        return value.to_local().detach()


def local_tensors(value: Any) -> list[Any]:
    return [each.tensor for each in value.local_shards()] if is_shard(value, "ShardedTensor") else [local(value)]


def _local_parts(value: Tensor) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """What this rank holds of a tensor, each with its place in the whole."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner()
    planner.set_up_planner({"": value}, is_coordinator=False)
    for item in planner.create_local_plan().items:
        assert item.tensor_data is not None
        chunk = item.tensor_data.chunk
        with torch.no_grad():
            part = planner.lookup_object(item.index).detach()
        yield tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)), part


def fill(target: Tensor, whole: Tensor) -> None:
    for place, part in _local_parts(target):
        if part.numel():
            part.copy_(whole[place])


def gathered(value: Any) -> Any:
    """The whole tensor, which may share its memory. For a shard this is a collective on the training group."""
    if not is_shard(value):
        return value
    # Unlike `full_tensor`, this takes both kinds, and shards that are kept on the CPU.
    from torch.distributed._state_dict_utils import _gather_state_dict

    with torch.no_grad():
        return _gather_state_dict({"": value})[""]


class ShardedWeights(NamedTuple):
    prefix: str
    """The prefix of the submodule's keys in the root module."""
    own: dict[str, Any]
    """The state dict, with the keys that a plain copy has."""
    apply: Callable[[], object]
    """A collective. Afterwards the module has what was put into `own`."""


def sharded_weights(model: nn.Module, root: nn.Module, path: str | None) -> ShardedWeights:
    """The weights of `root` or of a submodule. `model` is `root` with the strategy's wrapper. A collective."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel

    prefix, module = find_submodule(root, path) if path else ("", root)
    prefix = uncompiled(prefix)
    if FullyShardedDataParallel.fsdp_modules(model):
        return _of_flat_parameters(model, prefix)
    own = get_model_state_dict(module)
    return ShardedWeights(
        prefix, own, lambda: set_model_state_dict(module, dict(own), options=StateDictOptions(strict=False))
    )


def _of_flat_parameters(model: nn.Module, prefix: str) -> ShardedWeights:
    """FSDP's flat parameters span submodules, and `get_model_state_dict` fails there on a layer's extra state."""
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    as_shards = partial(FullyShardedDataParallel.state_dict_type, model, StateDictType.SHARDED_STATE_DICT)
    with as_shards():
        weights = model.state_dict()
    keys = {uncompiled(key).removeprefix(prefix): key for key in weights if uncompiled(key).startswith(prefix)}
    own = {name: weights[key] for name, key in keys.items()}

    def apply() -> object:
        with as_shards():
            return model.load_state_dict({**weights, **{keys[name]: each for name, each in own.items()}}, strict=False)

    return ShardedWeights(prefix, own, apply)


def reshard(model: nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def shards_in(node: Any, kind: str | None = None, depth: int = 6) -> Iterator[Any]:
    if depth and isinstance(node, dict | list | tuple):
        for each in node.values() if isinstance(node, dict) else node:
            yield from shards_in(each, kind, depth - 1)
    elif is_shard(node, kind):
        yield node


def whole_digests(weights: Mapping[str, Any], dtypes: Mapping[str, torch.dtype | None] | None = None) -> dict[str, str]:
    """The digests that the model would have if it were not sharded. A collective, for one tensor at a time."""
    found: dict[str, str] = {}
    for key, value in weights.items():
        if has_digest(whole := gathered(value)):
            found |= digests({key: whole}, (dtypes or {}).get(key))
    return found


def local_digests(weights: Mapping[str, Any]) -> dict[str, list[str]]:
    """The digests of this rank's shards, for the keys whose shards all have one."""
    parts = {key: local_tensors(value) for key, value in weights.items()}
    parts = {key: own for key, own in parts.items() if all(map(has_digest, own))}
    found = digests({f"{key} {at}": part for key, own in parts.items() for at, part in enumerate(own)})
    return {key: [found[f"{key} {at}"] for at in range(len(own))] for key, own in parts.items()}
