"""The CUDA path, on one GPU. The snapshot's tests in staging/ run on it too."""

from functools import partial

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateMonitor
from torch import nn
from torchmetrics import CatMetric

from lightning_ckpt_hooks import (
    BestCheckpoint,
    ExactResume,
    IntervalCheckpoint,
    TensorBoardStats,
    list_checkpoints,
    reduce_tree,
)
from lightning_ckpt_hooks.distributed.fused import floats
from lightning_ckpt_hooks.distributed.ranks import gather_rows
from lightning_ckpt_hooks.metrics import window
from lightning_ckpt_hooks.metrics.reducer import EvaluationReducer, TrainingReducer
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.staging import blocks
from lightning_ckpt_hooks.staging.copies import _side_stream
from lightning_ckpt_hooks.staging.deferred import Deferred
from lightning_ckpt_hooks.staging.stager import Stager, on_host
from tests.family import family
from tests.kit import ListLogger, Model, at, batches, fit, load, our_warnings
from tests.ranks import free_port

pytestmark = pytest.mark.gpu


def refused(pin, memory, gpu):
    """A real failure: CUDA does not pin a range twice."""
    assert pin(memory, gpu)
    pinned = pin(memory, gpu)
    blocks._unpin(memory, gpu)
    return pinned


@pytest.mark.parametrize("can_pin", [True, False])
@pytest.mark.parametrize("deferred", [True, False])
def test_a_snapshot_is_ordered_before_the_next_change_and_takes_no_gpu_memory(monkeypatch, can_pin, deferred):
    if not can_pin:
        monkeypatch.setattr(blocks, "_pin", partial(refused, blocks._pin))
    weights, snapshots = torch.zeros(50_000_000, device="cuda"), Stager()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    for step in range(3):
        torch.cuda._sleep(10**9)
        weights.fill_(step)
        if deferred:
            target = {}
            copies = Deferred(snapshots, [(target, {0: weights})], [weights.device])
            snapshots.take([])
            copies.fence()
            copy = target[0]
        else:
            copy, copies = snapshots.lay_out(weights)
            copies.start()
        if can_pin and step:  # Once the buffer is made, a snapshot returns while the device is still busy.
            assert not torch.cuda.current_stream().query()
        weights.fill_(-1)
        copies.wait()
        assert copy.is_pinned() == can_pin
        assert copy.min() == copy.max() == step
    assert torch.cuda.max_memory_allocated() - allocated <= (0 if can_pin else 512)  # One block, to clear the error.


@pytest.mark.parametrize("can_pin", [True, False])
def test_a_failure_to_pin_is_named_once(monkeypatch, can_pin):
    def grow(trainer):
        trainer.lightning_module.ballast = torch.ones(10**6 * trainer.global_step, device="cuda")

    if not can_pin:
        monkeypatch.setattr(blocks, "_pin", partial(refused, blocks._pin))
    with our_warnings() as messages:
        saver = IntervalCheckpoint("ckpts", every_n_train_steps=1)
        fit(saver, at("on_train_batch_end", grow), max_epochs=1, accelerator="cuda")
    assert ["could not pin" in each for each in messages] == ([] if can_pin else [True])
    assert load("ckpts/last.ckpt")["state_dict"]["ballast"].sum() == 4 * 10**6


def test_a_deferred_copy_leaves_the_training_stream_free_and_keeps_its_source():
    snapshots, gpu = Stager(), torch.device("cuda", torch.cuda.current_device())
    snapshots.take(torch.zeros(50_000_000, device=gpu))
    snapshots.take([])
    with torch.cuda.stream(_side_stream(gpu)):
        torch.cuda._sleep(3 * 10**9)
    state = torch.ones(50_000_000, device=gpu)
    copy, copies = snapshots.lay_out(state)
    copies.start(after={gpu: torch.cuda.current_stream().record_event()})
    del state
    other = torch.full((50_000_000,), 2.0, device=gpu)  # It would get the source's memory, if that were free.
    torch.cuda.current_stream().synchronize()
    assert not _side_stream(gpu).query()
    copies.wait()
    assert (copy.min(), copy.max(), other[0]) == (1, 1, 2)


