import math
import os

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_ckpt_hooks import (
    BestCheckpoint,
    IntervalCheckpoint,
    LogReducer,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from tests.kit import Crash, Model, at, batches, count_in, crash_after, fit, load, names, our_warnings, trainer
from tests.ranks import launch, on_ranks

NAN, INF = math.nan, math.inf


def best(mode="max", **options):
    return BestCheckpoint("ckpts", **{"monitor": "score", "mode": mode, **options})


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([NAN, -1, -1, -7, -3], {"mode": "max"}, [1]),
        ([NAN, -1, -1, -7, -3], {"mode": "min"}, [3]),
        ([NAN, -1, -1, -7, -3], {"ties": "last"}, [2]),
        ([INF, 0, -INF], {"mode": "max", "save_top_k": 3}, [1]),
        ([-INF, 0, 1], {"mode": "min"}, [1]),
        ([3, 1, 4, 1, 5, 2], {"save_top_k": 3}, [0, 2, 4]),
        ([3, 1, 4], {"save_top_k": -1}, [0, 1, 2]),
        ([3, 1, 4], {"save_top_k": 0}, []),
        ([0.7, 0.75, 0.8, 0.81, 0.85], {"min_delta": 0.1}, [3]),
        ([NAN, NAN], {}, []),
    ],
)
def test_ranking(scores, options, epochs):
    saver = best(**options)
    fit(saver, model=Model(scores))
    files = list_checkpoints("ckpts")
    assert [each.epoch for each in files] == epochs
    assert [count_in(each) for each in files] == [4 * (epoch + 1) for epoch in epochs]
    assert (saver.best_model_path or None) == best_checkpoint("ckpts")
    assert set(saver.best_k_models) == {each.path for each in files}


@pytest.mark.parametrize("name", ["val/acc", "../../up", "/abs", "a{b}:c\\d", "x" * 400])
def test_no_metric_name_leaves_the_folder(name):
    fit(best(monitor=name), model=Model([0.93125], name))
    assert os.listdir() == ["ckpts"]
    assert len(names()) == 1
    assert os.path.isfile(f"ckpts/{names()[0]}")


def test_default_name_and_closing_line(capsys):
    saver = best(monitor="val/acc")
    fit(saver, model=Model([0.5, 0.9312, 0.6], "val/acc"))
    assert names() == ["best-epoch=1-step=8-val_acc=0.9312.ckpt"]
    assert capsys.readouterr().out == f"Best val/acc: 0.9312 at epoch 1, in {saver.best_model_path}\n"


def test_a_fixed_name_is_replaced_in_place():
    fit(best(filename="best"), model=Model([1, 3, 2]))
    assert names() == ["best.ckpt"]
    assert count_in("ckpts/best.ckpt") == 8


class Uneven(Model):
    """Rank 0 scores one sample and rank 1 three."""

    def __init__(self, how):
        super().__init__()
        self.how, self.mean = how, MeanMetric()

    def validation_step(self, batch, batch_idx):
        value = [(1.0, 9.0), (8.0, 2.0), (1.0, 6.0)][self.current_epoch][self.global_rank]
        if self.how == "torchmetrics":
            self.mean.update(torch.full((len(batch),), value))
            self.log("score", self.mean)
        else:
            self.log("score", value, sync_dist=self.how == "sync_dist")


@pytest.mark.parametrize("how", ["plain", "sync_dist", "reducer", "torchmetrics"])
@pytest.mark.parametrize("one_batch", [True, False])
def test_the_value_is_global_and_weighted(how, one_batch):
    def work(rank):
        saver, samples = best("min"), 1 + 2 * rank
        loader = batches(1, samples) if one_batch else batches(samples)
        fit(saver, *[LogReducer()] * (how == "reducer"), model=Uneven(how), val=loader, max_epochs=3)
        return saver.best_model_path, saver.best_model_score.item()

    path = os.path.abspath("ckpts/best-epoch=1-step=8-score=3.5000.ckpt")
    assert on_ranks(work) == [(path, 3.5)] * 2
    assert names() == [os.path.basename(path)]


