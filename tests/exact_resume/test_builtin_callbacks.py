"""Exact resume beside the callbacks that Lightning ships, at every resume point."""

from itertools import cycle, product

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import BestCheckpoint, CheckpointLoader, ExactResume, IntervalCheckpoint, list_checkpoints
from tests.kit import EVERY_CASE, Crash, ListLogger, at, crash, names, our_warnings, trainer
from tests.ranks import on_ranks

POINTS = torch.arange(32.0).reshape(16, 2).sin()


class Net(L.LightningModule):
    def __init__(self, lr=0.05, batch_size=4, shifts=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.backbone = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.head = nn.Linear(4, 1)

    def loader(self, points, **options):
        return DataLoader(points + self.current_epoch * self.hparams.shifts, self.hparams.batch_size, **options)

    def train_dataloader(self):
        return self.loader(POINTS.repeat(self.trainer.world_size, 1)[: 12 * self.trainer.world_size], shuffle=True)

    def val_dataloader(self):
        return self.loader(POINTS[:8])

    def training_step(self, batch, batch_idx):
        loss = (self.head(self.backbone(batch)) - 1).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.head(self.backbone(batch)).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.hparams.lr, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def run(folder, make, *others, ckpt_path=None, shifts=False, **options):
    L.seed_everything(int(ckpt_path is not None or folder.startswith("from")), verbose=False)
    model, logger = Net(shifts=shifts), ListLogger()
    options = {"max_epochs": 3, "log_every_n_steps": 1, "use_distributed_sampler": True, **options}
    saver = IntervalCheckpoint(folder, every_n_train_steps=1)
    made = trainer(*make(), *others, saver, ExactResume(), logger=logger, **options)
    made.fit(model, ckpt_path=ckpt_path)
    weights = model.state_dict() if made.is_global_zero else dict(model.named_parameters())
    rows = [(step, {key: row[key] for key in ("loss", "val") if key in row}) for step, row in logger.rows]
    return made.global_step, {key: each.tolist() for key, each in weights.items()}, [each for each in rows if each[1]]


def inexact_steps(make, by_loader=(False,), **options):
    """The ways in `by_loader` take turns."""
    step, weights, rows = run("straight", make, **options)
    points, wrong = list_checkpoints("straight")[:-1], []
    for point, is_loaded in product(points, by_loader) if EVERY_CASE else zip(points, cycle(by_loader)):
        with our_warnings() as messages:
            loader = [CheckpointLoader(point.path, resume=True)] * is_loaded
            path = None if is_loaded else point.path
            resumed = run(f"from-{point.step}-{point.epoch}-{is_loaded}", make, *loader, ckpt_path=path, **options)
        if resumed != (step, weights, rows[-len(resumed[2]) :]) or messages:
            wrong.append((point.step, is_loaded, messages))
    assert step >= 5
    return wrong


def with_(name, *args, **kwargs):
    skip = pytest.mark.skipif(not hasattr(stock, name), reason="not in this Lightning")
    return pytest.param(lambda: [getattr(stock, name)(*args, **kwargs)], id=name, marks=skip)


@pytest.mark.parametrize(
    "make",
    [
        with_("LearningRateFinder", max_lr=0.1, num_training_steps=14, early_stop_threshold=None),
        with_("BatchSizeFinder", init_val=2, max_trials=2, steps_per_trial=1),
        with_("StochasticWeightAveraging", 0.01, swa_epoch_start=2, annealing_epochs=2),
        with_("WeightAveraging"),
        with_("EMAWeightAveraging", decay=0.5),
        with_("BackboneFinetuning", 1),
        with_("GradientAccumulationScheduler", {1: 2}),
        with_("EarlyStopping", "val", min_delta=9, patience=1),
        pytest.param(
            lambda: [
                stock.LearningRateMonitor("step"),
                stock.Timer("00:01:00:00"),
                stock.DeviceStatsMonitor(),
                stock.ModelSummary(),
                stock.ThroughputMonitor(len),
            ],
            id="monitors",
        ),
    ],
)
def test_every_resume_point(make):
    assert inexact_steps(make, by_loader=(False, True), enable_model_summary=True) == []


def test_spike_detection_keeps_its_window():
    def window(folder, **options):
        detector = stock.SpikeDetection(window=5, rtol=1e9)
        run(folder, lambda: [detector], max_epochs=2, **options)
        return detector.running_mean.compute(), detector.last_val

    assert window("straight") == window("resumed", ckpt_path="straight/epoch=1-step=4.ckpt")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("l1_unstructured", {}),
        ("random_unstructured", {"use_global_unstructured": False, "use_lottery_ticket_hypothesis": False}),
    ],
)
def test_pruning_keeps_its_masks(method, options):
    assert inexact_steps(lambda: [stock.ModelPruning(method, parameter_names=["weight"], amount=0.2, **options)]) == []


@pytest.mark.parametrize("make", [with_("WeightAveraging")])
def test_averaged_batch_norm_on_two_ranks(make):
    assert on_ranks(lambda rank: inexact_steps(make, val_check_interval=1)) == [[], []]


@pytest.mark.parametrize("every", [0, 2])
def test_loaders_that_were_built_in_an_earlier_epoch(every):
    assert inexact_steps(list, shifts=True, reload_dataloaders_every_n_epochs=every, max_epochs=4) == []


@pytest.mark.parametrize("steps", [5, 6])
def test_a_kill_in_the_validation_at_max_steps(steps):
    def make(folder):
        last = stock.ModelCheckpoint(f"{folder}-stock", save_last=True, every_n_train_steps=1, save_top_k=0)
        return lambda: [last, BestCheckpoint(folder, monitor="val", mode="min", save_top_k=-1)]

    options = {"max_steps": steps, "val_check_interval": 1}
    straight = run("straight", make("straight"), **options)
    with pytest.raises(Crash):
        run("ckpts", make("ckpts"), at("on_validation_start", crash, steps), **options)
    step, weights, rows = run("ckpts", make("ckpts"), ckpt_path="last", **options)
    assert (step, weights, rows) == (*straight[:2], straight[2][-2:])
    assert names("ckpts") == names("straight")
