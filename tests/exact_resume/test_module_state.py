"""What a module keeps outside its state dict, with one saver alone and at every resume point."""

from collections import deque

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MetricTracker

from lightning_ckpt_hooks import BestCheckpoint, ExactResume, IntervalCheckpoint, list_checkpoints
from tests.kit import Model, load, our_warnings, trainer
from tests.ranks import on_ranks


class Base(Model):
    def result(self):
        return self.count.item()


class Tracks(Base):
    def __init__(self):
        super().__init__()
        self.tracker = MetricTracker(MetricCollection([MeanMetric(), MaxMetric()]), maximize=[True, True])

    def on_train_epoch_start(self):
        self.tracker.increment()

    def training_step(self, batch, batch_idx):
        self.tracker.update(batch * torch.rand(()))
        return -self.count

    def result(self):
        return {name: each.tolist() for name, each in self.tracker.compute_all().items()}


class Bank(nn.Module):
    """Filled at the first call, as lightly's is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.empty(0), persistent=False)
        self.place = 0

    def forward(self, batch):
        if not len(self.bank):
            self.bank = torch.randn(5)
        self.bank[self.place], self.place = batch.sum(), (self.place + 1) % 5
        return self.bank.cumsum(0).sum()


class Contrasts(Base):
    def __init__(self):
        super().__init__()
        self.negatives = Bank()

    def training_step(self, batch, batch_idx):
        return self.count * self.negatives(batch)


class KeepsTokens(Base):
    """Each rank has its own, of types that plain pickle cannot carry to rank 0."""

    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(2, dtype=torch.uint16), persistent=False)
        self.register_buffer("scale", torch.ones(()).to(torch.float8_e4m3fn), persistent=False)
        self._ddp_params_and_buffers_to_ignore = ["tokens", "scale"]

    def training_step(self, batch, batch_idx):
        loss = self.count * self.tokens.float().sum() * self.scale.float()
        self.tokens.copy_(self.tokens.float() + batch)
        self.scale.copy_(batch[0] + 1)
        return loss


class HasViews(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(2, 2))
        self.register_buffer("own", torch.zeros(2, 2), persistent=False)
        views = {"column": self.sums[:, 0], "wide": self.sums[:, 1].expand(3, 2), "own_column": self.own[:, 1]}
        for name, view in views.items():
            self.register_buffer(name, view, persistent=False)
        self._ddp_params_and_buffers_to_ignore = ["sums", "own", *views]

    def training_step(self, batch, batch_idx):
        self.sums += batch
        self.own += 2 * batch
        return self.count * (self.column.sum() + self.wide.sum() + self.own_column.sum())


class PartsWithItsViews(Base):
    """They share memory only until the first step. `before` then has its first value, and after an epoch its base's."""

    def __init__(self):
        super().__init__()
        zeros = torch.zeros(2)
        for name, view in {"before": self.count.detach(), "a": zeros, "b": zeros, "wide": zeros.expand(2, 2)}.items():
            self.register_buffer(name, view, persistent=False)

    def training_step(self, batch, batch_idx):
        loss = self.count * (1 + self.before.item() / 8 + self.a.sum() - self.b.sum() + self.wide[1].sum())
        if not self.global_step:
            self.before = self.before.clone()
        self.a, self.b = self.a + 1, self.b + batch
        self.wide = self.wide + torch.arange(2.0).view(2, 1)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.before = self.count.detach().clone()


class MovesItsViews(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.arange(6.0).view(2, 3))
        zeros = torch.zeros(2)
        views = {"row": self.bank[0], "column": self.bank[:, 0], "h": zeros, "c": zeros, "late": None}
        for name, view in {**views, "wide": torch.zeros(1).expand(2, 2), "early": torch.ones(2)}.items():
            self.register_buffer(name, view, persistent=False)
        self._ddp_params_and_buffers_to_ignore = ["bank", "wide", "early", *views]

    def training_step(self, batch, batch_idx):
        self.bank += batch * torch.arange(3.0)
        found = [each.sum() * place for place, each in enumerate(self.buffers())]
        self.row, self.column = self.bank[(batch_idx + self.global_rank) % 2], self.bank[:, batch_idx]
        self.h, self.c = torch.stack([self.h, self.c]) + torch.arange(4.0).view(2, 2)
        self.wide, self.early = (self.wide[0] + torch.arange(2.0)).expand(2, 2), None
        if not self.global_step:
            self.late = self.bank[1, 1:]
        return self.count * sum(found)


