"""The part of a module that a dotted path names, and its keys without wrappers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from lightning_ckpt_hooks.messages import did_you_mean, listed

T = TypeVar("T")
_WRAPPED = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
"""The children of the wrappers for `torch.compile`, FSDP and activation checkpointing."""


def _inner_name(module: nn.Module) -> str | None:
    """The child that a wrapper holds its module under."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return next((name for name in _WRAPPED if name in module._modules), None)


def _child(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules[name] if name in module._modules else None  # noqa: SIM401 TorchScript's has no `get`.


def unwrapped(module: nn.Module) -> nn.Module:
    return unwrapped(module.get_submodule(inner)) if (inner := _inner_name(module)) else module


def find_submodule(root: nn.Module, path: str) -> tuple[str, nn.Module]:
    """The prefix of a submodule's keys, and the submodule. The path need not name wrappers."""
    prefix, module = "", root
    for part in path.split("."):
        while (inner := _inner_name(module)) and part != inner:
            prefix, module = f"{prefix}{inner}.", module.get_submodule(inner)
        child = _child(module, part)
        if child is None:
            children = [name for name, each in module._modules.items() if each is not None]
            where = repr(prefix.rstrip(".")) if prefix else type(root).__name__
            raise ValueError(
                f"There is no submodule {path!r}: {where} has no child {part!r}. "
                f"Its children: {listed(children)}.{did_you_mean(part, children)}"
            )
        prefix, module = f"{prefix}{part}.", child
    return prefix, module


def plain_key(module: nn.Module, key: str) -> str:
    """A key of `module`'s state dict, as a copy without DDP and `torch.compile` wrappers has it."""
    kept, node = [], module
    for part in key.split("."):
        if part != _inner_name(node):
            kept.append(part)
        child = _child(node, part)
        node = node if child is None else child
    return ".".join(kept)


def wrapped_key(module: nn.Module, key: str) -> str:
    """The inverse of `plain_key`, also for a key that the module does not have."""
    parts, node = [], module
    for part in key.split("."):
        while node is not None and (inner := _inner_name(node)):
            parts.append(inner)
            node = node.get_submodule(inner)
        parts.append(part)
        node = None if node is None else _child(node, part)  # type: ignore[assignment]
    return ".".join(parts)


def select(root: nn.Module, path: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    """From the state dict of `root`, that of a plain copy of one submodule."""
    prefix, module = find_submodule(root, path)
    # The submodule names the keys, since a LightningModule may leave frozen parts out of its own.
    own = module.state_dict()
    part: Any = OrderedDict((plain_key(module, key), weights.get(prefix + key, value)) for key, value in own.items())
    # Some layers refuse a state dict without their version.
    part._metadata = {plain_key(module, key): value for key, value in getattr(own, "_metadata", {}).items()}
    return part  # type: ignore[no-any-return]


def modules_where(root: nn.Module, test: Callable[[nn.Module], object]) -> dict[str, nn.Module]:
    """Some of `named_modules`, in a third of its time. Each save looks for a few among what may be thousands."""
    found, seen = {"": root} if test(root) else {}, {id(root), id(None)}

    def visit(prefix: str, children: dict[str, Any]) -> None:
        for name, child in children.items():
            if id(child) not in seen:
                seen.add(id(child))
                if test(child):
                    found[prefix + name] = child
                if child._modules:
                    visit(f"{prefix}{name}.", child._modules)

    visit("", root._modules)
    return found


def uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def by_uncompiled_name(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Names that are the same whether or not a submodule is compiled."""
    return {uncompiled(name): each for name, each in named}


@contextmanager
def ignoring_compile(module: nn.Module) -> Iterator[None]:
    """In the block, the module loads a state dict in which other submodules were compiled."""

    def rename(_module: nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = [each for each in weights if each.startswith(prefix)]
        if not any("_orig_mod" in name for name in (*keys, *dict(module.named_modules()))):
            return
        own_keys = {uncompiled(key): key for key in module.state_dict(prefix=prefix)}
        for key in keys:
            if (own := own_keys.get(uncompiled(key), key)) not in weights:
                weights[own] = weights.pop(key)

    with module.register_load_state_dict_pre_hook(rename):
        yield