def test_weights_on_the_host_are_whole_when_their_memory_is_unpinned():
    weights = torch.ones(50_000_000, device="cuda")
    torch.cuda._sleep(10**9)
    moved = on_host({"weights": weights})["weights"]
    assert (moved.min(), moved.is_pinned()) == (1, False)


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


@pytest.mark.gpu(real="cuDNN")
def test_dropout_in_a_cudnn_rnn_is_named_on_resume():
    def run(steps):
        model = Model()
        model.recurrent = nn.LSTM(2, 2, num_layers=2, dropout=0.5)
        fit(
            IntervalCheckpoint("ckpts"),
            ExactResume(),
            model=model,
            max_steps=steps,
            accelerator="cuda",
            ckpt_path="last",
        )

    run(2)
    with our_warnings() as messages:
        run(4)
    assert ["cuDNN" in each for each in messages] == [True]


def test_running_metrics_are_saved_without_a_copy_on_the_gpu():
    model, peaks = Model(), []
    model.predictions = CatMetric()

    def fill(trainer):
        model.predictions.update(torch.ones(2_000_000, device="cuda"))
        torch.cuda.reset_peak_memory_stats()
        peaks.append(torch.cuda.memory_allocated())

    look = at("on_train_batch_start", lambda trainer: peaks.append(torch.cuda.max_memory_allocated()), 2)
    callbacks = IntervalCheckpoint("ckpts", every_n_train_steps=2), ExactResume(), at("on_train_batch_end", fill, 2)
    fit(*callbacks, look, model=model, max_steps=3, accelerator="cuda")
    assert peaks[1] - peaks[0] < 1_000_000


class ReducerOnOneRank(RunCallback):
    """`LogReducer` stands aside on one rank, and these tests have one GPU."""

    def _attach(self, run):
        run.use(EvaluationReducer)
        run.use(TrainingReducer)


class Logs(Model):
    def training_step(self, batch, batch_idx):
        self.log("key0", self.count.detach(), on_epoch=True, batch_size=1)
        return -self.count


def test_steps_that_neither_save_nor_log_do_not_wait_for_the_device(monkeypatch):
    monkeypatch.setattr(window, "_LONGEST", 3)
    torch.save(Model().state_dict(), "start.pt")
    # TensorBoard is an extra. LogPrinter keeps its values in the same way.
    callbacks = [each for each in family(".", "part", every=8) if not isinstance(each, TensorBoardStats)]
    forbid = at("on_train_batch_start", lambda trainer: torch.cuda.set_sync_debug_mode("error"), 9)
    allow = at("on_train_batch_start", lambda trainer: torch.cuda.set_sync_debug_mode("default"), 14)
    options = {"logger": ListLogger(), "log_every_n_steps": 8, "accelerator": "cuda"}
    try:
        made = fit(
            *callbacks,
            ReducerOnOneRank(),
            LearningRateMonitor("step"),
            forbid,
            allow,
            model=Logs(),
            train=range(99),
            max_steps=16,
            **options,
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert made.logger.series("key0_step") == [7, 15]


def test_reduced_values_are_on_the_device_as_lightnings_own_are():
    kinds = set()
    look = at(
        "on_train_epoch_end", lambda trainer: kinds.update(v.device.type for v in trainer.callback_metrics.values())
    )
    fit(ReducerOnOneRank(), look, model=Logs(), max_epochs=1, accelerator="cuda")
    assert kinds == {"cuda"}


def test_values_of_mixed_types_are_read_exactly():
    assert floats([torch.tensor(0.5, dtype=torch.bfloat16, device="cuda"), torch.tensor(1001, device="cuda")]) == [
        0.5,
        1001,
    ]


@pytest.mark.parametrize("backend", ["nccl", None])
def test_reductions_under_nccl(backend):
    dist.init_process_group(backend, f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        result = reduce_tree(
            {"host": torch.tensor([2**40]), "device": torch.ones(2, device="cuda"), "number": 0.5}, "sum"
        )
        rows = gather_rows(torch.arange(3, dtype=torch.float64))
    finally:
        dist.destroy_process_group()
    assert (result["host"].tolist(), result["device"].tolist(), result["number"]) == ([2**40], [1, 1], 0.5)
    assert (result["host"].is_cpu, result["device"].is_cuda, rows.tolist()) == (True, True, [[0, 1, 2]])
