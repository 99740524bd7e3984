import filecmp
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor

from lightning_ckpt_hooks import IntervalCheckpoint, list_checkpoints
from tests.kit import ListLogger, Model, at, batches, count_in, fit, load, names, trainer
from tests.ranks import on_ranks


def steps(folder="ckpts"):
    return [each.step for each in list_checkpoints(folder)]


def test_saves_every_epoch_by_default_under_the_root_dir():
    fit(IntervalCheckpoint(), max_epochs=2, default_root_dir="root")
    assert names("root/checkpoints") == ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt", "last.ckpt"]
    assert load("root/checkpoints/epoch=0-step=4.ckpt")["epoch"] == 0


def test_counts_optimizer_steps_and_keeps_the_newest():
    saver = IntervalCheckpoint("ckpts", every_n_train_steps=4, keep_last=2)
    fit(saver, train=60, max_steps=11, accumulate_grad_batches=3)
    assert names() == ["epoch=0-step=11.ckpt", "epoch=0-step=8.ckpt", "last.ckpt"]
    assert count_in("ckpts/last.ckpt") == pytest.approx(11)
    assert filecmp.cmp(saver.last_model_path, "ckpts/epoch=0-step=11.ckpt", shallow=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every_n_epochs": 2}, [8, 14]),
        ({"every_n_epochs": 2, "every_n_train_steps": 3, "save_final": False}, [3, 6, 8, 9, 12]),
        ({"every_n_epochs": 1, "every_n_train_steps": 2}, [2, 4, 6, 8, 10, 12, 14]),
        ({"every_n_epochs": 0}, [14]),
        ({"every_n_train_steps": 0, "save_final": False}, []),
        ({"save_final": False}, [4, 8, 12]),
        ({"every_n_train_steps": 1, "keep_last": 2, "keep_every_n_steps": 5}, [5, 10, 13, 14]),
    ],
)
@pytest.mark.parametrize("background", [True, False])
def test_triggers_and_retention(options, expected, background):
    fit(IntervalCheckpoint("ckpts", background=background, **options), max_steps=14)
    assert steps() == expected
    assert [count_in(each) for each in list_checkpoints("ckpts")] == expected


def test_an_early_stop_is_saved():
    stopper = EarlyStopping("score", patience=1)
    fit(IntervalCheckpoint("ckpts", every_n_epochs=10), stopper, model=Model([1, 2, 3, 4]))
    assert names() == ["epoch=1-step=8.ckpt", "last.ckpt"]


def test_a_stop_in_mid_epoch_is_saved():
    stop = at("on_train_batch_end", lambda trainer: setattr(trainer, "should_stop", True), step=6)
    fit(IntervalCheckpoint("ckpts", every_n_epochs=0), stop, max_epochs=5)
    assert names() == ["epoch=1-step=6.ckpt", "last.ckpt"]


def test_ranks_agree_on_the_time(monkeypatch):
    def work(rank):
        real, ahead = time.monotonic, [0]
        monkeypatch.setattr(time, "monotonic", lambda: real() + ahead[0])
        late = at("on_train_batch_end", lambda trainer: ahead.__setitem__(0, 4000), step=3, rank=1)
        fit(IntervalCheckpoint("ckpts", train_time_interval=timedelta(hours=1)), late, train=8, max_epochs=1)

    on_ranks(work)
    assert steps() == [4, 8]


def test_a_request_on_one_rank_saves_at_the_next_optimizer_step():
    def work(rank):
        saver = IntervalCheckpoint("ckpts", every_n_epochs=0, save_final=False)
        ask = at("on_train_batch_end", lambda trainer: trainer.fit_loop.batch_idx == 4 and saver.request(), rank=1)
        return fit(saver, ask, train=20, max_epochs=1, accumulate_grad_batches=4).global_step

    assert on_ranks(work) == [5, 5]
    assert steps() == [2]


