"""Other ways to save, each as its own documentation has it."""

from contextlib import ExitStack
from importlib.util import find_spec

import lightning.pytorch as L
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO


def state_of(trainer):
    return {"model": trainer.lightning_module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}


class TorchAsyncSave(L.Callback):
    def __init__(self, folder, every):
        self.folder, self.every, self.future = folder, every, None

    def on_train_batch_start(self, trainer, *args):
        """A wait for the save before is not counted."""
        if (trainer.global_step + 1) % self.every == 0:
            self.on_train_end()

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step % self.every == 0:
            self.save(trainer, f"{self.folder}/{trainer.global_step}")

    def save(self, trainer, path):
        self.future = dcp.async_save(state_of(trainer), checkpoint_id=path)

    def on_train_end(self, *args):
        if self.future:
            self.future.result()


class TorchCheckpointing(TorchAsyncSave):
    """It stages everything beside the next forward pass, and the optimizer's step takes its lock."""

    def on_train_start(self, *args):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager, self.lock = CheckpointManager.Config(storage_config=storage).build(), ExitStack()

    def on_before_optimizer_step(self, *args):
        self.lock.enter_context(self.manager.lock())

    def on_train_batch_end(self, trainer, *args):
        self.lock.close()
        if trainer.global_step == 1:
            self.manager.prewarm_staging(state_of(trainer))
        super().on_train_batch_end(trainer)

    def save(self, trainer, path):
        self.future = self.manager.save(path, state_of(trainer))

    def teardown(self, *args, **kwargs):
        self.manager.close()


PEERS = {
    "torch_checkpointing": lambda folder, every: ([TorchCheckpointing(folder, every)], None),
    "dcp.async_save": lambda folder, every: ([TorchAsyncSave(folder, every)], None),
    "AsyncCheckpointIO": lambda folder, every: (
        [ModelCheckpoint(folder, every_n_train_steps=every)],
        [AsyncCheckpointIO()],
    ),
    "Lightning default": lambda folder, every: ([ModelCheckpoint(folder, every_n_train_steps=every)], None),
}
"""For a folder and an interval, each gives callbacks and plugins."""

if not find_spec("torch_checkpointing"):
    print("torch_checkpointing is not installed, so it is left out.")
    del PEERS["torch_checkpointing"]
