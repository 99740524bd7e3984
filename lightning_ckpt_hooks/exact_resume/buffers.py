"""What the parts that keep buffers share: their size, and setting one so that its views stay views."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_ckpt_hooks.torch_state.digests import has_plain_memory, is_dense


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def can_be_kept(value: Tensor | None) -> bool:
    return value is not None and (has_plain_memory(value) or is_sparse(value))


def made_buffers(root: nn.Module) -> dict[str, Tensor]:
    """All but the lazy ones that have no values yet."""
    return {name: each for name, each in root.named_buffers() if not nn.parameter.is_lazy(each)}


def size_of(tensors: Iterable[Tensor]) -> int:
    """In bytes, roughly for sparse ones."""
    return sum(
        each._nnz() * (each.element_size() + 8 * each.dim()) if is_sparse(each) else each.numel() * each.element_size()
        for each in tensors
    )


def set_buffer(module: nn.Module, name: str, value: Tensor, device: torch.device) -> None:
    """Copy in place if possible. A lazily filled buffer may have another shape, or not exist yet."""
    old = dict(module._buffers).get(name)  # TorchScript's is no dict.
    if old is not None and _fits(value, old):
        old.detach()[_unexpanded(old)].copy_(value[_unexpanded(old)])
    else:
        is_persistent = name in module._buffers and name not in module._non_persistent_buffers_set
        module.register_buffer(name, value.to(device if old is None else old.device, copy=True), is_persistent)


def _fits(value: Tensor, old: Tensor) -> bool:
    if nn.parameter.is_lazy(old) or not (is_dense(old) and is_dense(value)):
        return False
    if (old.shape, old.dtype) != (value.shape, value.dtype) or old.is_inference():
        return False
    return 0 not in old.stride() or torch.equal(value[_unexpanded(old)].expand_as(value), value)


def _unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(slice(None if stride else 1) for stride in tensor.stride())