class ChangesOddBuffers(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
        self.register_buffer("tagged", torch.zeros(2).as_subclass(Tagged), persistent=False)

    def training_step(self, batch, batch_idx):
        self.graph = self.graph * 2
        self.tagged += batch
        return self.count * (self.graph.to_dense().sum() + self.tagged.sum().item())


class KeepsItsOwnMemory(Base):
    """`live` has another length on each rank, and only one of them has a `state` or has grown its `table`."""

    def __init__(self):
        super().__init__()
        memory, self.length = torch.zeros(32), 1
        buffers = {"memory": memory, "live": memory[:1], "state": None, "first": torch.ones(()), "table": torch.ones(1)}
        for name, each in buffers.items():
            self.register_buffer(name, each, persistent=False)
        self._ddp_params_and_buffers_to_ignore = list(buffers)

    def training_step(self, batch, batch_idx):
        self.memory += batch
        found = sum(each.sum() for each in (self.live, self.state, self.first, self.table) if each is not None)
        self.live = self.memory[: len(self.live) + 1 + self.global_rank]
        self.state = None if (batch_idx + self.global_rank) % 2 else batch + 1
        if self.global_rank:
            self.first, self.length = None, torch.tensor(1) + self.length
            self.table = torch.ones(int(self.length))
        return self.count * found


class Expert(nn.Parameter):
    pass


class HasExperts(Base):
    """Each rank trains one of its own, and rank 0 never uses the other."""

    def __init__(self):
        super().__init__()
        self.expert, self.rare = Expert(torch.ones(2)), nn.Parameter(torch.ones(2))
        self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
        self.register_buffer("rows", torch.eye(2).to_sparse_csr(), persistent=False)
        self.register_buffer("tagged", torch.zeros(2, dtype=torch.uint16).as_subclass(Tagged), persistent=False)
        self._ddp_params_and_buffers_to_ignore = [".expert", ".rare", "graph", "rows", "tagged"]

    def training_step(self, batch, batch_idx):
        own = self.expert * self.rare if self.global_rank else self.expert
        return (self.count + (self.graph @ own).sum() - batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adam([self.count, self.expert, self.rare], 0.1)

    def result(self):
        return self.count.item(), self.expert.tolist(), self.rare.tolist(), type(self.tagged) is Tagged


class Tagged(torch.Tensor):
    pass


class CollectsOutputs(Base):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(batch.sum() * torch.rand(()))
        return -self.count

    def on_train_epoch_end(self):
        self.count.data += torch.stack(self.outputs).mean()
        self.outputs.clear()


class OwnsGenerator(Base):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def training_step(self, batch, batch_idx):
        return self.count * torch.rand((), generator=self.generator)


def run(kind, folder, *others, ckpt_path=None):
    L.seed_everything(int(bool(ckpt_path)), verbose=False)
    model = kind()
    made = trainer(
        IntervalCheckpoint(folder, every_n_train_steps=1), *others, max_epochs=2, use_distributed_sampler=True
    )
    with our_warnings() as messages:
        made.fit(model, DataLoader(torch.arange(3.0 * made.world_size), shuffle=True), ckpt_path=ckpt_path)
    return model.result(), messages


def resumes(kind):
    straight = run(kind, "straight")
    return straight, [run(kind, f"from-{each.step}", ckpt_path=each.path) for each in list_checkpoints("straight")[:-1]]


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *((each, 1) for each in (Tracks, Contrasts, HasViews, PartsWithItsViews, CollectsOutputs, OwnsGenerator)),
        *((each, 2) for each in (Contrasts, KeepsTokens, HasViews, HasExperts, MovesItsViews, KeepsItsOwnMemory)),
        *((each, 1) for each in (MovesItsViews, ChangesOddBuffers)),
    ],
)
def test_it_goes_on_exactly(kind, size):
    for straight, resumed in on_ranks(lambda rank: resumes(kind), size):
        assert resumed == [(straight[0], [])] * 5
        assert straight[1] == []


