import ctypes
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.base import Hook
from lightning_ckpt_hooks.bridge.loaders import has_persistent_workers, parts
from lightning_ckpt_hooks.bridge.run import Run
from lightning_ckpt_hooks.messages import warn


class SamplerEpochSetter(Hook):
    """Call `set_epoch` on every sampler, dataset and loader that has it, before its iterator starts.

    >>> setter = SamplerEpochSetter()
    """

    def _join(self, run: Run) -> None:
        self._warned = False
        self._iterator_epoch: int | None = None
        run.loaders.before_train.append(self._before_train)
        run.loaders.before_validation.append(self._before_validation)

    def _before_train(self, loaders: list[Any]) -> None:
        assert self._run is not None
        self._iterator_epoch = self._run.loaders.next_epoch
        self._set(loaders, self._iterator_epoch)

    def _before_validation(self, loaders: list[Any]) -> None:
        assert self._run is not None
        self._set(loaders, self._run.trainer.current_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `estimated_stepping_batches` and the Tuner make the first iterator before the epoch is known.
        assert self._run is not None
        loaders = self._run.loaders
        if (self._iterator_epoch or 0) != loaders.next_epoch:
            self._before_train(loaders.train)
            loaders.remake_train_iterator()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run is not None
        if self._iterator_epoch != trainer.current_epoch:
            self._set(self._run.loaders.train, trainer.current_epoch)

    def _set(self, loaders: list[Any], epoch: int) -> None:
        assert self._run is not None
        for part in parts(*loaders):
            if _takes_epoch(part):
                part.set_epoch(epoch)
            if has_persistent_workers(part) and not self._warned and self._run.ranks.is_global_zero:
                blind = [each for each in parts(part.dataset) if _takes_epoch(each) and not _shares_memory(each)]
                if blind:
                    self._warned = True
                    warn(
                        f"{type(blind[0]).__name__}.set_epoch does not reach persistent workers, which keep their "
                        "first copy of the dataset. Pass `persistent_workers=False`, or share the epoch's memory."
                    )


def _takes_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))


def _shares_memory(dataset: Any) -> bool:
    fields = (value for name, value in getattr(dataset, "__dict__", {}).items() if "epoch" in name)
    shared = SynchronizedBase, ctypes._SimpleCData
    return any(each.is_shared() if torch.is_tensor(each) else isinstance(each, shared) for each in fields)
