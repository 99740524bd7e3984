"""All the random state of one process, and its stored form."""

import base64
import json
import random
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_ckpt_hooks.torch_state.attributes import fields_of, own_fields, reachable
from lightning_ckpt_hooks.torch_state.data_libraries import counts_its_epochs
from lightning_ckpt_hooks.torch_state.loader_parts import is_from, parts

_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


class RandomState:
    """The global generators, that of `device`, and those that the `loaders` own, however deep."""

    def __init__(self, device: torch.device, loaders: Iterable[Any] = ()) -> None:
        self._device = device
        self._backend: Any = getattr(torch, device.type, None) if device.type != "cpu" else None
        self._loaders = list(loaders)
        self._seeded = [each for each in parts(*self._loaders) if _is_seeded(each)]
        self._held = HeldGenerators({str(index): each for index, each in enumerate(self._loaders)})

    def get(self) -> dict[str, Any]:
        owned = [(_kind(each), _get(each)) for each in self._seeded]
        return {**self.get_global(), "owned": owned, "held": self._held.get()}

    def get_global(self) -> dict[str, Any]:
        state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
        if hasattr(self._backend, "get_rng_state"):
            state[self._device.type] = self._backend.get_rng_state(self._device)
        return state

    def set_global(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
        on_device = state.get(self._device.type)
        # Setting it, even to what it is, makes cuDNN seed the dropout of recurrent layers anew.
        if on_device is not None and not torch.equal(on_device, self._backend.get_rng_state(self._device)):
            self._backend.set_rng_state(on_device, self._device)

    def set(self, state: dict[str, Any], leave: Collection[int] = ()) -> bool:
        """Restore the state. Returns False if the loaders' generators do not match it, and leaves those unchanged.

        Generators whose id is in `leave` also stay unchanged.
        """
        self.set_global(state)
        self._held.set(state.get("held", {}), leave)
        owned = self._seeded if "held" in state else _listed_before_0_3(self._loaders)
        if [kind for kind, _ in state["owned"]] != [_kind(each) for each in owned]:
            return False
        for generator, (_, own) in zip(owned, state["owned"], strict=True):
            if id(generator) not in leave:
                _set(generator, own)
        return True


def _is_seeded(part: Any) -> bool:
    """Lightning seeds a `DistributedSampler` from the environment."""
    return (isinstance(part, DistributedSampler) and "seed" in fields_of(part)) or counts_its_epochs(part)


def _listed_before_0_3(loaders: list[Any]) -> list[Any]:
    """Files from before 0.3.0 store the loaders' generators by their index in this list."""
    found: dict[int, Any] = {}
    for part in parts(*loaders, most=None):
        fields = () if is_from(part, "litdata") else fields_of(part).values()
        found.update((id(each), each) for each in (*[part] * _is_seeded(part), *filter(is_generator, fields)))
    return list(found.values())


class HeldGenerators:
    """The random generators in the roots and in the objects inside them, by path."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        found = list(reachable(roots, lambda each: not is_from(each, "litdata")))  # litdata saves its own.
        self._holders = {path: each for path, each, is_holder in found if is_holder}
        self._places = {
            f"{path}.{name}": (holder, name)
            for path, holder in self._holders.items()
            for name, value in own_fields(holder).items()
            if is_generator(value)
        }
        self._loose = {path: each for path, each, _ in found if is_generator(each) and path not in self._places}
        """The generators that are held in a container or a closure, not in an attribute."""

    def get(self) -> dict[str, Any]:
        now = {path: fields_of(holder).get(name) for path, (holder, name) in self._places.items()} | self._loose
        return {path: (_kind(each), _get(each), _device_of(each)) for path, each in now.items() if is_generator(each)}

    def set(self, states: Mapping[str, Any], leave: Collection[int] = ()) -> None:
        for path, (kind, state, device) in states.items():
            holder_path, _, name = path.rpartition(".")
            generator = self._loose.get(path)
            if generator is None:
                if (holder := self._holders.get(holder_path)) is None:
                    continue
                if fields_of(holder).get(name) is None:  # A hook at the epoch's start made it, and does not run again.
                    object.__setattr__(holder, name, _new(state, device))
                    self._places[path] = holder, name
                generator = fields_of(holder)[name]
            if id(generator) not in leave and (_kind(generator), _device_of(generator)) == (kind, device):
                _set(generator, state)


def is_hidden_in_cudnn(module: torch.nn.Module) -> bool:
    """Whether the module draws from a state that torch has no way to read."""
    recurrent = (each for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    dropping = (each for each in recurrent if each.training and each.dropout and each.num_layers > 1)
    return any(torch.backends.cudnn.is_acceptable(weight) for each in dropping for weight in each.parameters())


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)


def _device_of(generator: Any) -> str | None:
    return generator.device.type if isinstance(generator, torch.Generator) else None


def _new(state: Any, device: str | None) -> Any:
    if device:
        return torch.Generator(device)
    if isinstance(state, dict):
        (bits,) = (each for each in np.random.BitGenerator.__subclasses__() if each.__name__ == state["bit_generator"])
        return np.random.RandomState(bits()) if "has_gauss" in state else np.random.Generator(bits())
    return random.Random()


def _kind(generator: Any) -> str:
    return next((kind.__module__ for kind in _GENERATORS if isinstance(generator, kind)), "sampler")


def _get(generator: Any) -> Any:
    if isinstance(generator, DistributedSampler):
        return generator.seed
    if counts_its_epochs(generator):
        return generator.epoch
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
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
