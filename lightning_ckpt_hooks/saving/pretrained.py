"""Export a submodule through its own `save_pretrained`, with the weights of a snapshot.

That method is called on a stand-in. It would otherwise read weights that training is changing, write to the config
that training uses, or gather shards on one rank alone.
"""

import copy
import os
import tempfile
from collections import OrderedDict
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.durable import sync
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.subfolders import copy_files
from lightning_ckpt_hooks.formats import footer
from lightning_ckpt_hooks.formats.integrity import unwatched
from lightning_ckpt_hooks.formats.left_out import note_in
from lightning_ckpt_hooks.formats.shards import Checksums
from lightning_ckpt_hooks.formats.state_dicts import with_values
from lightning_ckpt_hooks.torch_state.submodules import unwrapped


def require_save_pretrained(module: nn.Module, path: str, *, with_frozen: bool, is_sharded: bool) -> None:
    module = unwrapped(module)
    if not callable(getattr(module, "save_pretrained", None)):
        able = [f"{path}.{name}" for name, each in module.named_modules() if hasattr(type(each), "save_pretrained")]
        raise ValueError(
            f'`format="pretrained"` needs a `save_pretrained` method, and {path!r} is a {type(module).__name__}, which '
            + (f"has none. Did you mean {able[0]!r}?" if able else 'has none. Use "safetensors" or "pt".')
        )
    if not with_frozen and (is_sharded or not hasattr(module, "peft_config")):
        raise ValueError(
            f'`format="pretrained"` leaves it to `save_pretrained` what the folder of {path!r} holds. Remove '
            "`save_frozen=False`, which serves only a peft model that is not sharded."
        )


class StandIn:
    """Make it on the training thread. Any thread may then `save`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = _skeleton(module, {})

    def save(self, weights: dict[str, Any], folder: Store) -> Checksums:
        self._take(weights)
        with ExitStack() as stack:
            is_local = isinstance(folder, LocalStore)
            written = LocalStore(folder.url if is_local else stack.enter_context(tempfile.TemporaryDirectory()))
            self._module.save_pretrained(written.url)
            checksums = {name: _synced(written.path(name)) for name in written.files()}
            if not checksums or len(checksums) < sum(len(names) for *_, names in os.walk(written.url)):
                raise ValueError("`save_pretrained` must write files, and none more than one folder deep")
            if not is_local:
                copy_files(written, checksums, folder)
        return checksums

    def _take(self, weights: dict[str, Any]) -> None:
        root, parameters = self._module, dict[int, nn.Parameter]()
        live = dict(root.named_parameters(remove_duplicate=False))
        weights = with_values(weights, {**{key: live[key].detach() for key in note_in(weights)}, **weights})
        for key, value in weights.items():
            path, _, name = key.rpartition(".")
            with suppress(AttributeError):  # A hook has named the key.
                owner = root.get_submodule(path)
                if isinstance(owner, torch.jit.ScriptModule):
                    continue
                if name in owner._buffers:
                    owner._buffers[name] = value
                elif name in owner._parameters or torch.is_tensor(vars(owner).pop(name, None)):  # FSDP keeps views.
                    own = nn.Parameter(value, key in live and live[key].requires_grad)
                    owner._parameters[name] = parameters.setdefault(id(live.get(key, value)), own)
        vars(root)["state_dict"] = lambda *args, **kwargs: copy.copy(weights)  # transformers empties what it gets.


def _skeleton(module: nn.Module, memo: dict[int, Any]) -> Any:
    """A copy of the module tree, without wrappers and hooks, that shares all else but its configs."""
    module = unwrapped(module)
    if isinstance(module, torch.jit.ScriptModule):  # Its fields are native, and only the state dict has its weights.
        return module
    if id(module) not in memo:
        kind = type(module)
        is_fully_sharded = kind.__bases__[0].__name__ == "FSDPModule"  # FSDP2 makes a subclass for each module.
        own: nn.Module = object.__new__(kind.__bases__[1] if is_fully_sharded else kind)
        memo[id(module)] = own
        for name, value in vars(module).items():
            if name.endswith("_hooks"):
                value = OrderedDict()
            elif name.endswith("config") and not isinstance(value, nn.Module):
                value = copy.deepcopy(value, memo)
            elif name == "_modules":
                value = {key: each if each is None else _skeleton(each, memo) for key, each in value.items()}
            elif name in ("_parameters", "_buffers"):
                value = {key: each for key, each in value.items() if key != "_flat_param"}
            vars(own)[name] = value
        own.training = False  # peft runs a prompt encoder, whose dropout would draw from training's generator.
    return memo[id(module)]


def _synced(path: str) -> list[int]:
    """Its size and checksum."""
    with open(path, "r+b") as stream:
        sync(stream.fileno())
        size = stream.seek(0, os.SEEK_END)
        return [size, footer.checksum(stream, size, unwatched)]
