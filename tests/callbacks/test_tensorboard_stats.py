import os

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_ckpt_hooks import TensorBoardStats
from tests.kit import Model, at, fit
from tests.ranks import on_ranks


class Plays(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", self.global_step + 2.0 * self.global_rank)
        self.log("env_steps", 100.0 * (self.global_step + 1))
        return -self.count


def events(folder):
    found = EventAccumulator(folder, {"histograms": 0}).Reload()
    scalars = {
        tag: [(e.step, e.value) for e in found.Scalars(tag)] for tag in found.Tags()["scalars"] if tag != "hp_metric"
    }
    histograms = {
        tag: [(e.step, e.histogram_value.max) for e in found.Histograms(tag)] for tag in found.Tags()["histograms"]
    }
    return scalars, histograms


@pytest.mark.parametrize("own_folder", [True, False])
def test_means_rates_axis_and_histograms_from_rank_0(own_folder):
    def work(rank):
        stats = TensorBoardStats(
            every_n_train_steps=2, axis="env_steps", histograms=True, log_dir="tb" if own_folder else None
        )
        hand = at(
            "on_train_batch_end", lambda t: stats.add_histogram("q", torch.tensor([rank + 7, torch.nan]).bfloat16()), 3
        )
        fit(stats, hand, model=Plays(), max_epochs=1, logger=not own_folder and TensorBoardLogger(".", "", "tb"))

    on_ranks(work)
    scalars, histograms = events("tb")
    assert scalars == {
        "mean/loss": [(2, 1.5), (4, 3.5)],
        "mean/env_steps": [(2, 150), (4, 350)],
        "lr": [(2, 1), (4, 1)],
        "by_env_steps/loss": [(200, 1.5), (400, 3.5)],
        "by_env_steps/lr": [(200, 1), (400, 1)],
    }
    assert (histograms["q"], histograms["weights/count"]) == ([(3, 7)], [(2, 2), (4, 4)])
    assert len([name for name in os.listdir("tb") if name.startswith("events")]) == 1


def test_it_needs_somewhere_to_write():
    with pytest.raises(ValueError, match="needs a TensorBoardLogger"):
        fit(TensorBoardStats(), max_epochs=1)


def test_a_misspelt_axis():
    with pytest.raises(ValueError, match="Did you mean 'env_steps'"):
        fit(TensorBoardStats(every_n_train_steps=1, axis="env_step", log_dir="tb"), model=Plays(), max_epochs=1)
