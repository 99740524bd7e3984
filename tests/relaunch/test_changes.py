"""`on_change`."""

import argparse
import dataclasses
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from lightning_ckpt_hooks.relaunch.hyperparameters import described, differences
from tests.kit import Crash, Model, at, batches, contents, crash_after, fit, load, names, our_warnings, trainer
from tests.ranks import launch, on_ranks

pytestmark = pytest.mark.usefixtures("new_years_eve")


class Tuned(Model):
    def __init__(self, lr=0.1, decay=0.0, schedule=None, interval="step", optimizer=torch.optim.AdamW, **saved):
        super().__init__([1] * 9)
        self.save_hyperparameters(saved, logger=False)
        self.lr, self.decay, self.schedule, self.interval, self.make, self.rates = (
            lr,
            decay,
            schedule,
            interval,
            optimizer,
            {},
        )

    def on_train_batch_start(self, *_):
        group = self.trainer.optimizers[0].param_groups[0]
        self.rates[self.global_step] = group["lr"], group["weight_decay"], group["betas"][0]

    def configure_optimizers(self):
        optimizer = self.make([self.count], self.lr, weight_decay=self.decay)
        if self.schedule is None:
            return optimizer
        config = {"scheduler": self.schedule(optimizer, self.trainer.max_epochs * 4), "interval": self.interval}
        return {"optimizer": optimizer, "lr_scheduler": {**config, "monitor": "score"}}


def job(model, epochs, *callbacks, folder="ckpts", on_change="error", **options):
    with our_warnings() as messages, suppress(Crash):
        saver = IntervalCheckpoint(folder, every_n_train_steps=1, keep_last=1, on_change=on_change)
        fit(saver, *callbacks, model=model, max_epochs=epochs, **{"ckpt_path": "last", **options})
    return model.rates, messages


def tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_second_trial_is_refused_on_all_ranks_before_anything_is_written():
    defaults = {"logger": True, "enable_progress_bar": True}
    on_ranks(lambda rank: job(Tuned(width=1, sizes=(1, 2), same=[1], gone=1), 1, **defaults))
    before = tree()
    for outcome in launch(lambda rank: job(Tuned(width=2, sizes=(1, 3), same=(1,), new=1), 1, **defaults)):
        changes = "width from 1 to 2; sizes from [1, 2] to [1, 3]; gone from 1 to None; new from None to 1."
        assert all(each in str(outcome.error) for each in (changes, "`dirpath`", '"apply"', '"ignore"'))
    assert tree() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr": 0.2}, "optimizer 0's lr from 0.1 to 0.2"),
        ({"decay": 0.5}, "optimizer 0's weight_decay from 0 to 0.5"),
        ({"optimizer": torch.optim.Adam}, "optimizer 0 from AdamW to Adam"),
        (
            {"schedule": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 2, 0.3)},
            "scheduler 0's gamma from 0.1 to 0.3",
        ),
        ({"schedule": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 3)}, "scheduler 0's step_size from 2 to 3"),
        ({"schedule": None}, "scheduler 0 from StepLR to None"),
    ],
)
def test_the_optimizers_settings_count_without_being_hyperparameters(options, words):
    first = {"schedule": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 2)}
    job(Tuned(**first), 2, crash_after(5))
    before = contents()
    with pytest.raises(ValueError, match=words):
        job(Tuned(**{**first, **options}), 2)
    assert contents() == before
    assert job(Tuned(**first), 2)[1] == []


def warm_cosine(optimizer, steps):
    parts = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, steps - 3)
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


SCHEDULES = {
    "none": None,
    "chains": lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "from base_lrs": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1)),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "restarts": lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps + 1),
    "sequential": warm_cosine,
    "chained": lambda optimizer, _: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(optimizer, 0.5, 7), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5),
}


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_apply_gives_the_rates_of_a_run_that_had_the_new_settings_all_along(name, interval):
    schedule = {"schedule": SCHEDULES[name], "interval": "epoch" if name == "plateau" else interval}
    job(Tuned(**schedule), 3, crash_after(10))
    moments, seen = load("ckpts/last.ckpt")["optimizer_states"][0]["state"][0], []
    look = at(
        "on_train_start",
        lambda t: seen.append({k: v.item() for k, v in t.optimizers[0].state_dict()["state"][0].items()}),
    )
    rates, messages = job(Tuned(0.4, 0.2, **schedule), 5, look, crash_after(15), on_change="apply")
    assert (seen, messages) == ([{key: each.item() for key, each in moments.items()}], [])
    later, messages = job(Tuned(0.4, 0.2, **schedule), 5)
    expected, _ = job(Tuned(0.4, 0.2, **schedule), 5, folder="whole")
    assert ({**rates, **later}, messages) == ({step: expected[step] for step in range(10, 20)}, [])


