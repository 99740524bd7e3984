"""The training script of a draw. Each launch adds what it sees to the files of its folder."""

import hashlib
import json
import random
import warnings

import lightning.pytorch as L
import numpy as np
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric, MetricTracker

import lightning_ckpt_hooks as hooks
from tests.campaign.loaders import KEEP_A_STATE
from tests.kit import ListLogger


def digest(node):
    def plain(value):
        value = value.to_local() if hasattr(value, "to_local") else value
        return value.detach().double().tolist() if torch.is_tensor(value) else repr(value)

    return hashlib.sha1(json.dumps(node, default=plain).encode()).hexdigest()[:12]


def note(path, *record):
    with open(path, "a") as stream:
        stream.write(json.dumps(record) + "\n")


def points(count):
    return torch.arange(2.0 * count).reshape(count, 2).sin()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] + random.random() for index in torch.randperm(len(self.samples)).tolist())


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


class Net(L.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.automatic_optimization = draw, not draw.manual
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Dropout(0.2), nn.BatchNorm1d(2))
        self.head = nn.Linear(4, 1)
        self.head.bias.requires_grad_(draw.seed % 3 > 0)
        self.train_mean, self.val_mean = MeanMetric(), MeanMetric()

    def configure_model(self):
        if self.draw.sharded:
            from torch.distributed.fsdp import fully_shard

            for part in self.body[0], self.body[3], self.head:
                fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def forward(self, batch):
        hidden = self.body[:3](batch.to(self.dtype))
        return self.head(self.body[3](hidden.view(-1, 2, 2)).flatten(1)).squeeze(1)

    def train_dataloader(self):
        draw = self.draw
        samples = points(draw.samples) + self.current_epoch / 10
        own = samples[self.global_rank :: draw.ranks][: draw.samples // draw.ranks]
        if draw.data in KEEP_A_STATE:
            return KEEP_A_STATE[draw.data](self, own)
        return {
            "shuffled": lambda: DataLoader(samples, 2, shuffle=True),
            "in order": lambda: DataLoader(samples, 2),
            "workers": lambda: DataLoader(samples, 2, shuffle=True, num_workers=1, persistent_workers=True),
            "weighted": lambda: DataLoader(samples, 2, sampler=WeightedRandomSampler(samples[:, 0] + 2, len(samples))),
            "stream": lambda: DataLoader(Stream(own), 2),
            "sized stream": lambda: DataLoader(SizedStream(own), 2),
            "stateful": lambda: StatefulDataLoader(samples, batch_size=2, shuffle=True),
            "two loaders": lambda: [DataLoader(each, 2, shuffle=True) for each in (samples, samples[: 3 * draw.ranks])],
        }[draw.data]()

    def val_dataloader(self):
        own = DistributedSampler(range(7), self.draw.ranks, self.global_rank, shuffle=False)
        return DataLoader(points(7), 2, sampler=own if self.draw.data in KEEP_A_STATE else None)

    def training_step(self, batch, batch_idx):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        loss = (self(batch) - batch[:, 0] - np.random.rand() / 10).float().square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=self.draw.sync_dist, prog_bar=True, batch_size=len(batch))
        self.train_mean.update(loss.detach())
        self.log("train_object", self.train_mean, on_step=False, on_epoch=True)
        if self.draw.manual:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()
        return loss.detach() if self.draw.manual else loss

    def validation_step(self, batch, batch_idx):
        errors = (self(batch) - batch[:, 0]).float().square()
        self.log("val", errors.mean(), sync_dist=self.draw.sync_dist, prog_bar=True)
        self.val_mean.update(errors)
        self.log("val_object", self.val_mean)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": ["step", "epoch"][self.draw.seed % 2]}]


class SavesItsPlace:
    def __init__(self, draw):
        super().__init__(draw)
        self.done = self.time = 0

    def training_step(self, batch, batch_idx):
        self.done += 1
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.done = 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["place"] = self.done, self.time

    def on_load_checkpoint(self, checkpoint):
        self.done, self.time = checkpoint["place"]


