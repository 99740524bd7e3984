"""The weights of a module in training, and the parts of it that a dotted path names."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.compat import builtin_callbacks, lightning_classes
from lightning_ckpt_hooks.distributed.fused import floats
from lightning_ckpt_hooks.messages import did_you_mean, listed


def is_sharded(trainer: Any) -> bool:
    names = "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"
    return isinstance(
        trainer.strategy, tuple(each for name in names for each in lightning_classes(f"strategies.{name}"))
    )


def refuse_sharded(trainer: Any, what: str) -> None:
    if is_sharded(trainer):
        raise ValueError(f"{what} does not work under {type(trainer.strategy).__name__}, which shards the model.")


def validated_weights(trainer: Any) -> dict[str, Any]:
    """The state dict that validation runs on: the average, where `WeightAveraging` keeps one."""
    module = trainer.lightning_module
    for averaging in builtin_callbacks(trainer.callbacks, "WeightAveraging"):
        if averaging._average_model is not None:  # It has no public accessor.
            module = averaging._average_model.module
    weights: dict[str, Any] = module.state_dict()
    return weights


class Fingerprint:
    """Tells whether weights have changed, without a copy of them. Taking one does not wait for the device."""

    def __init__(self, weights: Iterable[Any]) -> None:
        plain = [each for each in weights if type(each) in (torch.Tensor, nn.Parameter)]
        dense = [each for each in plain if each.layout == torch.strided and each.is_floating_point()]
        self._marks: list[torch.Tensor] = []
        with torch.no_grad():
            for each in dense:
                if each.element_size() > 1 and not each.is_meta:
                    wide = torch.promote_types(each.dtype, torch.float32)
                    self._marks += each.sum(dtype=wide), torch.linalg.vector_norm(each, dtype=wide)

    def matches(self, other: "Fingerprint") -> bool:
        return repr(floats(self._marks)) == repr(floats(other._marks))  # As text, NaN equals NaN.


def _inner_name(module: nn.Module) -> str | None:
    """The child that a wrapper holds its module under."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def find_submodule(root: nn.Module, path: str) -> tuple[str, nn.Module]:
    """The prefix of a submodule's keys, and the submodule. The path need not name wrappers."""
    prefix, module = "", root
    for part in path.split("."):
        while (inner := _inner_name(module)) and part != inner:
            prefix, module = f"{prefix}{inner}.", module.get_submodule(inner)
        child = module._modules.get(part)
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
        child = node._modules.get(part)
        node = node if child is None else child
    return ".".join(kept)


def select(root: nn.Module, path: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    """From the state dict of `root`, that of a plain copy of one submodule."""
    prefix, module = find_submodule(root, path)
    # The submodule names the keys, since a LightningModule may leave frozen parts out of its own.
    own = module.state_dict()
    part: Any = OrderedDict((plain_key(module, key), weights.get(prefix + key, value)) for key, value in own.items())
    # Some layers refuse a state dict without their version.
    part._metadata = {plain_key(module, key): value for key, value in getattr(own, "_metadata", {}).items()}
    return part  # type: ignore[no-any-return]
