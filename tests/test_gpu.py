"""The CUDA path, on one GPU. The snapshot's tests in storage/ run on it too."""

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_ckpt_hooks import (
    BestCheckpoint,
    ExactResume,
    IntervalCheckpoint,
    LogReducer,
    list_checkpoints,
    reduce_tree,
)
from lightning_ckpt_hooks.distributed.ranks import gather_rows
from lightning_ckpt_hooks.storage import snapshot
from tests.kit import LIGHTNING, Model, batches, fit, load
from tests.ranks import free_port

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("can_pin", [True, False])
def test_a_snapshot_is_ordered_before_the_next_change_and_takes_no_gpu_memory(monkeypatch, can_pin):
    if not can_pin:
        monkeypatch.setattr(snapshot, "_pin", lambda memory: False)
    weights, snapshots = torch.zeros(50_000_000, device="cuda"), snapshot.Snapshots()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    for step in range(3):
        torch.cuda._sleep(10**8)
        weights.fill_(step)
        copy, ready = snapshots.take(weights)
        weights.fill_(-1)
        ready()
        assert copy.is_pinned() == can_pin
        assert copy.min() == copy.max() == step
    assert torch.cuda.max_memory_allocated() == allocated


class Dropped(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.Dropout(0.5), nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        loss = self.net(batch + torch.rand_like(batch)).float().square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.skipif(LIGHTNING < (2, 5), reason="ExactResume needs Lightning 2.5")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_cuda_random_state_and_mixed_precision_resume_exactly(precision):
    def run(folder, seed, ckpt_path=None):
        torch.manual_seed(seed)
        model, savers = (
            Dropped(),
            (IntervalCheckpoint(folder, every_n_train_steps=1), BestCheckpoint(folder, monitor="loss", mode="min")),
        )
        fit(
            *savers,
            ExactResume(),
            model=model,
            train=batches(4, 8),
            max_epochs=2,
            accelerator="cuda",
            precision=precision,
            ckpt_path=ckpt_path,
        )
        return model.state_dict()

    straight = run("straight", 0)
    assert load("straight/last.ckpt")["state_dict"]["net.0.bias"].is_cpu
    for number, point in enumerate(list_checkpoints("straight")):
        torch.testing.assert_close(run(f"resumed-{number}", 1, point.path), straight, rtol=0, atol=0)


def test_steps_that_neither_save_nor_log_do_not_wait_for_the_device():
    class Watches(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", self.count.detach())
            return -self.count

        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx == 2 else "default")

    savers = IntervalCheckpoint("ckpts", train_time_interval="1h"), BestCheckpoint("ckpts", monitor="loss", mode="max")
    try:
        made = fit(*savers, LogReducer(), model=Watches(), train=range(6), max_epochs=1, accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert made.global_step == 6


def test_reductions_under_nccl():
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        result = reduce_tree(
            {"host": torch.tensor([2**40]), "device": torch.ones(2, device="cuda"), "number": 0.5}, "sum"
        )
        rows = gather_rows(torch.arange(3, dtype=torch.float64))
    finally:
        dist.destroy_process_group()
    assert (result["host"].tolist(), result["device"].tolist(), result["number"]) == ([2**40], [1, 1], 0.5)
    assert (result["host"].is_cpu, result["device"].is_cuda, rows.tolist()) == (True, True, [[0, 1, 2]])
