"""What tells one fit of a job from another: its module, its hyperparameters and the data that it is handed."""

import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.finders import tuned_names
from lightning_ckpt_hooks.bridge.loaders import Loaders
from lightning_ckpt_hooks.relaunch.hyperparameters import Values, described, differences, sample_of
from lightning_ckpt_hooks.torch_state.attributes import reachable


class Identity(NamedTuple):
    """The fields are stored, in a launch's notes."""

    module: str
    hyperparameters: Values
    data: int

    @classmethod
    def of(cls, trainer: Trainer) -> "Identity":
        return cls(type(trainer.lightning_module).__qualname__, _hyperparameters(trainer), _data_digest(trainer))

    def changes_since(self, hyperparameters: Values, trainer: Trainer) -> list[str]:
        changes = differences(hyperparameters, self.hyperparameters)
        return [text for name, text in changes.items() if name not in tuned_names(trainer)]

    def is_in(self, notes: dict[str, Any], trainer: Trainer) -> bool:
        is_alike = (notes.get("module"), notes.get("data")) == (self.module, self.data)
        return is_alike and not self.changes_since(notes["hyperparameters"], trainer)


def _hyperparameters(trainer: Trainer) -> Values:
    """A name that the module and the datamodule share is given as the datamodule's once more."""
    lengths = trainer.max_epochs, trainer.max_steps
    own = described(trainer.lightning_module.hparams, lengths)
    of_data = described(getattr(trainer.datamodule, "hparams", {}), lengths)  # type: ignore[attr-defined]
    return own | {f"the datamodule's {name}" if name in own else name: text for name, text in of_data.items()}


def _data_digest(trainer: Trainer) -> int:
    """Of the arrays and index lists that the loaders or the datamodule hold before `setup`."""
    source, samples = Loaders(trainer).given, list[Any]()
    for _, each, _ in reachable({"": source}, lambda thing: not issubclass(type(thing), torch.nn.Module)):
        with suppress(Exception):  # It may be sparse, or have no values.
            if type(each) in (list, range) and type(each[0]) is int:
                samples.append((len(each), each[:: len(each) // 64 + 1]))
            elif type(each) is torch.Tensor or (issubclass(type(each), np.ndarray) and each.dtype.kind in "biuf"):
                samples.append((tuple(each.shape), sample_of(each)))
    return zlib.crc32(repr(samples).encode())
