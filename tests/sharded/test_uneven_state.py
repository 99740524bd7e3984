"""Sharded models whose optimizers have state for only some parameters, or that keep state elsewhere."""

import os
import shutil

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ckpt_hooks import CheckpointLoader, ExactResume, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.cli import main
from tests.kit import at, load, our_warnings
from tests.ranks import on_ranks
from tests.sharded.kit import BOTH, Net, as_lists, data, train, weights_in, whole


class Thawing(Net):
    """The body is in the optimizer from the start, and trains from epoch 1. One weight never gets a gradient."""

    def __init__(self):
        super().__init__(frozen=True)
        self.head.unused = nn.Parameter(torch.ones(4))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Late(Net):
    """The head's optimizer starts at step 6."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers()[: 1 + (self.global_step >= 6)]:
            optimizer.step()
        self.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.body, self.head)]


@pytest.mark.parametrize("kind", [Thawing, Late])
def test_resumes_are_exact(kind):
    def run(folder, ckpt_path=None):
        L.seed_everything(0, verbose=False)
        return train("fsdp2", IntervalCheckpoint(folder), ExactResume(), model=kind(), ckpt_path=ckpt_path)

    def work(rank):
        straight = run("a")
        paths = sorted(f"a/{name}" for name in os.listdir("a") if name.startswith("epoch"))[:2]
        ends = [whole(each) for each in (straight, *(run(f"b{n}", path) for n, path in enumerate(paths)))]
        straight.test(straight.lightning_module, data(), ckpt_path=paths[1], verbose=False)
        L.seed_everything(0, verbose=False)
        # After a validation, FSDP2 shows the gathered weights until a `state_dict`, and thawing those has no effect.
        reshard = at("on_train_epoch_end", lambda trainer: trainer.lightning_module.state_dict())
        return ends, whole(train("fsdp2", reshard, model=kind()))

    (straight, *resumed), without_saves = on_ranks(work)[0]
    assert resumed == [straight] * 2
    assert without_saves == straight


class Counted(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("kind", BOTH)
def test_a_layer_with_extra_state(kind):
    def work(rank):
        model = Net(frozen=True)
        model.body[0] = Counted(3, 6).requires_grad_(False)
        savers = IntervalCheckpoint("ckpts", save_frozen=False), SubmoduleSaver("ckpts", submodule="head")
        train(kind, *savers, model=model, max_epochs=1)
        train(kind, CheckpointLoader("ckpts/head-final.pt", submodule="head"), max_epochs=1)

    on_ranks(work)
    assert as_lists(load("ckpts/head-final.pt"))["2.weight"] == weights_in("ckpts/last.ckpt")["head.2.weight"]
    shutil.copytree("ckpts/last.ckpt", "no-suffix")
    assert main(["export", "no-suffix", "out.pt"]) == 0


def test_shards_in_a_callbacks_state_give_one_warning():
    class Average(L.Callback):
        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            checkpoint["average"] = {"weight": checkpoint["state_dict"]["body.0.weight"].clone()}

    def work(rank):
        with our_warnings() as messages:
            train("fsdp2", IntervalCheckpoint("ckpts"), Average(), max_epochs=2)
        return sum("sharded tensors under 'average'" in each for each in messages)

    assert on_ranks(work) == [1, 0]


def test_a_stock_saver_does_not_write_through_last_beside_any_of_our_callbacks():
    def work(rank):
        train("fsdp2", IntervalCheckpoint("ckpts"), max_epochs=1)
        before = weights_in("ckpts/epoch=0-step=4.ckpt")
        stock = ModelCheckpoint("ckpts", save_last=True, enable_version_counter=False)
        train("fsdp2", stock, ExactResume(), max_epochs=2, ckpt_path="ckpts/last.ckpt")
        return before

    assert on_ranks(work)[0] == weights_in("ckpts/epoch=0-step=4.ckpt") != weights_in("ckpts/last.ckpt")
