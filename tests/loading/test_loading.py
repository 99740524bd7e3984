"""The same command goes on."""

import argparse
import datetime
import decimal
import enum
import fractions
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging
from torch import nn
from torchmetrics import MeanMetric

from lightning_ckpt_hooks import CheckpointLoader, ExactResume, IntervalCheckpoint, list_checkpoints
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.torch_state.copies import copied_to
from tests.kit import LIGHTNING, Crash, Model, at, batches, crash_after, fit, our_warnings, trainer

STRICT = pytest.mark.skipif(LIGHTNING < (2, 6), reason="older versions load any object")


class Colour(enum.Enum):
    RED, BLUE = 1, 2


class Configured(Model):
    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters(options, logger=False)


def launch(epochs, weights_only=None, **hyperparameters):
    with our_warnings() as messages:
        made = trainer(IntervalCheckpoint("ckpts"), max_epochs=epochs)
        given = {} if weights_only is None else {"weights_only": weights_only}
        made.fit(Configured(**hyperparameters), batches(2), ckpt_path="last", **given)
    return made, messages


def inert():
    from omegaconf import OmegaConf

    return {
        "path": Path("data"),
        "namespaces": [argparse.Namespace(a=Path("b")), types.SimpleNamespace(a=1)],
        "times": (datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
        "numbers": [decimal.Decimal("0.1"), fractions.Fraction(1, 3), float("nan"), torch.ones(2)],
        "ranges": [slice(1, 2), range(3), frozenset("a"), {1}],
        "numpy": [np.float32(2), np.int64(3), np.arange(3.0), np.array(["a"])],
        "hydra": OmegaConf.create({"a": [1, 2.0, {"b": "c"}], "d": "${a}", "e": None}),
    }


def test_inert_hyperparameters_load_everywhere_without_a_word():
    allowed = set(torch.serialization.get_safe_globals())
    assert launch(1, **inert())[1] == []
    made, messages = launch(2, **inert())
    assert (Path(made.ckpt_path).name, messages) == ("epoch=0-step=2.ckpt", [])
    assert made.test(Model(), batches(1), ckpt_path="last", verbose=False) == [{"count": 4}]
    assert fit(CheckpointLoader("ckpts/last.ckpt"), max_steps=1).lightning_module.count == 5
    assert main(["export", "ckpts", "out.pt", "--latest"]) == 0
    assert set(torch.serialization.get_safe_globals()) == allowed


@STRICT
@pytest.mark.parametrize(
    ("value", "name"), [(Colour.RED, "test_loading.Colour"), (defaultdict(int, a=1), "defaultdict")]
)
def test_another_type_is_named_at_the_first_save_and_never_loaded(value, name):
    _, messages = launch(3, other=value)
    assert [name in each and "add_safe_globals" in each for each in messages] == [True]
    with pytest.raises(Exception, match="Weights only load failed"):
        launch(4, other=value)


@STRICT
def test_each_cure_ends_the_warning():
    assert launch(1, weights_only=False, colour=Colour.RED)[1] == []
    with torch.serialization.safe_globals([Colour, Path().__class__]):
        assert launch(2, colour=Colour.RED)[1] == []
        assert Path().__class__ in torch.serialization.get_safe_globals()


def test_the_loader_takes_other_types_only_when_told_to():
    torch.save({"state_dict": Model().state_dict() | {"count": torch.tensor(7.0)}, "colour": Colour.RED}, "w.pt")
    with pytest.raises(RuntimeError, match=r"Colour.*pass `weights_only=False`"):
        fit(CheckpointLoader("w.pt"), max_steps=1)
    assert fit(CheckpointLoader("w.pt", weights_only=False), max_steps=1).lightning_module.count == 8


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mean = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), MeanMetric()

    def forward(self, batch):
        return self.layers(batch)


class MaybeCompiled(Model):
    def __init__(self, compiled):
        super().__init__()
        self.part = torch.compile(Part(), backend="eager") if compiled else Part()

    def training_step(self, batch, batch_idx):
        loss = self.part(batch + torch.rand(2, 2)).square()[0, 0]
        self.part.mean.update(loss.detach())
        self.log("mean", self.part.mean, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.part.parameters(), 0.1)


@pytest.mark.parametrize("first", [True, False])
def test_a_submodule_is_compiled_in_one_launch_only(first):
    def run(folder, compiled, *others):
        torch.manual_seed(0)
        model, saver = MaybeCompiled(compiled), IntervalCheckpoint(folder, every_n_train_steps=1)
        made = fit(saver, ExactResume(), *others, model=model, train=batches(4, 2), max_epochs=1, ckpt_path="last")
        return [each.tolist() for each in model.state_dict().values()], made.callback_metrics["mean"]

    with pytest.raises(Crash):
        run("ckpts", first, crash_after(2))
    assert run("ckpts", not first) == run("straight", False)


class Unfreezes(BaseFinetuning):
    def freeze_before_training(self, module):
        pass

    def finetune_function(self, module, epoch, optimizer):
        pass


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("make", [Unfreezes, lambda: StochasticWeightAveraging(0.1, 1)])
def test_callbacks_that_store_names_of_weights_are_compiled_in_one_launch_only(make, first):
    for epochs, compiled in (1, first), (4, not first):
        options = {"model": MaybeCompiled(compiled), "train": batches(2, 2), "max_epochs": epochs}
        made = fit(IntervalCheckpoint("ckpts"), make(), ckpt_path="last", **options)
    assert (made.ckpt_path is not None, made.global_step >= 8) == (True, True)


@STRICT
def test_a_type_that_comes_later_is_named_too():
    model = Model()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(late=model.global_step > 4 and Colour.RED)
    with our_warnings() as messages:
        fit(IntervalCheckpoint("ckpts"), model=model, max_epochs=4)
    assert ["Colour" in each for each in messages] == [True]


def test_weights_of_64_bits_are_not_rounded():
    def run(epochs):
        third = at("on_train_batch_end", lambda trainer: trainer.lightning_module.count.data.fill_(1 / 3), 4)
        made = fit(IntervalCheckpoint("ckpts"), third, precision="64-true", max_epochs=epochs, ckpt_path="last")
        return made.lightning_module.count.item()

    assert [run(1), run(2)] == [1 / 3, 1 / 3 + 1 + 1 + 1 + 1]


def test_a_float64_value_is_not_moved_to_mps_which_has_none():
    moved = copied_to({"score": torch.tensor(0.1, dtype=torch.float64)}, torch.device("mps"))["score"]
    assert (moved.device.type, moved.item()) == ("cpu", 0.1)


@pytest.mark.parametrize(("before", "after"), [(1, None), (None, 1), ([batches(1)] * 2, 1)])
def test_the_validation_may_be_another_in_the_next_launch(before, after):
    options = {"max_epochs": 2, "val_check_interval": 2}
    fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), val=before, **options)
    for point in list_checkpoints("ckpts"):
        model = Model()
        fit(IntervalCheckpoint(f"from-{point.step}"), model=model, val=after, ckpt_path=point.path, **options)
        assert model.count == 8
