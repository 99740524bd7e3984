"""Projects drawn at random, on two ranks: what finishes without our callbacks finishes with each, unchanged."""

import os
import random
from dataclasses import dataclass

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import lightning_ckpt_hooks as hooks
from tests.kit import EVERY_CASE
from tests.ranks import on_ranks

SEEDS = range(int(os.environ.get("PROJECTS", 6)))
READ_IN = (
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_save_checkpoint",
    "on_train_end",
)
VALUES = "batch", "mean", "both", "epoch_end", "val", "val_both", "val_end"


@dataclass
class Project:
    """The defaults are Lightning's, with one training value that is synced for the epoch."""

    bar: str = "default"
    logger: str = "default"
    sanity_steps: int = 2
    synced: tuple = ("both",)
    on_bar: tuple = ()
    objects: bool = False
    late_update: bool = False
    checkpointing: str = "default"
    early_stopping: bool = False
    val_loaders: int = 1
    val_check_interval: float = 1.0
    readers: tuple = ()
    saves_by_hand: bool = False
    reads_early: bool = False

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)

        def some(choices):
            return tuple(each for each in choices if rng.random() < 0.5)

        return cls(
            bar=["tqdm", "rich", "none"][seed % 3],
            logger=rng.choice(["default", "csv", "none"]),
            sanity_steps=rng.choice([0, 2]),
            synced=[some(VALUES), VALUES, some(VALUES), ()][seed % 4],
            on_bar=some(VALUES),
            objects=rng.random() < 0.5,
            checkpointing=rng.choice(["default", "none", "monitor", "steps"]),
            early_stopping=rng.random() < 0.5,
            val_loaders=rng.choice([1, 2]),
            val_check_interval=rng.choice([1.0, 0.5]),
            readers=tuple((hook, rng.choice([0, 1, None])) for hook in some(READ_IN)),
        )

    def callbacks(self):
        bars = {"tqdm": [stock.TQDMProgressBar], "rich": [stock.RichProgressBar]}
        made = [kind() for kind in bars.get(self.bar, [])]
        if self.checkpointing == "monitor":
            made.append(stock.ModelCheckpoint(monitor="size", save_last=True))
        if self.checkpointing == "steps":
            made.append(stock.ModelCheckpoint(every_n_train_steps=3))
        if self.early_stopping:
            made.append(stock.EarlyStopping("size", min_delta=9, patience=1))
        return made + [Reader(hook, rank) for hook, rank in self.readers]

    def fit(self, folder, ours, *, ours_first=False):
        torch.manual_seed(0)
        model, own = Net(self), self.callbacks()
        made = L.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=2,
            max_epochs=2,
            default_root_dir=folder,
            callbacks=ours + own if ours_first else own + ours,
            enable_progress_bar=self.bar != "none",
            enable_checkpointing=self.checkpointing != "none" or any(isinstance(e, stock.Checkpoint) for e in ours),
            logger={"default": True, "csv": CSVLogger(folder), "none": False}[self.logger],
            log_every_n_steps=2,
            num_sanity_val_steps=self.sanity_steps,
            val_check_interval=self.val_check_interval,
        )
        points = torch.arange(32.0).reshape(16, 2) / 16
        validation = [DataLoader(points[:8], 2) for _ in range(self.val_loaders)]
        made.fit(model, DataLoader(points, 2, shuffle=True), validation)
        synced = {name: value.item() for name, value in made.callback_metrics.items() if "object" in name}
        return made.global_step, [each.tolist() for each in model.parameters()], synced


class Reader(L.Callback):
    """Reads `callback_metrics` in one hook, on one rank or on all, in the sanity check too."""

    def __init__(self, hook, rank):
        setattr(self, hook, lambda trainer, *_, **__: rank in (None, trainer.global_rank) and trainer.callback_metrics)