@pytest.mark.parametrize("logger_rank", [0, 1])
def test_a_value_that_one_rank_logs(logger_rank):
    def work(rank):
        saver = best()
        fit(saver, model=Model([1, 3, 2] if rank == logger_rank else ()), val=1, max_epochs=3)
        return saver.best_model_score.item()

    assert on_ranks(work) == [3, 3]


def test_a_value_from_a_callback_that_only_rank_0_has():
    def work(rank):
        late = LambdaCallback(on_train_epoch_end=lambda made, module: module.log("late", 2.0, rank_zero_only=True))
        saver = best(monitor="late")
        fit(saver, *[late] * (rank == 0), model=Model([1, 1]))
        return saver.best_model_score.item()

    assert on_ranks(work) == [2, 2]


def test_an_old_value_is_not_judged_again():
    fit(best(ties="last", save_top_k=-1), model=Model([0, 1, 0, 1, 0]), check_val_every_n_epoch=2)
    assert [each.epoch for each in list_checkpoints("ckpts")] == [1, 3]


def test_a_name_that_training_logs_too_means_the_validation_value():
    class Both(Model):
        def training_step(self, batch, batch_idx):
            self.log("score", 0.01)
            return -self.count

    saver = best("min")
    fit(saver, model=Both([0, 5, 0, 1, 0, 3]), check_val_every_n_epoch=2)
    assert (count_in(saver.best_model_path), saver.best_model_score) == (16, 1)


def test_the_mean_of_a_resumed_part_of_an_epoch_is_not_judged():
    class Dips(Model):
        def training_step(self, batch, batch_idx):
            self.log("score", [4.0, 4.0, 4.0, 0.0][batch_idx] - self.current_epoch, on_epoch=True)
            return -self.count

    saver = best("min")
    with pytest.raises(Crash):
        fit(saver, IntervalCheckpoint("ckpts", every_n_train_steps=3), crash_after(3), model=Dips(), max_epochs=2)
    fit(saver, model=Dips(), max_epochs=2, ckpt_path="last")
    assert saver.best_model_score == 2


def test_sanity_checks_do_not_count():
    class Lucky(Model):
        def validation_step(self, batch, batch_idx):
            self.log("score", 99.0 if self.trainer.sanity_checking else 1.0)

    fit(best(), model=Lucky(), val=2, max_epochs=1)
    assert names() == ["best-epoch=0-step=4-score=1.0000.ckpt"]


class ByStep(Model):
    def training_step(self, batch, batch_idx):
        self.log("train", -abs(self.global_step - 4.0), on_step=True, on_epoch=True)
        self.log("last", -abs(self.global_step - 7.0))
        return -self.count

    def validation_step(self, batch, batch_idx):
        self.log("score", -abs(self.count.item() - 6))

    def on_train_epoch_end(self):
        self.log("late", -abs(self.current_epoch - 2.0))


@pytest.mark.parametrize(
    ("options", "step", "score"),
    [
        ({"monitor": "score"}, 6, 0),
        ({"monitor": "score", "every_n_train_steps": 5}, 6, 0),
        ({"monitor": "train", "every_n_train_steps": 3}, 6, -1),
        ({"monitor": "train_step", "every_n_train_steps": 1}, 5, 0),
        ({"monitor": "train"}, 8, -1.5),
        ({"monitor": "train_epoch", "every_n_train_steps": 3}, 8, -1.5),
        ({"monitor": "last"}, 8, 0),
        ({"monitor": "late"}, 12, 0),
    ],
)
def test_each_kind_of_value_is_judged_when_it_is_fresh(options, step, score):
    saver = best(**options)
    fit(saver, model=ByStep(), val=1, val_check_interval=2, max_epochs=4)
    assert (count_in(saver.best_model_path), saver.best_model_score) == (step, score)


