"""What a user does on two GPUs under NCCL, with Lightning's progress bar, logger and sanity check."""

import multiprocessing
import sys
from functools import partial

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_ckpt_hooks import (
    BestCheckpoint,
    IntervalCheckpoint,
    LogReducer,
    SubmoduleSaver,
    best_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from tests.kit import ListLogger, at, load, our_warnings, send
from tests.ranks import launch, on_ranks
from tests.sharded import kit as sharded

pytestmark = pytest.mark.gpu(count=2)

# A process that has used CUDA cannot fork ranks, so they come from a server that has only imported.
multiprocessing.set_forkserver_preload(["lightning.pytorch", "lightning_ckpt_hooks.callbacks.best_checkpoint"])
START = "forkserver"
VALIDATED = torch.arange(7.0)
"""Two ranks cannot share these evenly."""


def devices_in_use():
    if simulator := sys.modules.get("simulated_gpu.kernels"):
        return sorted(simulator.used_devices)
    return [each for each in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(each)]


def on_own_device(work, rank):
    try:
        with our_warnings() as messages:
            return work(rank)
    finally:
        assert (devices_in_use(), messages) == ([rank], [])


def on_gpus(work, **options):
    return on_ranks(partial(on_own_device, partial(work, **options)), start=START)


def make_trainer(*callbacks, strategy="ddp", **options):
    return L.Trainer(accelerator="cuda", devices=2, strategy=strategy, callbacks=list(callbacks), **options)


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
        self.running = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[:, None] / 9 + torch.rand_like(batch[:, None])).float() - 1).square().mean()
        self.log("rank", torch.full((), float(self.global_rank), device=self.device), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.running.update(batch)
        self.log("mean", batch.mean())
        self.log("metric", self.running)
        # Rank 0 alone would choose epoch 0.
        self.log("score", [(5.0, 1.0), (4.0, 4.0), (0.0, 7.0)][min(self.current_epoch, 2)][self.global_rank])

    def test_step(self, batch, batch_idx):
        self.log("mean", batch.mean())
        self.log("bias", self.net[3].bias.sum())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def savers(folder, **options):
    return IntervalCheckpoint(folder, **options), BestCheckpoint(folder, monitor="score", mode="max")


def job(rank, folder, seed=0, stop_at=None, **options):
    """Four steps an epoch."""
    L.seed_everything(seed, verbose=False)
    model, stops = Net(), [at("on_train_batch_start", send(), stop_at, rank=1)] if stop_at else []
    made = make_trainer(*savers(folder), *stops, max_epochs=3, default_root_dir=folder, **options)
    made.fit(model, DataLoader(torch.arange(24.0), 3, shuffle=True), DataLoader(VALIDATED, 2), ckpt_path="last")
    return dist.get_backend(), sharded.as_lists(model.state_dict()), made.checkpoint_callback.best_model_path


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_sigterm_on_one_rank_and_an_exact_resume(precision):
    straight = on_gpus(job, folder="straight", precision=precision)
    stopped = launch(partial(on_own_device, partial(job, folder="ckpts", stop_at=5, precision=precision)), start=START)
    assert [each.exit_code for each in stopped] == [143, 143], stopped
    assert 5 < load("ckpts/last.ckpt")["global_step"] < 8
    resumed = on_gpus(job, folder="ckpts", seed=0, precision=precision)
    assert [each[1] for each in resumed] == [each[1] for each in straight]
    assert straight[0][0] in ("nccl", "cuda:gloo")
    assert [load(best_checkpoint(each))["epoch"] for each in ("straight", "ckpts")] == [1, 1]


def evaluate(rank):
    job(rank, "ckpts")
    made, loader = make_trainer(*savers("ckpts"), LogReducer()), DataLoader(VALIDATED, 2)
    return [run(Net(), loader, ckpt_path="best", verbose=False)[0] for run in (made.validate, made.test)]


def test_validate_and_test_count_each_sample_once():
    for validated, tested in on_gpus(evaluate):
        assert [validated["mean"], validated["metric"], tested["mean"]] == pytest.approx(3 * [VALIDATED.mean().item()])
        assert tested["bias"] == pytest.approx(load(best_checkpoint("ckpts"))["state_dict"]["net.3.bias"].item())


def quiet_steps(rank):
    forbid = at("on_train_batch_start", lambda _: torch.cuda.set_sync_debug_mode("error"), 11)
    allow = at("on_train_batch_start", lambda _: torch.cuda.set_sync_debug_mode("default"), 18)
    callbacks = *savers("ckpts", every_n_train_steps=10), LogReducer(), forbid, allow
    made = make_trainer(*callbacks, logger=ListLogger(), log_every_n_steps=10, max_epochs=1)
    made.fit(Net(), DataLoader(torch.arange(120.0), 3, shuffle=True), DataLoader(VALIDATED, 2))
    return made.logger.series("rank_step"), made.logger.series("rank_epoch")


def test_logs_are_reduced_and_steps_that_neither_save_nor_log_do_not_wait_for_the_device():
    assert on_gpus(quiet_steps)[0] == ([0.5, 0.5], [0.5])
    assert [each.step for each in list_checkpoints("ckpts")] == [10, 20, 20]


def sharded_job(rank, kind, folder, **options):
    L.seed_everything(0, verbose=False)
    strategy = ModelParallelStrategy(2, 1) if kind == "fsdp2" else FSDPStrategy(state_dict_type="sharded")
    seen = {}
    notes = (
        at("on_train_batch_start", lambda trainer: seen.update(third=sharded.whole(trainer, optimizer=False)), 3),
        at("on_train_end", lambda trainer: seen.update(end=sharded.whole(trainer))),
    )
    callbacks = IntervalCheckpoint(folder, every_n_train_steps=3), SubmoduleSaver(folder, submodule="body")
    make_trainer(*callbacks, *notes, strategy=strategy, **options).fit(sharded.Net(), sharded.data(), ckpt_path="last")
    return seen


@pytest.mark.parametrize("kind", ["fsdp2", pytest.param("fsdp", marks=pytest.mark.gpu(real="storages that shrink"))])
def test_a_sharded_save_holds_its_own_step_and_resumes_exactly(kind):
    straight = on_gpus(sharded_job, kind=kind, folder="straight", max_steps=9)[0]
    assert sharded.weights_in("straight/epoch=0-step=3.ckpt") == straight["third"]["weights"]
    on_gpus(sharded_job, kind=kind, folder="ckpts", max_steps=6)
    assert on_gpus(sharded_job, kind=kind, folder="ckpts", max_steps=9)[0]["end"] == straight["end"]
    assert load("ckpts/body-final.pt")["0.weight"].tolist() == straight["end"]["weights"]["body.0.weight"]
    assert main(["verify", "ckpts"]) == 0