@pytest.mark.parametrize("name", ["cosine", "from base_lrs", "sequential"])
def test_a_longer_run_is_no_change_and_apply_gives_it_the_longer_schedule(name):
    for folder in "ckpts", "kept":
        job(Tuned(schedule=SCHEDULES[name], max_epochs=2), 2, folder=folder)
    expected, _ = job(Tuned(schedule=SCHEDULES[name], max_epochs=4), 4, folder="whole")
    _, messages = job(Tuned(schedule=SCHEDULES[name], max_epochs=4), 4, folder="kept")
    assert ["T_max from" in each and "apply" in each for each in messages] == [True] * (name != "from base_lrs")
    rates, _ = job(Tuned(schedule=SCHEDULES[name], max_epochs=4), 4, on_change="apply")
    assert rates == {step: expected[step] for step in range(8, 16)}


def test_apply_keeps_the_plateaus_beside_a_warm_up():
    class WarmsUp(Tuned):
        def configure_optimizers(self):
            optimizer = self.make([self.count], self.lr)
            warm_up = {"scheduler": lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2), "interval": "step"}
            return [optimizer], [warm_up, {"scheduler": SCHEDULES["plateau"](optimizer, 0), "monitor": "score"}]

    job(WarmsUp(), 4, crash_after(13))
    rates, expected = job(WarmsUp(0.4), 5, on_change="apply")[0], job(WarmsUp(0.4), 5, folder="whole")[0]
    assert (rates, rates[13][0]) == ({step: expected[step] for step in range(13, 20)}, 0.1)


def test_apply_takes_another_scheduler_and_refuses_another_optimizer():
    job(Tuned(schedule=SCHEDULES["chains"]), 1)
    with pytest.raises(ValueError, match="has the state of AdamW, which Adam cannot go on from"):
        job(Tuned(optimizer=torch.optim.Adam), 2, on_change="apply")
    rates, _ = job(Tuned(schedule=warm_cosine), 2, on_change="apply")
    assert rates.items() < job(Tuned(schedule=warm_cosine), 2, folder="whole")[0].items()


def test_apply_leaves_what_a_hook_has_done_to_a_rate_that_was_not_changed():
    halve = at("on_train_batch_end", lambda t: t.optimizers[0].param_groups[0].update(lr=0.05), 1)
    job(Tuned(), 1, halve)
    assert job(Tuned(decay=0.3), 2, on_change="apply")[0][4] == (0.05, 0.3, 0.9)


@pytest.mark.parametrize("options", [{"on_change": "ignore"}, {"ckpt_path": "ckpts/last.ckpt"}])
def test_ignore_and_a_named_file_are_as_in_stock_and_apply_can_still_follow(options):
    job(Tuned(a=1), 1)
    assert job(Tuned(0.2, a=2), 2, **options) == (dict.fromkeys(range(4, 8), (0.1, 0, 0.9)), [])
    assert job(Tuned(0.2, a=2), 3) == (dict.fromkeys(range(8, 12), (0.1, 0, 0.9)), [])
    assert job(Tuned(0.2, a=2), 4, on_change="apply")[0][12] == (0.2, 0, 0.9)