class Net(L.LightningModule):
    def __init__(self, project):
        super().__init__()
        self.project = project
        self.part = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.train_mean, self.val_mean = MeanMetric(), MeanMetric()

    def note(self, name, value, **options):
        self.log(name, value, sync_dist=name in self.project.synced, prog_bar=name in self.project.on_bar, **options)

    def training_step(self, batch, batch_idx):
        loss = (self.part(batch) - 1).square().mean()
        self.note("batch", loss)
        self.note("mean", loss, on_step=False, on_epoch=True)
        self.note("both", loss, on_epoch=True)
        if self.project.objects:
            self.train_mean(loss.detach())
            self.log("train_object", self.train_mean, on_epoch=True, prog_bar=True)
        return loss

    def on_train_epoch_end(self):
        self.note("epoch_end", float(self.global_rank))
        if self.project.late_update:
            self.train_mean.update(100.0)
        if self.project.saves_by_hand:
            self.trainer.save_checkpoint("own.ckpt")

    def on_save_checkpoint(self, checkpoint):
        if self.project.saves_by_hand:
            checkpoint["metrics"] = dict(self.trainer.callback_metrics)

    def on_validation_epoch_start(self):
        if self.project.reads_early:
            self.log("val_start", 1.0, sync_dist=True)
            if self.trainer.is_global_zero:
                self.trainer.callback_metrics  # noqa: B018

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.part(batch).square().mean()
        self.note("val", loss)
        self.note("val_both", loss, on_step=True)
        if self.project.objects and dataloader_idx == 0:
            self.val_mean.update(loss)
            self.log("val_object", self.val_mean)

    def on_validation_epoch_end(self):
        self.note("val_end", float(self.global_rank))
        # The same on both ranks, so that a stock monitor decides alike with `LogReducer` and without.
        self.log("size", self.part[0].weight.norm())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def each_callback():
    """Each of ours, with settings that leave the training as it is."""
    torch.manual_seed(0)
    start = f"start-{os.getpid()}.pt"
    torch.save(Net(None).state_dict(), start)
    return [
        hooks.IntervalCheckpoint(every_n_train_steps=3, every_n_epochs=1, save_on_exception=True, stop_after="9h"),
        hooks.BestCheckpoint(monitor="both_epoch", mode="min"),
        hooks.SubmoduleSaver(submodule="part", monitor="size", mode="min"),
        hooks.SamplerEpochSetter(),
        hooks.LogReducer(),
        hooks.ExactValidation(),
        hooks.ExactResume(),
        hooks.PeriodicEvaluation(lambda module: len(module.trainer.callback_metrics), name="probe"),
        hooks.EarlyStopper(monitor="epoch_end", mode="min", patience=9),
        hooks.BestStatsTracker(monitor="val_end", mode="min"),
        hooks.LogPrinter(every_n_train_steps=2),
        hooks.TensorBoardStats(every_n_train_steps=2, log_dir="board"),
        hooks.CheckpointLoader(start),
        hooks.FunctionHook(
            lambda trainer, module: trainer.is_global_zero and trainer.callback_metrics, position="after_iter"
        ),
    ]


def check(project, *, singly=slice(None)):
    """With each callback that `singly` picks alone, and with all of them, before and after the project's own."""

    def work(rank):
        expected = project.fit("without", [])
        sets = [[each] for each in each_callback()[singly]] + [each_callback(), each_callback()]
        results = [project.fit(f"with-{n}", ours, ours_first=n % 2 == 0) for n, ours in enumerate(sets)]
        return [
            [type(each).__name__ for each in ours] for ours, got in zip(sets, results, strict=True) if got != expected
        ]

    assert on_ranks(work) == [[], []], project


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_project(seed):
    check(Project.draw(seed), singly=slice(None) if EVERY_CASE else slice(seed % len(SEEDS), None, len(SEEDS)))


def test_lightnings_defaults_with_a_synced_epoch_value():
    check(Project())


def test_a_save_by_hand_while_the_bar_waits_for_a_synced_value():
    check(Project(saves_by_hand=True, objects=True), singly=slice(0))


def test_a_read_on_one_rank_as_a_validation_starts():
    check(Project(reads_early=True), singly=slice(0))


def test_a_metric_object_is_not_computed_before_its_last_update():
    check(Project(bar="none", objects=True, late_update=True), singly=slice(0))
