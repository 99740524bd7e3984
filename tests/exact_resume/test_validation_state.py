"""What a validation or the sanity check changes in a module, with Lightning's defaults and at every resume point."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import IntervalCheckpoint, list_checkpoints
from tests.kit import load, our_warnings
from tests.ranks import on_ranks


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def training_step(self, batch, batch_idx):
        return (self(batch) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self(batch)

    def forward(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Quantizes(Base):
    def __init__(self):
        super().__init__()
        self.net.append(FakeQuantize())


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, batch):
        self.total += batch.detach()[0] / 4
        return batch + self.total


class SumsInTorchScript(Base):
    def __init__(self):
        super().__init__()
        self.net.append(torch.jit.script(Sums()))


class CarriesItsState(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(2))

    def forward(self, batch):
        out = self.net(batch) + self.state
        self.state = out.detach()[0].tanh()
        return out


class SumsSparsely(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2).to_sparse())

    def forward(self, batch):
        self.total = (self.total + batch[0].to_sparse() / 4).coalesce()
        return self.net(batch) + self.total.to_dense()


class CountsInExtraState(Base):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return self.net(batch) + self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class MakesViewsAtFirstCall(Base):
    def __init__(self):
        super().__init__()
        for name in "both", "keys", "values":
            self.register_buffer(name, None, persistent=False)

    def forward(self, batch):
        if self.both is None:
            self.both = torch.zeros(2, 2)
            self.keys, self.values = self.both.unbind()
        out = self.net(batch) + self.keys + self.values
        if self.training:
            self.both[1] += out.detach()[0] / 4
        return out


class SlicesATable(Base):
    """The table is a constant, and only rank 1 has a view of it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(1.0, 5.0), persistent=False)
        self.register_buffer("part", None, persistent=False)
        self._ddp_params_and_buffers_to_ignore = ["part"]

    def forward(self, batch):
        self.part = self.table[:2] if self.global_rank and self.global_step else None
        return self.net(batch) + self.table[2:]


class Tagged(torch.Tensor):
    def new_empty(self, size):
        return torch.empty(size).as_subclass(Tagged)


class AveragesWithASubclass(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("tagged", torch.zeros(2).as_subclass(Tagged), persistent=False)

    def configure_callbacks(self):
        return L.callbacks.WeightAveraging()


def run(kind, size, folder, ckpt_path=None):
    L.seed_everything(0, verbose=False)
    model, saver = kind(), IntervalCheckpoint(folder, every_n_train_steps=1)
    made = L.Trainer(
        accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto", max_epochs=2, callbacks=saver
    )
    loaders = (DataLoader(torch.randn(batches * 4 * size, 2), batch_size=4) for batches in (2, 3))
    with our_warnings() as messages:
        made.fit(model, *loaders, ckpt_path=ckpt_path)
    return [each.tolist() for each in model.parameters()], messages


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *((each, 1) for each in (Quantizes, CarriesItsState, SumsSparsely, CountsInExtraState, MakesViewsAtFirstCall)),
        *((SumsInTorchScript, size) for size in (1, 2)),
        *((each, 2) for each in (Quantizes, CarriesItsState, SlicesATable, AveragesWithASubclass)),
    ],
)
def test_it_goes_on_exactly(kind, size):
    if kind is AveragesWithASubclass and not hasattr(L.callbacks, "WeightAveraging"):
        pytest.skip("This Lightning lacks it.")
    if kind is SumsInTorchScript and not hasattr(torch.jit, "script"):
        pytest.skip("torch 2.16 has dropped it.")

    def work(rank):
        straight = run(kind, size, "straight")
        return straight, [run(kind, size, f"from-{each.step}", each.path) for each in list_checkpoints("straight")[:-1]]

    for straight, resumed in on_ranks(work, size):
        assert resumed == [(straight[0], [])] * 3


def test_buffers_that_a_validation_leaves_alike_are_not_kept_for_each_rank():
    on_ranks(lambda rank: run(CarriesItsState, 2, "ckpts"), 2)
    ranks = load("ckpts/epoch=0-step=2.ckpt")["lightning_ckpt_hooks"]["callbacks"]["exact resume #1"]["ranks"]
    assert [list(each["module"]["buffers"]) for each in ranks] == [[], ["state"]]
