"""A small transformer under FSDP2, which learns to reverse a sequence. Kill it at any time, and start it again.

    torchrun --standalone --nproc-per-node=2 examples/sharded.py

It takes GPUs if there are any, and it may go on with another number of ranks. Afterwards:

    ckpt-hooks ls runs/sharded
    ckpt-hooks export runs/sharded model.safetensors
"""

import os

import lightning.pytorch as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, SubmoduleSaver

FOLDER = "runs/sharded"
TOKENS, LENGTH, WIDTH = 10, 8, 64


class Reverser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.encoder = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, TOKENS)

    def configure_model(self):
        for part in self.tokens, self.places, *self.encoder, self.head:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        return self.head(self.encoder(self.tokens(batch) + self.places(torch.arange(LENGTH, device=self.device))))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch).transpose(1, 2), batch.flip(1))
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch).argmax(2) == batch.flip(1)).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


def main():
    L.seed_everything(0)
    sequences, ranks = torch.randint(TOKENS, (2304, LENGTH)), int(os.environ["WORLD_SIZE"])
    on_this_node = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = L.Trainer(
        default_root_dir=FOLDER,
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        devices=on_this_node,
        num_nodes=ranks // on_this_node,
        max_epochs=3,
        log_every_n_steps=10,
        callbacks=[
            IntervalCheckpoint(FOLDER, every_n_train_steps=10, keep_last=2),
            BestCheckpoint(FOLDER, monitor="val_acc", mode="max", save_optimizer=False),
            SubmoduleSaver(FOLDER, submodule="encoder", every_n_epochs=0),
        ],
    )
    train, val = DataLoader(sequences[:1920], 32, shuffle=True), DataLoader(sequences[1920:], 32)
    trainer.fit(Reverser(), train, val, ckpt_path="last")


if __name__ == "__main__":
    main()