def test_the_file_holds_the_weights_from_before_a_hook_changed_them():
    class Prunes(Model):
        def on_train_epoch_end(self):
            self.count.data += 100
            self.part[0].bias.data.fill_(self.count)

    saver, export = best(), SubmoduleSaver("ckpts", submodule="part", monitor="score", mode="max")
    fit(saver, export, IntervalCheckpoint("ckpts"), model=Prunes([1, 2]))
    assert count_in(saver.best_model_path) == 108
    assert load("ckpts/part-best.pt")["0.bias"][0] == 104
    assert count_in(latest_checkpoint("ckpts")) == 208


def test_one_of_several_validation_loaders():
    fit(best(monitor="score/dataloader_idx_1"), model=Model([1, 2, 0]), val=[batches(1), batches(2)], max_epochs=3)
    assert names() == ["best-epoch=1-step=8-score_dataloader_idx_1=2.0000.ckpt"]


def test_the_ranking_carries_over_a_resume_from_an_older_file():
    scores = [5, 1, 9, 7, 6, 2]
    with pytest.raises(Crash):
        fit(best(save_top_k=2), IntervalCheckpoint("ckpts"), crash_after(12), model=Model(scores))
    saver = best(save_top_k=2)
    fit(saver, IntervalCheckpoint("ckpts"), model=Model(scores), ckpt_path="ckpts/epoch=0-step=4.ckpt")
    assert sorted(map(float, saver.best_k_models.values())) == [7, 9]
    assert len([name for name in names() if name.startswith("best")]) == 2


def test_a_misspelt_monitor_fails_on_every_rank_after_the_first_validation():
    def work(rank):
        seen = at("on_train_batch_end", lambda trainer: open(f"step-{trainer.global_step}", "w").close())
        fit(best(monitor="val_acc"), seen, model=Model([1, 1], "val/acc"), val_check_interval=2)

    for outcome in launch(work):
        assert "monitors 'val_acc', which was not logged. Logged: 'val/acc'. Did you mean 'val/acc'?" in str(
            outcome.error
        )
    assert not os.path.exists("step-3")


def test_a_misspelt_training_monitor_fails_at_its_first_step():
    made = trainer(best(monitor="los", every_n_train_steps=2), max_epochs=1)
    model = Model()
    model.training_step = lambda batch, batch_idx: model.log("loss", 1.0) or -model.count
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        made.fit(model, batches(9))
    assert made.global_step == 2


def test_a_run_that_ends_before_its_first_validation_warns():
    with our_warnings() as messages:
        fit(best(), model=Model([1, 1]), check_val_every_n_epoch=5)
    assert messages == ["BestCheckpoint monitors 'score', but training ended before it had a value to judge."]


@pytest.mark.parametrize("order", [1, -1])
def test_best_is_found_in_any_order_and_by_a_new_trainer(order):
    def callbacks():
        return [IntervalCheckpoint(), BestCheckpoint(monitor="score", mode="max")][::order]

    first = fit(*callbacks(), model=Model([1, 3, 2]))
    assert count_in(first.checkpoint_callback.best_model_path) == 8
    assert first.checkpoint_callback.best_model_score == 3
    for made in first, trainer(*callbacks()):
        assert made.test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]
        assert made.test(Model(), batches(1), ckpt_path="last", verbose=False) == [{"count": 12}]


def test_best_without_a_file_is_an_error():
    with pytest.raises(ValueError, match="found no checkpoint ranked by 'score'"):
        trainer(best()).test(Model(), DataLoader([0]), ckpt_path="best")


def test_two_monitors_in_one_folder():
    fit(best(monitor="score"), best(monitor="late"), model=ByStep(), val=1, max_epochs=4)
    assert [count_in(best_checkpoint("ckpts", each)) for each in ("score", "late")] == [4, 12]
    with pytest.raises(ValueError, match="'late', 'score'"):
        best_checkpoint("ckpts")
    with pytest.raises(ValueError, match="Did you mean 'score'"):
        best_checkpoint("ckpts", "scor")


@pytest.mark.parametrize(
    "options",
    [{"mode": "auto"}, {"ties": "both"}, {"min_delta": -1}, {"min_delta": NAN}, {"save_top_k": -2}, {"monitor": ""}],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        best(**options)
