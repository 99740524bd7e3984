"""All the random state of one process, and its stored form."""

import base64
import json
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_ckpt_hooks.torch_state.data_libraries import counts_its_epochs
from lightning_ckpt_hooks.torch_state.loader_parts import is_from, parts

_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


class RandomState:
    """The global generators, that of `device`, and those that the `loaders` and their parts own."""

    def __init__(self, device: torch.device, loaders: Iterable[Any] = ()) -> None:
        self._device = device
        self._backend: Any = getattr(torch, device.type, None) if device.type != "cpu" else None
        found: dict[int, Any] = {}
        for part in parts(*loaders):
            # Lightning seeds a `DistributedSampler` from the environment.
            if isinstance(part, DistributedSampler) or counts_its_epochs(part):
                found[id(part)] = part
            fields = () if is_from(part, "litdata") else getattr(part, "__dict__", {}).values()  # Its state has them.
            found.update((id(each), each) for each in fields if isinstance(each, _GENERATORS))
        self._owned = [each for each in found.values() if not isinstance(each, random.SystemRandom)]

    def get(self) -> dict[str, Any]:
        state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
        if hasattr(self._backend, "get_rng_state"):
            state[self._device.type] = self._backend.get_rng_state(self._device)
        return {**state, "owned": [(_kind(each), _get(each)) for each in self._owned]}

    def set(self, state: dict[str, Any]) -> bool:
        """False if the loaders do not have the generators that the state is for. Those stay as they are."""
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
        on_device = state.get(self._device.type)
        # Setting it, even to what it is, makes cuDNN seed the dropout of recurrent layers anew.
        if on_device is not None and not torch.equal(on_device, self._backend.get_rng_state(self._device)):
            self._backend.set_rng_state(on_device, self._device)
        if [kind for kind, _ in state["owned"]] != [_kind(each) for each in self._owned]:
            return False
        for generator, (_, own) in zip(self._owned, state["owned"], strict=True):
            _set(generator, own)
        return True


def is_hidden_in_cudnn(module: torch.nn.Module) -> bool:
    """Whether the module draws from a state that torch has no way to read."""
    recurrent = (each for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    dropping = (each for each in recurrent if each.training and each.dropout and each.num_layers > 1)
    return any(torch.backends.cudnn.is_acceptable(weight) for each in dropping for weight in each.parameters())


def _kind(generator: Any) -> str:
    return next((kind.__module__ for kind in _GENERATORS if isinstance(generator, kind)), "sampler")


def _get(generator: Any) -> Any:
    if isinstance(generator, DistributedSampler):
        return generator.seed
    if counts_its_epochs(generator):
        return generator.epoch
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, DistributedSampler):
        generator.seed = state
    elif counts_its_epochs(generator):
        generator.epoch = state
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def encode(state: Any) -> str:
    """One string: it passes `weights_only=True`, and costs a snapshot nothing."""

    def array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        data = np.asarray(value)
        return {"array": base64.b64encode(data.tobytes()).decode(), "dtype": data.dtype.str, "torch": data is not value}

    return json.dumps(state, default=array)


def decode(text: str) -> Any:
    def rebuild(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(rebuild, node))
        if not isinstance(node, dict):
            return node
        if "array" not in node:
            return {key: rebuild(value) for key, value in node.items()}
        data = np.frombuffer(base64.b64decode(node["array"]), node["dtype"]).copy()
        return torch.from_numpy(data) if node["torch"] else data

    return rebuild(json.loads(text))