class AveragesItsExperts(Base):
    def __init__(self):
        super().__init__()
        self.expert = nn.Parameter(torch.ones(2))
        self._ddp_params_and_buffers_to_ignore = [".expert"]

    def training_step(self, batch, batch_idx):
        return (self.count + self.expert.sum() - batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def configure_callbacks(self):
        return L.callbacks.WeightAveraging()

    def result(self):
        return self.expert.tolist()


class AveragesThemByEpoch(AveragesItsExperts):
    def configure_callbacks(self):
        return L.callbacks.StochasticWeightAveraging(0.1, 1)


@pytest.mark.parametrize("kind", [AveragesItsExperts, AveragesThemByEpoch])
def test_each_rank_keeps_the_average_of_a_parameter_that_ddp_ignores(kind):
    if kind is AveragesItsExperts and not hasattr(L.callbacks, "WeightAveraging"):
        pytest.skip("This Lightning lacks it.")
    found = on_ranks(lambda rank: resumes(kind), 2)
    assert found[0][0] != found[1][0]
    for straight, resumed in found:
        assert resumed == [straight] * 5


class Remembers(Base):
    def __init__(self):
        super().__init__()
        self.memory = deque(maxlen=4)

    def training_step(self, batch, batch_idx):
        self.memory.append(batch.item() + 1)
        return self.count * sum(self.memory)


class SavesItsMemory(Remembers):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["memory"] = list(self.memory)

    def on_load_checkpoint(self, checkpoint):
        self.memory.extend(checkpoint["memory"])


def test_a_replay_buffer_is_named_at_the_first_save_and_at_a_resume_and_the_cure_works():
    straight, resumed = resumes(Remembers)
    for _, messages in straight, *resumed:
        assert ["'memory'" in each and "`on_save_checkpoint`" in each for each in messages] == [True]
    assert straight[1][0].startswith("A resume from this run's checkpoints will not be")
    saved = run(SavesItsMemory, "saved")
    assert saved == run(SavesItsMemory, "resumed", ckpt_path="saved/epoch=1-step=4.ckpt") == (straight[0], [])


def test_either_saver_brings_it_along_and_it_can_be_turned_off():
    def is_exact(*callbacks):
        trainer(*callbacks, max_epochs=1).fit(Model(), DataLoader(range(2)))
        return "exact resume #1" in load(callbacks[0].best_model_path)["lightning_ckpt_hooks"]["callbacks"]

    assert is_exact(IntervalCheckpoint("interval"))
    assert is_exact(BestCheckpoint("best", monitor="step", mode="max"))
    assert not is_exact(IntervalCheckpoint("off"), ExactResume(enabled=False))
    assert run(Remembers, "quiet", ExactResume(enabled=False))[1] == []


class Configured(Base):
    """`setting` differs between the launches."""

    def __init__(self, setting):
        super().__init__()
        self.setting, self.dropout, self.mean = setting, nn.Dropout(0.0), MeanMetric()
        self.register_buffer("weight", torch.zeros(()), persistent=False)
        self.register_buffer("table", None, persistent=False)

    def on_train_start(self):
        self.weight.fill_(self.setting)
        self.part.requires_grad_(self.setting == 1)

    def training_step(self, batch, batch_idx):
        self.table = torch.tensor(self.setting) if self.table is None else self.table
        self.dropout.p += 0.125
        self.mean.update(batch)
        self.log("kept", batch.sum(), on_step=False, on_epoch=True, prog_bar=self.setting == 1)
        self.log("anew", batch.sum() if self.setting == 1 else self.mean, on_step=False, on_epoch=True)
        return -self.count


def test_the_next_launch_follows_its_own_settings():
    for setting in 1, 2:
        model, made = Configured(setting), trainer(IntervalCheckpoint("ckpts"), max_steps=2 * setting)
        with our_warnings() as messages:
            made.fit(model, DataLoader(torch.arange(4.0)), ckpt_path="last")
    assert (model.weight, model.table, model.part[0].weight.requires_grad, model.dropout.p) == (2, 2, False, 0.5)
    assert (made.callback_metrics["kept"], made.callback_metrics["anew"]) == (1.5, 1.5)
    assert ["'table' is made anew, since 'setting' has changed" in each for each in messages] == [True]