@pytest.mark.parametrize(
    ("first", "second", "goes_on"),
    [
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, True),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7"}, False),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, False),
        ({"TORCHELASTIC_RUN_ID": "a"}, {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_RESTART_COUNT": "1"}, True),
        (
            {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_ERROR_FILE": "/tmp/a/attempt_0/0/error.json"},
            {"TORCHELASTIC_RESTART_COUNT": "1", "TORCHELASTIC_ERROR_FILE": "/tmp/b/attempt_1/0/error.json"},
            False,
        ),
    ],
)
def test_a_restart_of_the_same_job_goes_on_with_a_warning(first, second, goes_on):
    os.environ.update(first)
    job(Tuned(seed=1), 1)
    os.environ.update(second)
    if goes_on:
        assert ["seed from 1 to 2" in each for each in job(Tuned(seed=2), 2)[1]] == [True]
    else:
        with pytest.raises(ValueError, match="seed from 1 to 2"):
            job(Tuned(seed=2), 2)


def test_what_training_or_the_tuner_does_to_the_hyperparameters_is_no_change():
    job(Tuned(level=1), 1, at("on_train_start", lambda t: t.lightning_module.hparams.update(level=2)))
    assert job(Tuned(level=1), 2)[1] == []
    for epochs, least in (1, 1e-4), (2, 1e-2):
        model, made = Tuned(), trainer(IntervalCheckpoint("tuned"), max_epochs=epochs)
        Tuner(made).lr_find(model, batches(20), batches(1), min_lr=least, num_training=15, early_stop_threshold=None)
        made.fit(model, batches(4), batches(1), ckpt_path="last")
    assert made.ckpt_path.endswith("step=4.ckpt")


@pytest.mark.parametrize(
    "first", [lambda: ModelCheckpoint("ckpts"), lambda: BestCheckpoint("ckpts", monitor="score", mode="max")]
)
def test_a_stock_file_and_a_trainer_without_the_argument_only_warn(first):
    fit(saver := first(), model=Tuned(a=1), max_epochs=1)
    second = first() if isinstance(saver, BestCheckpoint) else IntervalCheckpoint("ckpts")
    with pytest.warns(UserWarning, match="a from 1 to 2"):
        assert fit(second, model=Tuned(a=2), max_epochs=2, ckpt_path="last").global_step == 8


def test_apply_works_from_a_stock_file():
    fit(ModelCheckpoint("ckpts"), model=Tuned(schedule=SCHEDULES["chains"]), max_epochs=1)
    rates, _ = job(Tuned(0.2, 0.1, SCHEDULES["chains"]), 2, on_change="apply")
    assert rates[4] == (pytest.approx(0.2 * 0.9**4), 0.1, 0.9)


@dataclasses.dataclass
class Config:
    size: int


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [torch.float16, torch.float32][n],
        lambda n: [nn.ReLU, nn.GELU][n],
        lambda n: partial(torch.optim.SGD, lr=n),
        lambda n: nn.Dropout(n / 4),
        lambda n: argparse.Namespace(sizes=np.arange(99) * n, marker=object()),
        lambda n: OmegaConf.create({"a": [{"b": n}], "c": "???", "d": "${nowhere}"}),
        lambda n: ["org/bert-base", "org/bert-large"][n],
        lambda n: {"model_name_or_path": ["bert", "gpt2"][n]},
        lambda n: {"seed": 20240101 + n, "warmup_steps": 1},
        lambda n: {"warmup_steps": n},
        lambda n: f"fold_{n}_2026-12-30",
        lambda n: f"202{n}-07-01",
        lambda n: [nn.Sequential(nn.ReLU()), Model()][n],
        lambda n: torch.ones(3000, 300) * n,
        lambda n: {"_target_": f"torch.nn.Conv{n}d"},
        lambda n: {"class_path": f"torch.nn.Conv{n}d"},
        lambda n: f"timm/resnet50.a{n}_in1k",
        lambda n: {"checkpoint": ["bert-base-cased", "bert-base-uncased"][n]},
        lambda n: {"aug_profile": "ab"[n]},
        lambda n: f"80/1{n}/10",
        lambda n: {"n_steps": n + 1},
        Config,
    ],
)
def test_these_are_changes(make):
    first, same, other = (described({"a": make(n)}) for n in (0, 0, 1))
    assert (differences(first, same), len(differences(first, other))) == ({}, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"a": Path(f"data{n}"), "b": f"/scratch/{n}/data", "c": f"s3://b{n}", "data_dir": f"d{n}"},
        lambda n: {"a": [f"data/{n}.csv"], "b": [None, "./x"][n], "ckpt_path": [None, "last"][n]},
        lambda n: {"a": f"run_2026-12-3{n}_10-0{n}-00", "b": f"Dec3{n}_10-11-12", "c": f"x-2026123{n}T1011"},
        lambda n: {"num_workers": n, "loader": {"workers": n}, "trainer": {"max_epochs": n, "devices": n}},
        lambda n: dict.fromkeys(["device", "gpu", "n_jobs", "num_cpus", "nworkers", "wandb_id", "slurm_job_id"], n),
        lambda n: {"timestamp": n, "max_epoch": n, "a": f"out/{n}", "b": f"{n}.ckpt", "steps": 100 * (n + 1)},
        lambda n: {"max_steps": n, "epochs": n, "run_name": f"sunny-{n}", "_instantiator": n},
        lambda n: {
            "a": [IntervalCheckpoint(keep_last=n + 1)],
            "b": object(),
            "c": lambda: n,
            "d": nn.Sequential(nn.ReLU()),
        },
        lambda n: {
            "a": [1, 1.0][n],
            "b": [(1, 2), [1, 2]][n],
            "c": float("nan"),
            "d": {"x", "y"},
            **[{}, {"e": None}][n],
        },
    ],
)
def test_these_are_no_changes(make):
    assert differences(described(make(0), [100]), described(make(1), [200])) == {}


def test_the_datamodules_hyperparameters_count():
    class Data(L.LightningDataModule):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return batches(2, self.hparams.size)

    trainer(IntervalCheckpoint("ckpts"), max_epochs=1).fit(Model(), Data(1), ckpt_path="last")
    with pytest.raises(ValueError, match="size from 1 to 2"):
        trainer(IntervalCheckpoint("ckpts"), max_epochs=2).fit(Model(), Data(2), ckpt_path="last")
    assert len(names()) == 2
