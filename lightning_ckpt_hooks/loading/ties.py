"""The weights that a module has under several names."""

from collections import defaultdict
from itertools import chain

import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.submodules import plain_key


def tied_keys(module: nn.Module) -> list[list[str]]:
    """Each list has the plain keys of one tensor."""
    keys = defaultdict(list)
    for name, tensor in chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    ):
        keys[_identity(tensor)].append(plain_key(module, name))
    return [each for each in keys.values() if len(each) > 1]


def _identity(tensor: torch.Tensor) -> object:
    """Two parameters are also tied where one was given the other's `data`."""
    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)
