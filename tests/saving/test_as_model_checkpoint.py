"""Our savers beside a stock `ModelCheckpoint`, as other tools see them."""

import os
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, LogPrinter, SubmoduleSaver, list_checkpoints
from tests.kit import ListLogger, Model, batches, fit, names, our_warnings, trainer
from tests.ranks import on_ranks


@pytest.mark.parametrize(("mode", "top_k"), [("max", 2), ("min", 1), ("min", -1), ("max", 9)])
def test_the_members_say_what_a_stock_savers_do(mode, top_k):
    def members(kind, folder):
        saver = kind(folder, monitor="score", mode=mode, save_top_k=top_k, filename="{epoch}-{score:.1f}")
        made = fit(saver, model=Model([3, 1, 4, 2]))
        saver.to_yaml()
        found = [
            saver.kth_best_model_path,
            saver.kth_value.item(),
            yaml.safe_load(Path(folder, "best_k_models.yaml").read_text()),
            saver.format_checkpoint_name({"epoch": torch.tensor(2), "score": torch.tensor(0.25)}, ver=3),
            saver.format_checkpoint_name({"step": 7}, "{step:03d}"),
            saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST),
            [saver.file_exists(each, made) for each in (saver.best_model_path, "nothing")],
            [bool(saver.check_monitor_top_k(made, torch.tensor(each))) for each in (0.0, 2.5, 9.0)],
        ]
        return repr(found).replace(os.path.realpath(folder), "")

    assert members(BestCheckpoint, "ours") == members(ModelCheckpoint, "stock")


@pytest.mark.parametrize("make", [IntervalCheckpoint, lambda: BestCheckpoint(monitor="score", mode="max")])
def test_no_public_member_is_missing(make):
    saver = make()
    for _ in "before", "after":
        assert [name for name in dir(ModelCheckpoint()) if name[0] != "_" and not hasattr(saver, name)] == []
        fit(saver, model=Model([1]))
    saver.to_yaml("k.yaml")
    assert len(yaml.safe_load(Path("k.yaml").read_text())) == bool(saver.monitor)


def test_names_without_the_metrics_names():
    savers = [
        IntervalCheckpoint("ckpts", filename="epoch_{epoch:03d}", auto_insert_metric_name=False),
        BestCheckpoint("ckpts", monitor="score", mode="max", auto_insert_metric_name=False),
    ]
    fit(*savers, model=Model([1, 0]))
    assert names() == ["best-0-4-1.0000.ckpt", "epoch_000.ckpt", "epoch_001.ckpt", "last.ckpt"]


@pytest.mark.parametrize("scores", [(), (1, 1, 1)])
@pytest.mark.parametrize(
    ("monitor", "every", "steps"), [("epoch", None, [8, 12]), ("step", None, [8, 12]), ("step", 5, [5, 10])]
)
def test_the_counters_as_monitors(monitor, every, steps, scores):
    with our_warnings() as messages:
        saver = BestCheckpoint("ckpts", monitor=monitor, mode="max", save_top_k=2, every_n_train_steps=every)
        fit(saver, model=Model(scores), max_epochs=3)
    assert ([each.step for each in list_checkpoints("ckpts")], messages) == (steps, [])


def test_a_logged_value_wins_over_the_counter():
    fit(BestCheckpoint("ckpts", monitor="step", mode="max"), model=Model([1, 3, 2], name="step"))
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [(8, 3)]


def test_assignments_that_take_effect():
    saver = BestCheckpoint("ckpts", monitor="other", mode="min")
    saver.monitor, saver.mode, saver.filename, saver.save_top_k = "score", "max", "b{epoch}", 2
    saver.auto_insert_metric_name = False
    with our_warnings() as messages:
        fit(saver, model=Model([3, 1, 2]))
    assert (names(), messages) == (["b0.ckpt", "b2.ckpt"], [])


