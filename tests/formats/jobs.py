"""The jobs whose files are stored here. They use public names only, so any release can run them.

To store a release's files: `python -m tests.formats.jobs FOLDER`, with that release first on the path.
All arithmetic is on small binary fractions, so every machine gives the same bits.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import lightning_ckpt_hooks as hooks
from tests.kit import ListLogger, Model, fit, trainer
from tests.ranks import on_ranks


class Exact(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.total = SumMetric()

    def draw(self, batch):
        return batch + torch.randint(8, ()) + np.random.randint(8) + random.randrange(8) + self.weight.detach() // 1 % 4

    def training_step(self, batch, batch_idx):
        slope = self.draw(batch)
        self.total.update(slope.sum())
        self.log("slope", slope.sum(), on_epoch=True)
        self.log("synced", slope.sum(), on_epoch=True, sync_dist=True)
        self.log("total", self.total, on_step=False, on_epoch=True)
        return (self.weight * slope).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.draw(batch).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class SavesInHooks(L.callbacks.Checkpoint):
    """Saves where a stock `ModelCheckpoint` does, and stores no path of its own."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            trainer.save_checkpoint("batch_ending.ckpt")

    def on_validation_end(self, trainer, _):
        if trainer.global_step == 6:
            trainer.save_checkpoint("validation_ending.ckpt")

    def on_train_epoch_end(self, trainer, _):
        if trainer.global_step == 4:
            trainer.save_checkpoint("epoch_ending.ckpt")


def exact_job(*savers, monitors=True, seed=0, ckpt_path=None):
    """On two ranks: three epochs of four steps, with a validation after every second."""
    L.seed_everything(seed, verbose=False)
    model, logger, calls = Exact(), ListLogger(), []
    tracker = hooks.BestStatsTracker(monitor="val", mode="max", also="slope_epoch")
    callbacks = [
        hooks.ExactResume(),
        hooks.LogReducer(),
        hooks.LogPrinter(every_n_train_steps=3),
        *(
            hooks.FunctionHook(lambda t, _, at=at: calls.append([at, t.global_step]), position=at)
            for at in ("before_iter", "after_iter")
        ),
        *[tracker, hooks.EarlyStopper(monitor="slope_epoch", mode="max", patience=9)] * monitors,
    ]
    options = {"max_epochs": 3, "val_check_interval": 2, "log_every_n_steps": 1, "use_distributed_sampler": True}
    made = trainer(*callbacks, *savers, logger=logger, **options)
    torch.manual_seed(seed + made.local_rank)
    made.fit(model, DataLoader(range(16), 2, shuffle=True), DataLoader(range(4), 2), ckpt_path=ckpt_path)
    result = {"weight": model.weight.tolist(), "logs": logger.rows, "calls": calls, "best": tracker.best}
    return json.loads(json.dumps(result))


def shared_folder_job(folder, epochs):
    """Two savers of each kind in one folder, whose files are told apart by their savers' arguments."""
    savers = [
        hooks.IntervalCheckpoint(folder, keep_last=1),
        hooks.IntervalCheckpoint(
            folder, every_n_train_steps=3, train_time_interval="1h", keep_last=1, filename="{step}"
        ),
        hooks.BestCheckpoint(folder, monitor="score", mode="max", filename="best"),
        hooks.BestCheckpoint(folder, monitor="score", mode="max", save_optimizer=False, filename="light-{epoch}"),
        hooks.SubmoduleSaver(folder, submodule="part", keep_last=1, save_final=False),
        hooks.SubmoduleSaver(folder, submodule="part", every_n_epochs=0, monitor="score", mode="max"),
    ]
    fit(*savers, model=Model([1, 2, 3, 0]), max_epochs=epochs, ckpt_path="last")


class Shards(L.LightningModule):
    """Under FSDP2. Its weight counts the steps."""

    def __init__(self):
        super().__init__()
        self.part = torch.nn.Linear(1, 2, bias=False)
        torch.nn.init.zeros_(self.part.weight)

    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return -self.part(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx):
        self.log("score", [1.0, 3.0, 2.0][self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0, momentum=0.5)


def sharded_job(folder, epochs):
    """On two ranks. Returns this rank's shard."""
    savers = hooks.IntervalCheckpoint(folder, keep_last=1), hooks.BestCheckpoint(folder, monitor="score", mode="max")
    model, strategy = Shards(), L.strategies.ModelParallelStrategy(2, 1)
    fit(*savers, hooks.ExactResume(), model=model, val=1, strategy=strategy, max_epochs=epochs, ckpt_path="last")
    return model.state_dict()["part.weight"].to_local().tolist()


def store_sharded(target):
    """The index of a folder holds its path, so this one is the same on every machine."""
    folder = "/tmp/sharded"
    on_ranks(lambda rank: sharded_job(folder, 1))
    shutil.move(folder, target / "sharded")


def store(target):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        phases = target / "phases"
        phases.mkdir(parents=True)
        results = on_ranks(lambda rank: exact_job(SavesInHooks(), hooks.IntervalCheckpoint("a", every_n_train_steps=1)))
        # Only without a monitor is a step saved before its validation.
        on_ranks(lambda rank: exact_job(hooks.IntervalCheckpoint("b", every_n_train_steps=1), monitors=False))
        for path in Path().glob("*.ckpt"):
            shutil.copy(path, phases)
        shutil.copy("a/epoch=1-step=5.ckpt", phases / "between_batches.ckpt")
        shutil.copy("a/epoch=0-step=4.ckpt", phases / "between_epochs.ckpt")
        shutil.copy("b/epoch=1-step=6.ckpt", phases / "validation_due.ckpt")
        (phases / "never_stopped.json").write_text(json.dumps(results) + "\n")
        shared_folder_job("shared", 2)
        shutil.copytree("shared", target / "shared")


if __name__ == "__main__":
    store(stored := Path(sys.argv[1]).absolute())
    store_sharded(stored)
