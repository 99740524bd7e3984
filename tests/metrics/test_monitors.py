"""A monitor takes what a stock `ModelCheckpoint` takes, and a stock `EarlyStopping` stays stopped."""

import os
import time

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, EarlyStopper, IntervalCheckpoint
from tests.kit import Model, at, count_in, fit, names, our_warnings
from tests.ranks import on_ranks

SCORES = [1.0, 5.0, 2.0]


def best(monitor="score"):
    return BestCheckpoint("ckpts", monitor=monitor, mode="max")


def puts(hook, value):
    return at(hook, lambda made: made.callback_metrics.update(score=value(made)))


@pytest.mark.parametrize(
    ("hook", "val"),
    [("on_validation_epoch_end", 1), ("on_validation_end", 1), ("on_train_epoch_end", 1), ("on_train_epoch_end", None)],
)
def test_a_value_that_is_put_into_callback_metrics(hook, val):
    ours, stock = best(), ModelCheckpoint("stock", monitor="score", mode="max", save_on_train_epoch_end=True)
    with our_warnings() as messages:
        fit(puts(hook, lambda made: torch.tensor(SCORES[made.current_epoch])), ours, stock, val=val, max_epochs=3)
    assert (count_in(ours.best_model_path), ours.best_model_score, messages) == (8, 5, [])
    assert count_in(stock.best_model_path) == 8


def test_such_a_value_is_the_mean_over_the_ranks_and_is_judged_once():
    def work(rank):
        saver, stopper = best(), EarlyStopper(monitor="score", mode="max", patience=1)
        put = at("on_train_epoch_end", lambda made: made.callback_metrics.update(score=1.0 + rank), step=4)
        return fit(put, saver, stopper, max_epochs=3).global_step, saver.best_model_score

    assert on_ranks(work) == [(12, 1.5)] * 2


def test_also_after_a_placeholder_that_was_logged_at_the_start():
    saver, model = BestCheckpoint("ckpts", monitor="score", mode="min"), Model()
    model.on_train_start = lambda: model.log("score", 0.0)
    fit(puts("on_validation_end", lambda made: 9 - SCORES[made.current_epoch]), saver, model=model, val=1, max_epochs=3)
    assert saver.best_model_score == 4


class WarmsUp(Model):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", 1.0)
        return -self.count

    def on_train_epoch_end(self):
        if self.current_epoch >= 2:
            self.log("probe", SCORES[self.current_epoch - 2])


def test_a_value_that_comes_after_a_warm_up():
    saver = best("probe")
    with our_warnings() as messages:
        fit(saver, model=WarmsUp(), max_epochs=5)
    assert (count_in(saver.best_model_path), messages) == (16, [])


@pytest.mark.parametrize("options", [{}, {"val": 1, "limit_val_batches": 0}])
def test_a_fit_without_validation_finishes_with_one_warning(options):
    monitors = best("val_loss"), EarlyStopper(monitor="val_loss", mode="min")
    with our_warnings() as messages:
        assert fit(*monitors, model=WarmsUp(), max_epochs=2, **options).global_step == 8
    assert ["'val_loss', which was not logged" in each for each in messages] == [True]


@pytest.mark.parametrize(("name", "val"), [("train/loss", None), ("trian_loss", None), ("val_loss", 1)])
def test_a_typo_or_a_name_that_no_validation_logs_fails_in_the_first_epoch(name, val):
    model = WarmsUp()
    with pytest.raises(ValueError, match="which was not logged"):
        fit(best(name), model=model, val=val, max_epochs=3)
    assert model.count == 4


def stopped_at(*others, scores=(1, 2, 3, 4, 5, 6), **rule):
    stopper = EarlyStopping("score", **{"mode": "min", "patience": 2, **rule})
    return fit(stopper, IntervalCheckpoint("ckpts"), *others, model=Model(scores), ckpt_path="last").global_step


@pytest.mark.parametrize(
    ("rule", "step"),
    [({}, 12), ({"mode": "max", "stopping_threshold": 1.5}, 8), ({"patience": 9, "divergence_threshold": 1.5}, 8)],
)
def test_a_run_that_stock_early_stopping_has_ended_stays_ended(rule, step):
    assert [stopped_at(**rule) for _ in range(3)] == [step] * 3


def test_also_on_two_ranks_and_until_the_patience_is_raised():
    assert on_ranks(lambda rank: [stopped_at(), stopped_at(), stopped_at(patience=4)]) == [[12, 12, 20]] * 2


def test_a_plain_should_stop_is_a_pause():
    pause = at("on_train_batch_end", lambda made: setattr(made, "should_stop", True), step=6)
    assert [stopped_at(pause, patience=9), stopped_at(patience=9)] == [6, 24]


@pytest.mark.parametrize("reader", [0, 1])
def test_whoever_reads_a_path_gets_the_newest_file_whole(reader, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: time.sleep(0.05) or replace(*paths))

    def work(rank):
        interval, ranked, found = IntervalCheckpoint("ckpts"), best(), []

        def read(made):
            if made.current_epoch:
                found.append((count_in(interval.last_model_path), count_in(ranked.best_model_path)))

        fit(interval, ranked, at("on_train_epoch_start", read, rank=reader), model=Model([1, 2, 0, 3]))
        return found

    assert on_ranks(work)[reader] == [(4, 4), (8, 8), (12, 8)]
    assert "last.ckpt" in names()