@pytest.mark.parametrize("in_class", [False, True])
@pytest.mark.parametrize(
    "name",
    ["FILE_EXTENSION", "CHECKPOINT_NAME_LAST", "_save_checkpoint", "format_checkpoint_name", "_every_n_train_steps"],
)
def test_what_is_ignored_gives_a_warning(name, in_class):
    saver = type("Mine", (IntervalCheckpoint,), {name: "x"} if in_class else {})("ckpts")
    if not in_class:
        setattr(saver, name, "x")
    with our_warnings() as messages:
        fit(saver, max_epochs=1)
    assert [f"ignores your {name!r}." in each for each in messages] == [True]


def test_a_trainers_own_save_checkpoint_and_attributes_that_are_only_shown():
    class Mine(L.Trainer):
        def save_checkpoint(self, *args, **kwargs):
            raise AssertionError

    saver = IntervalCheckpoint("ckpts")
    saver.save_top_k = 2
    with our_warnings() as messages:
        saver.best_k_models = {}
        Mine(callbacks=[saver], max_epochs=1, accelerator="cpu").fit(Model(), batches(2))
    assert "`best_k_models`" in messages[0]
    assert "'save_top_k', 'Mine.save_checkpoint'" in messages[1]


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", self.count / 3, on_epoch=True, batch_size=1)
        return -self.count


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}])
def test_the_relaunch_of_a_finished_job_has_its_last_values(limit):
    def work(rank):
        runs = [
            fit(IntervalCheckpoint("ckpts"), model=Logging([5, 7, 0]), ckpt_path="last", **{"max_epochs": 9, **limit})
            for _ in range(2)
        ]
        return [{name: (each.item(), str(each.dtype)) for name, each in run.callback_metrics.items()} for run in runs]

    for first, second in on_ranks(work):
        assert first == second
        assert first.keys() >= {"loss", "loss_epoch", "score"}


class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.1)


@pytest.mark.data
def test_with_finetuning_scheduler():
    from finetuning_scheduler import FinetuningScheduler, FTSCheckpoint, FTSEarlyStopping

    def tune(*savers):
        made = trainer(FinetuningScheduler(), FTSEarlyStopping("val_loss", patience=1), *savers, max_epochs=9)
        made.fit(Tuned(), batches(4), batches(1))
        return made

    for others in [], [LogPrinter()]:
        with pytest.raises(ValueError, match="save with its `FTSCheckpoint`"):
            tune(*others, IntervalCheckpoint("ckpts"))
    alone = tune(FTSCheckpoint("alone", monitor="val_loss"))
    beside = tune(FTSCheckpoint("beside", monitor="val_loss"), LogPrinter(), SubmoduleSaver("parts", submodule="net"))
    assert (beside.global_step, "net-final.pt" in names("parts")) == (alone.global_step, True)


def test_a_hook_that_chooses_when_to_save_gives_a_warning():
    class AfterWarmUp(BestCheckpoint):
        def on_validation_end(self, trainer, pl_module):
            if trainer.current_epoch > 1:
                super().on_validation_end(trainer, pl_module)

        def on_train_epoch_end(self, trainer, pl_module):
            print("only a hook")

    with our_warnings() as messages:
        fit(AfterWarmUp("ckpts", monitor="score", mode="max"), model=Model([1]))
    assert ["ignores your 'super().on_validation_end'." in each for each in messages] == [True]


def test_a_logger_learns_the_step_of_the_latest_save():
    """As `LitLogger` asks for it."""

    class Asks(ListLogger):
        def after_save_checkpoint(self, saver):
            self.rows.append(saver._last_global_step_saved)

        def log_metrics(self, metrics, step=None):
            pass

    def steps(saver):
        return sorted(set(fit(saver, model=Model([1, 3, 2]), logger=Asks()).logger.rows))

    best = {"monitor": "score", "mode": "max"}
    assert steps(BestCheckpoint("best", **best)) == steps(ModelCheckpoint("stock", **best)) == [4, 8]
    assert steps(IntervalCheckpoint("interval")) == [4, 8, 12]