def test_filename_takes_global_metrics():
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", float(self.global_rank))
            return -self.count

    def work(rank):
        saver = IntervalCheckpoint("ckpts", every_n_train_steps=6, filename="m-{step:03d}-{val/acc:.2f}-{loss:.1f}")
        fit(saver, model=Logs([0.25 + rank / 2, 1], "val/acc"))

    on_ranks(work)
    assert names() == ["last.ckpt", "m-step=006-val_acc=0.50-loss=0.5.ckpt", "m-step=008-val_acc=1.00-loss=0.5.ckpt"]


@pytest.mark.parametrize(("keep", "expected"), [(1, ["m.ckpt"]), (None, ["m-v1.ckpt", "m-v2.ckpt", "m.ckpt"])])
def test_a_fixed_name_is_replaced_only_when_its_file_is_let_go(keep, expected):
    fit(IntervalCheckpoint("ckpts", filename="m", keep_last=keep), max_epochs=3)
    assert names() == ["last.ckpt", *expected]
    assert count_in("ckpts/last.ckpt") == 12


def test_save_optimizer_false_leaves_out_only_the_optimizer():
    fit(IntervalCheckpoint("full"), IntervalCheckpoint("slim", save_optimizer=False), max_epochs=1)
    assert load("full/last.ckpt").keys() - load("slim/last.ckpt").keys() == {"optimizer_states"}


def test_manual_optimization_with_two_optimizers_does_not_jump_over_a_save():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([self.count], lr=1.0) for _ in range(2)]

    fit(IntervalCheckpoint("ckpts", every_n_train_steps=3, save_final=False), model=Manual(), train=6, max_epochs=1)
    assert steps() == [4, 6, 10, 12]
    fit(
        IntervalCheckpoint("b", every_n_train_steps=1, keep_last=1, keep_every_n_steps=5),
        model=Manual(),
        train=6,
        max_epochs=1,
    )
    assert steps("b") == [6, 10, 12]


def test_filename_has_the_validation_of_its_own_step_and_the_monitored_rate():
    saver = IntervalCheckpoint("ckpts", every_n_train_steps=2, filename="{step}-{score}-{lr-SGD}")
    fit(saver, LearningRateMonitor(), model=Model([7]), val_check_interval=2, logger=ListLogger())
    assert names()[1:] == [f"step={step}-score=7.0-lr-SGD=1.0.ckpt" for step in (2, 4)]


def test_a_second_fit_is_the_same_run():
    made, model = trainer(IntervalCheckpoint("ckpts", keep_last=2), max_epochs=2), Model()
    made.fit(model, batches(4))
    made.fit_loop.max_epochs = 4
    made.fit(model, batches(4))
    assert steps() == [12, 16]


def test_two_savers_in_one_folder_keep_their_own_files():
    def savers():
        return [
            IntervalCheckpoint("ckpts", every_n_train_steps=3, keep_last=1),
            IntervalCheckpoint("ckpts", save_final=False),
        ]

    fit(*savers(), max_steps=10)
    fit(*reversed(savers()), max_steps=14, ckpt_path="last")
    assert steps() == [4, 8, 12, 14]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"every_n_epochs": -1}, ValueError, "every_n_epochs.*-1"),
        ({"every_n_train_steps": 2.5}, TypeError, "every_n_train_steps.*2.5"),
        ({"keep_last": 0}, ValueError, "keep_last"),
        ({"keep_last": True}, TypeError, "keep_last"),
        ({"train_time_interval": "soon"}, ValueError, "train_time_interval.*soon"),
        ({"signals": ["SIGNOPE"]}, ValueError, "SIGNOPE"),
        ({"signals": "SIGKILL"}, ValueError, "no process can catch"),
        ({"filename": "../{step}"}, ValueError, "folder"),
        ({"filename": "{step"}, ValueError, "template"),
        ({"filename": "last"}, ValueError, "last"),
        ({"save_final": "no"}, TypeError, "save_final"),
        ({"dirpath": 3}, TypeError, "dirpath"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        IntervalCheckpoint(**options)


def test_the_constructor_touches_no_disk_and_pickles():
    assert pickle.loads(pickle.dumps(IntervalCheckpoint("ckpts"))).dirpath == os.path.abspath("ckpts")
    assert os.listdir() == []
