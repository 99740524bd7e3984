"""`ckpt_path` beside Lightning's own savers."""

import os
import shutil
import signal
import warnings

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, ExactResume, IntervalCheckpoint, latest_checkpoint, list_checkpoints
from tests.kit import Crash, Model, at, batches, count_in, crash, crash_after, fit, load, trainer
from tests.ranks import on_ranks

SCORES = [1, 9, 2]


def stock_best():
    return ModelCheckpoint("stock", monitor="score", mode="max")


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp_fork", "devices": 2}])
def test_best_is_that_of_a_stock_monitor_that_stands_behind_ours(options):
    stock = stock_best()
    made = fit(IntervalCheckpoint("ckpts"), stock, model=Model(SCORES), **options)
    assert count_in(made.checkpoint_callback.best_model_path) == count_in(stock.best_model_path) == 8
    assert made.test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]


def test_best_is_never_the_last_file_where_a_stock_monitor_knows_of_none():
    fit(IntervalCheckpoint("ckpts"), stock_best(), model=Model(SCORES))
    with pytest.raises(ValueError, match=r"ModelCheckpoint\(monitor='score'\), which knows of none"):
        trainer(IntervalCheckpoint("ckpts"), stock_best()).test(Model(), batches(1), ckpt_path="best")


def guarded(*others, kind="own class", ours_first=True, **options):
    """The step that a run starts from, with a saver for exceptions."""
    guard = OnExceptionCheckpoint("guard")
    if kind == "option":
        guard = ModelCheckpoint("guard", save_on_exception=True, save_last=True, every_n_epochs=0)
    savers = [IntervalCheckpoint("ckpts", every_n_train_steps=25, keep_last=1), guard]
    starts = []
    note = at("on_train_start", lambda trainer: starts.append(trainer.global_step))
    fit(note, *others, *savers[:: 1 if ours_first else -1], train=99, max_steps=60, **options)
    return starts[0]


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("kind", "ckpt_path"), [("own class", None), ("own class", "last"), ("option", "last")])
def test_a_file_saved_on_an_exception_is_the_newest_of_the_same_run(kind, ckpt_path, ours_first):
    with pytest.raises(Crash):
        guarded(crash_after(37), kind=kind, ours_first=ours_first)
    assert guarded(kind=kind, ours_first=ours_first, ckpt_path=ckpt_path) == 37
    assert [each.step for each in list_checkpoints("ckpts")] == [60]


def test_a_best_file_alone_does_not_make_a_plain_fit_go_on():
    for _ in range(2):
        savers = BestCheckpoint("ckpts", monitor="score", mode="max"), OnExceptionCheckpoint("guard")
        assert fit(*savers, model=Model(SCORES)).ckpt_path is None


def test_on_two_ranks():
    def work(rank):
        with pytest.raises(Crash):
            guarded(crash_after(37))
        return guarded()

    assert on_ranks(work) == [37, 37]


def test_fit_goes_on_from_our_file_after_a_kill_that_left_no_other():
    with pytest.raises(Crash):
        guarded(crash_after(37))
    shutil.rmtree("guard")
    assert guarded() == 25


@pytest.mark.parametrize(("step", "expected"), [(37, 37), (12, 25)])
def test_a_file_that_was_saved_on_an_exception_without_us_goes_by_its_step(step, expected):
    with pytest.raises(Crash):
        fit(OnExceptionCheckpoint("guard"), crash_after(step), train=99, max_steps=60)
    fit(IntervalCheckpoint("ckpts"), train=99, max_steps=25)
    assert guarded() == expected


def test_of_one_step_our_exact_file_comes_before_the_one_from_the_exit():
    strike = at("on_train_batch_end", lambda _: signal.raise_signal(signal.SIGTERM), 3)
    with pytest.raises(SystemExit):
        fit(IntervalCheckpoint("ckpts"), OnExceptionCheckpoint("ckpts"), ExactResume(), strike, max_epochs=2)
    assert load("ckpts/on_exception.ckpt")["global_step"] == 3
    assert os.path.basename(latest_checkpoint("ckpts")) == "epoch=0-step=3.ckpt"


def test_an_error_before_the_checkpoint_is_restored_does_not_bury_our_files():
    fit(IntervalCheckpoint("ckpts"), train=99, max_steps=25)
    with pytest.raises(Crash):
        guarded(at("on_fit_start", crash))
    assert load("guard/on_exception.ckpt")["global_step"] == 0
    assert guarded() == 25


class Brings(Model):
    def __init__(self, make):
        super().__init__(SCORES)
        self.make, self.calls = make, 0

    def configure_callbacks(self):
        self.calls += 1
        return self.make()


def test_savers_from_the_module_answer_last_and_best_without_a_complaint():
    def make():
        return [IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="score", mode="max")]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no last checkpoint")
        for epochs in 2, 3:
            made = fit(model=(model := Brings(make)), max_epochs=epochs, ckpt_path="last", enable_checkpointing=True)
    assert (os.path.basename(made.ckpt_path), model.calls) == ("epoch=1-step=8.ckpt", 1)
    assert trainer().test(Brings(make), batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]


def test_a_module_that_brings_no_saver_of_ours_gets_lightnings_own_answers():
    model = Brings(list)
    with pytest.warns(UserWarning, match="there is no last checkpoint"):
        fit(ModelCheckpoint("ckpts", save_last=True), model=model, max_epochs=1, ckpt_path="last")
    made = fit(ModelCheckpoint("ckpts", save_last=True), model=model, max_epochs=2, ckpt_path="last")
    assert (os.path.basename(made.ckpt_path), model.calls) == ("last.ckpt", 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no last checkpoint")
        warnings.filterwarnings("ignore", module="lightning.pytorch")
        fit(model=model, max_epochs=1, ckpt_path="last")
    with pytest.raises(ValueError, match="is not configured to save the best model"):
        trainer(ModelCheckpoint("ckpts")).test(model, batches(1), ckpt_path="best")
