"""Find the tensors that a module has swapped with its own copy of them, as some EMA implementations do."""

from lightning.pytorch import Trainer
from torch import nn

from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint, Mark

Fingerprints = tuple[Fingerprint, Fingerprint]
"""Of a module's parameters and its buffers."""


def trained_names(trainer: Trainer) -> set[str]:
    """Ask before the validation's hooks, which may clear gradients and switch `requires_grad`."""
    stepped = {id(each) for optimizer in trainer.optimizers for each in getattr(optimizer, "state", ())}
    named = trainer.lightning_module.named_parameters()
    return {name for name, each in named if each.grad is not None or id(each) in stepped}


def exchanged_keys(module: nn.Module, before: Fingerprints, now: Fingerprints, trained: set[str]) -> dict[str, str]:
    """For each key of the copy, the key that it has traded with."""
    old, new = _by_name(module, before), _by_name(module, now)
    changes = {name: (old.get(name, ()), mark) for name, mark in new.items() if old.get(name) != mark}
    by_change = {change: name for name, change in changes.items()}
    partners = {name: by_change[is_, was] for name, (was, is_) in changes.items() if (is_, was) in by_change}
    trained = trained or {name for name, each in module.named_parameters() if each.requires_grad}
    copies = {_prefix(name, other) for name, other in partners.items() if other in trained and name not in trained}
    return {name: other for name, other in partners.items() if name.startswith(tuple(copies))}


def _by_name(module: nn.Module, fingerprints: Fingerprints) -> dict[str, Mark]:
    parameters, buffers = ([name for name, _ in each] for each in (module.named_parameters(), module.named_buffers()))
    return fingerprints[0].by_name(parameters) | fingerprints[1].by_name(buffers)


def _prefix(name: str, other: str) -> str:
    """`name` without the parts at its end that `other` has too."""
    own, theirs = name.split("."), other.split(".")
    while len(own) > 1 and theirs and own[-1] == theirs.pop():
        own.pop()
    return name if len(own) == name.count(".") + 1 else ".".join(own) + "."