class Remembers:
    def __init__(self, draw):
        super().__init__(draw)
        # A sync in `on_train_epoch_end` would cross the one that rank 0's progress bar starts, with us or without.
        self.tracker = MetricTracker(MeanMetric(sync_on_compute=False), maximize=True)
        self.register_buffer("bank", torch.zeros(3), persistent=False)

    def on_train_epoch_start(self):
        self.tracker.increment()

    def training_step(self, batch, batch_idx):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        self.bank[self.global_step % 3] = batch.mean()
        self.tracker.update(batch.mean())
        return super().training_step(batch + self.bank.mean(), batch_idx)

    def on_train_epoch_end(self):
        self.log("tracked", self.tracker.compute_all().float().sum())


def module_of(draw):
    mixins = [SavesItsPlace] * (draw.data in ("restores itself", "environment")) + [Remembers] * draw.remembers
    return type("Net", (*mixins, Net), {})(draw)


class Swaps(L.Callback):
    """Validates other weights than it trains."""

    def on_validation_start(self, trainer, module):
        module.head.weight.data.neg_()

    on_validation_end = on_validation_start


class Witness(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        state = list(module.parameters()), trainer.optimizers[0].state_dict(), batch
        note(f"state-{trainer.global_rank}", trainer.current_epoch, batch_idx, trainer.global_step, digest(state))


class FileLogger(ListLogger):
    def log_metrics(self, metrics, step=None):
        if L.utilities.rank_zero_only.rank == 0:
            for name, value in metrics.items():
                note("logged", step, name, value)


def our_callback(name, arguments):
    if name == "PeriodicEvaluation":
        return hooks.PeriodicEvaluation(lambda module: module(points(3)).sum(), **arguments)
    saves = name in ("IntervalCheckpoint", "BestCheckpoint", "SubmoduleSaver")
    return getattr(hooks, name)(*["ckpts"] * saves, **arguments)


def stock_callback(name, arguments):
    return getattr(stock, name)(*["stock"] * name.endswith("Checkpoint"), **arguments)


def train(draw, *more_callbacks):
    """Starts or goes on, in the current folder."""
    L.seed_everything(draw.seed, workers=True, verbose=False)
    model = module_of(draw)
    ours = {name: our_callback(name, arguments) for name, arguments in draw.ours.items()}
    callbacks = [*ours.values(), *(stock_callback(*each) for each in draw.stock.items())]
    random.Random(draw.seed).shuffle(callbacks)
    bars = {"tqdm": [stock.TQDMProgressBar], "rich": [stock.RichProgressBar], "none": []}[draw.bar]
    loggers = {"tensorboard": [TensorBoardLogger], "csv": [CSVLogger], "none": []}[draw.logger]
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=ModelParallelStrategy(draw.ranks, 1) if draw.sharded else "ddp" if draw.ranks > 1 else "auto",
        devices=draw.ranks,
        callbacks=[Witness(), *[Swaps()] * draw.swaps, *callbacks, *(each() for each in bars), *more_callbacks],
        enable_progress_bar=bool(bars),
        logger=[FileLogger(), *(each("logs") for each in loggers)],
        use_distributed_sampler=draw.data not in KEEP_A_STATE,
        **draw.options,
    )
    torch.manual_seed(draw.seed + trainer.local_rank)
    warnings.showwarning = lambda message, *_: note("warnings", str(message))
    try:
        trainer.fit(model, ckpt_path="last")
    except SystemExit:
        note("signalled", trainer.global_step)
        raise
    best, tracker = ours.get("BestCheckpoint"), ours.get("BestStatsTracker")
    return {
        "step": trainer.global_step,
        "best score": best and best.best_model_score is not None and best.best_model_score.item(),
        "tracked": tracker and (tracker.best, tracker.latest),
    }
