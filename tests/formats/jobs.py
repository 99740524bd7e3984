"""The jobs whose files are stored here. They use public names only, so any release can run them.

To store a release's files: `python -m tests.formats.jobs store_folders FOLDER`, with that release first on the path.
The folder `1` is from 0.1.0, and the others are named for their release.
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
from torch.utils.data import DataLoader, IterableDataset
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


class Noisy(Model):
    """Its weight tells which samples and random numbers it has had."""

    def training_step(self, batch, batch_idx):
        return -self.count * (batch.sum() * (batch_idx + 1) + torch.randint(8, ()))


class Shuffles(IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(8).tolist())


def plain_job(folder, steps, *, exact=True, save_frozen=True, seed=0):
    """Epochs of four steps, from a shuffled loader and a stream. Returns the weight."""
    L.seed_everything(0, verbose=False)
    model = Noisy([1, 3, 2])
    model.on_before_batch_transfer = lambda batch, _: torch.cat(list(batch))
    savers = [
        hooks.IntervalCheckpoint(folder, every_n_train_steps=3, keep_last=1, save_frozen=save_frozen),
        hooks.BestCheckpoint(folder, monitor="score", mode="max", save_frozen=save_frozen),
    ]
    loaders = [DataLoader(range(8), 2, shuffle=True), DataLoader(Shuffles(), 2)]
    torch.manual_seed(seed)
    val = DataLoader([[0]])
    fit(*savers, *[hooks.ExactResume()] * exact, model=model, train=loaders, val=val, max_steps=steps, ckpt_path="last")
    return model.count.item()


class KeepsCallbacks(Model):
    """As neuralforecast's models do."""

    def __init__(self, callbacks):
        super().__init__([1, 3, 2, 0])
        self.save_hyperparameters(logger=False)


def kept_callbacks():
    monitor = {"monitor": "score", "mode": "max"}
    return [
        hooks.IntervalCheckpoint("ckpts", every_n_train_steps=4, train_time_interval="1h", keep_last=1),
        hooks.BestCheckpoint("ckpts", **monitor, min_delta=0.5, save_optimizer=False, filename="best"),
        hooks.SubmoduleSaver("ckpts", submodule="part", every_n_epochs=0, format="safetensors"),
        hooks.EarlyStopper(**monitor, patience=7, baseline=0.5),
        hooks.BestStatsTracker(**monitor, also="score"),
        hooks.FunctionHook(zero, position="after_iter", every=2),
        hooks.PeriodicEvaluation(zero, name="probe", after_epochs=2),
        hooks.LogPrinter(every_n_train_steps=9),
        hooks.ExactResume(replay=True),
        hooks.LogReducer(),
        hooks.SamplerEpochSetter(),
        L.callbacks.EarlyStopping(**monitor, patience=7),
    ]


def zero(*_):
    return 0


def store_kept_callbacks(target):
    model = KeepsCallbacks(kept_callbacks())
    fit(*model.hparams.callbacks, model=model, max_epochs=2)
    shutil.copytree("ckpts", target / "kept-callbacks")


def store_folders(target):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, options in ("plain", {}), ("savers-only", {"exact": False}), ("slim", {"save_frozen": False}):
            plain_job(name, 6, **options)
            shutil.copytree(name, target / name)
        store_kept_callbacks(target)
        store_sharded(target)


if __name__ == "__main__":
    from tests.formats import jobs  # What is pickled must not name `__main__`.

    getattr(jobs, sys.argv[1])(Path(sys.argv[2]).absolute())
