"""Sharded strategies and users' own CheckpointIO."""

import os
import pickle
import shutil
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointLoader,
    ExactResume,
    IntervalCheckpoint,
    best_checkpoint,
    list_checkpoints,
)
from tests.kit import Model, batches, fit, names, our_warnings, trainer
from tests.ranks import on_ranks


class OwnFormat(CheckpointIO):
    def __init__(self, fails_at=None):
        super().__init__()
        self.calls, self.fails_at = [], fails_at

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] == self.fails_at:
            raise PermissionError("denied")
        self.calls.append(("save", os.path.basename(path)))
        Path(path).write_bytes(b"own" + pickle.dumps(checkpoint))

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return pickle.loads(Path(path).read_bytes()[3:])

    def remove_checkpoint(self, path):
        self.calls.append(("remove", os.path.basename(path)))
        os.remove(path)


def savers():
    return IntervalCheckpoint("ckpts", keep_last=1), BestCheckpoint(
        "ckpts", monitor="score", mode="max", filename="best"
    )


def test_saving_and_removing_go_through_the_plugin():
    def work(rank):
        fit(*savers(), model=Model([1, 2, 0]), plugins=[OwnFormat()], max_epochs=1)
        plugin = OwnFormat()
        made = fit(*savers(), model=Model([1, 2, 0]), plugins=[plugin], ckpt_path="last")
        return plugin.calls, made.test(dataloaders=batches(1), ckpt_path="best", verbose=False)

    (calls, result), other = on_ranks(work)
    assert other == ([], result) == ([], [{"count": 8}])
    assert calls == [
        *[
            ("save", "best-v1.ckpt"),
            ("save", "epoch=1-step=8.ckpt"),
            ("remove", "best.ckpt"),
            ("remove", "epoch=0-step=4.ckpt"),
        ],
        *[("save", "epoch=2-step=12.ckpt"), ("remove", "epoch=1-step=8.ckpt")],
    ]
    assert names() == ["best-v1.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]
    shutil.copytree("ckpts", "copy", copy_function=shutil.copy)
    assert best_checkpoint("copy").endswith("best-v1.ckpt")


def test_the_loader_resumes_from_a_plugins_format():
    fit(IntervalCheckpoint("ckpts"), plugins=[OwnFormat()], max_epochs=1)
    model = Model()
    model.training_step = lambda *_: 0 * model.count
    fit(CheckpointLoader("ckpts/last.ckpt", resume=True), model=model, plugins=[OwnFormat()], max_epochs=2)
    assert (model.count, model.global_step) == (4, 8)


def test_a_plugins_error_stops_every_rank():
    def work(rank):
        interval, best = savers()
        with pytest.raises(PermissionError, match=r"Could not save .*denied"):
            fit(interval, best, model=Model([1, 2, 3]), plugins=[OwnFormat(fails_at=8)])
        return os.path.basename(best.best_model_path)

    assert on_ranks(work) == ["best.ckpt"] * 2
    assert names() == ["best.ckpt", "epoch=0-step=4.ckpt", "last.ckpt"]


def test_a_save_that_leaves_nothing_at_its_path_is_an_error():
    plugin = OwnFormat()
    plugin.save_checkpoint = lambda checkpoint, path, storage_options=None: torch.save(checkpoint, "elsewhere.ckpt")
    with pytest.raises(FileNotFoundError, match=r"Could not save .*step=4.ckpt: OwnFormat has left nothing there"):
        fit(IntervalCheckpoint("ckpts"), plugins=[plugin], max_epochs=1)


def test_a_plugin_may_write_folders():
    class InFolder(OwnFormat):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            os.mkdir(path)
            super().save_checkpoint(checkpoint, f"{path}/all")

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return super().load_checkpoint(f"{path}/all")

        def remove_checkpoint(self, path):
            shutil.rmtree(path)

    for epochs in 1, 2:
        model = Model()
        fit(
            IntervalCheckpoint("ckpts", keep_last=1),
            model=model,
            plugins=[InFolder()],
            max_epochs=epochs,
            ckpt_path="last",
        )
    assert (model.count, names()) == (8, ["epoch=1-step=8.ckpt", "last.ckpt"])


def test_the_async_plugin_is_refused_by_name():
    with pytest.raises(ValueError, match="AsyncCheckpointIO"):
        fit(*savers(), plugins=[AsyncCheckpointIO()], max_epochs=1)


class Sharded(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.part = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 2))

    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return self.part(batch + 1).square().sum()

    def validation_step(self, batch, batch_idx):
        self.log("score", [1.0, 2.0, 0.0][self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def sharded(*callbacks, as_folder=True, **options):
    torch.manual_seed(0)
    strategy = ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=as_folder
    )
    model = Sharded()
    trainer(*callbacks, strategy=strategy, **options).fit(model, batches(4), batches(1), ckpt_path="last")
    return [each.full_tensor().tolist() for each in model.parameters()]


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_sharded_model_is_saved_pruned_and_resumed(as_folder):
    def work(rank):
        straight = sharded(IntervalCheckpoint("straight"), ExactResume(), max_epochs=3)
        loader = CheckpointLoader("straight/epoch=0-step=4.ckpt", resume=True)
        assert sharded(loader, ExactResume(), max_epochs=3) == straight
        sharded(*savers(), ExactResume(), as_folder=as_folder, max_steps=6)
        if rank == 0:
            os.remove("ckpts/.ckpt-hooks.jsonl")
            os.mkdir("ckpts/torn.ckpt")
        torch.distributed.barrier()
        with our_warnings() as messages:
            return straight == sharded(*savers(), ExactResume(), as_folder=as_folder, max_epochs=3), messages

    (same, messages), other = on_ranks(work)
    assert (same, other) == (True, (True, []))
    assert ["torn.ckpt" in each for each in messages] == [True]
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [(None, None), (8, 2), (12, None)]
    assert os.path.isdir("ckpts/last.ckpt") == as_folder


def test_a_plugin_that_only_loads_leaves_the_writing_to_us(caplog):
    class Loads(TorchCheckpointIO):
        def load_checkpoint(self, path, *args, **kwargs):
            loaded.append(os.path.basename(path))
            return super().load_checkpoint(path, *args, **kwargs)

    loaded = []
    for epochs in 1, 3:
        fit(*savers(), model=Model([1, 2, 0]), plugins=[Loads()], max_epochs=epochs, ckpt_path="last")
    assert (loaded, names()) == (["epoch=0-step=4.ckpt"], ["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"])
    assert Path("ckpts/best.ckpt").read_bytes().endswith(b"ckpt-hooks\0")
    assert "training waits" not in caplog.text
    fit(IntervalCheckpoint("own"), plugins=[OwnFormat()], max_epochs=2)
    assert caplog.text.count("OwnFormat writes checkpoints in a way of its own, so training waits") == 1
