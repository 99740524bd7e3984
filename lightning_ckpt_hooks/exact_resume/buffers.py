"""What the parts that keep buffers share: their size, which are views, and setting one so that those stay views."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_ckpt_hooks.torch_state.digests import has_digest, is_dense


def size_of(tensors: Iterable[Tensor]) -> int:
    """In bytes, roughly for sparse ones."""
    return sum(
        each.nbytes if each.layout == torch.strided else each._nnz() * (each.element_size() + 8 * each.dim())
        for each in tensors
    )


def views_among(buffers: Mapping[str, Tensor], root: nn.Module) -> set[str]:
    """Those that are expanded, or share their memory with another parameter or buffer."""
    if not buffers:
        return set()
    tensors = (each for module in root.modules() for each in (*module._parameters.values(), *module._buffers.values()))
    holders = Counter(each.untyped_storage()._cdata for each in tensors if each is not None and has_digest(each))
    return {key for key, each in buffers.items() if holders[each.untyped_storage()._cdata] > 1 or 0 in each.stride()}


def set_buffer(module: nn.Module, name: str, value: Tensor, device: torch.device) -> None:
    """Copy in place if possible. A lazily filled buffer may have another shape, or not exist yet."""
    old = dict(module._buffers).get(name)  # TorchScript's is no dict.
    if old is not None and _fits(value, old):
        unexpanded = tuple(slice(None if stride else 1) for stride in old.stride())
        old.detach()[unexpanded].copy_(value[unexpanded])
    else:
        is_persistent = name in module._buffers and name not in module._non_persistent_buffers_set
        module.register_buffer(name, value.to(device if old is None else old.device, copy=True), is_persistent)


def _fits(value: Tensor, old: Tensor) -> bool:
    if nn.parameter.is_lazy(old) or not (is_dense(old) and is_dense(value)):
        return False
    return (old.shape, old.dtype) == (value.shape, value.dtype) and not old.is_inference()
