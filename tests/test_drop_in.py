"""Beside all that an existing Lightning project has."""

import copy
import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from lightning.pytorch.tuner import Tuner

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, list_checkpoints
from tests.kit import LIGHTNING, Counting, ListLogger, Model, at, batches, count_in, fit, load, names, trainer
from tests.ranks import on_ranks

SCORES = [1, 9, 2, 3]


def epoch_of(module):
    return module.current_epoch


def nothing(trainer, module):
    pass


def family(folder="ckpts"):
    return [
        IntervalCheckpoint(folder, keep_last=1),
        BestCheckpoint(folder, monitor="score", mode="max"),
        hooks.SubmoduleSaver(folder, submodule="part", every_n_epochs=0),
        hooks.BestStatsTracker(monitor="score", mode="max", path=f"{folder}/stats.json"),
        hooks.CheckpointMirror(f"{folder}-mirror", dirpath=folder),
        hooks.SamplerEpochSetter(),
        hooks.LogReducer(),
        hooks.ExactValidation(),
        hooks.ExactResume(),
        hooks.PeriodicEvaluation(epoch_of, name="probe"),
        hooks.EarlyStopper(monitor="score", mode="max", patience=9),
        hooks.LogPrinter(),
        hooks.TensorBoardStats(log_dir=f"{folder}-board"),
        hooks.FunctionHook(nothing, position="after_iter"),
    ]


FILES = ["best-epoch=1-step=8-score=9.0000.ckpt", "epoch=3-step=16.ckpt", "last.ckpt", "part-final.pt", "stats.json"]


class Standalone(Counting, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("package", "kind"), [(L, Model), (pytorch_lightning, Standalone)])
def test_the_whole_family_in_both_packages_without_a_warning(package, kind, size):
    def work(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for limit in {"max_steps": 6}, {}:
                made = fit(
                    *family(), model=kind(SCORES), package=package, ckpt_path="last", enable_progress_bar=True, **limit
                )
            result = made.test(kind(), batches(1), ckpt_path="best", verbose=False)
        about_the_test = "many workers", "GPU available"
        shown = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
        return result, [each for each in shown if not any(words in each for words in about_the_test)]

    assert on_ranks(work, size) == [([{"count": 8}], [])] * size
    assert names() == FILES


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_results_come_back_from_spawned_ranks(strategy):
    def work(rank):
        callbacks = family()
        made = fit(*callbacks, model=Model(SCORES), strategy=strategy, devices=2)
        assert names() == FILES
        assert (count_in(callbacks[1].best_model_path), callbacks[1].best_model_score) == (8, 9)
        assert made.checkpoint_callback.best_model_path == callbacks[1].best_model_path
        assert callbacks[3].best["epoch"] == 1
        return made.test(Model(), batches(1), ckpt_path="best", verbose=False)

    assert on_ranks(work, size=1) == [[{"count": 8}]]


def test_configure_callbacks():
    class Brings(Model):
        def configure_callbacks(self):
            return family()

    for epochs in 2, 4:
        made = fit(model=Brings(SCORES), max_epochs=epochs, ckpt_path="last", enable_checkpointing=True)
    assert made.ckpt_path.endswith("epoch=1-step=8.ckpt")
    assert made.test(dataloaders=batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]
    assert (names(), os.path.exists("checkpoints")) == (FILES, False)


def test_fast_dev_run_writes_nothing():
    fit(*family(), model=Model(SCORES), fast_dev_run=True)
    assert os.listdir() == []


class Tunable(Model):
    lr, batch_size = 1.0, 1

    def train_dataloader(self):
        return batches(4, self.batch_size)

    def val_dataloader(self):
        return batches(1)


def test_the_tuner_writes_nothing_and_a_fit_follows():
    made, model = trainer(*family(), max_epochs=4), Tunable(SCORES * 9)
    Tuner(made).scale_batch_size(model, max_trials=2)
    Tuner(made).lr_find(model, num_training=20, update_attr=False)
    assert os.listdir() == []
    made.fit(model)
    assert count_in("ckpts/last.ckpt") == made.global_step > 0


def test_a_finder_callback_in_a_resumed_fit_keeps_the_run():
    for epochs in 2, 4:
        finder = stock.LearningRateFinder(num_training_steps=3, update_attr=False)
        trainer(finder, IntervalCheckpoint("ckpts", keep_last=1), max_epochs=epochs).fit(Tunable(), ckpt_path="last")
    assert len(list_checkpoints("ckpts")) == 1


def test_beside_stock_callbacks_in_one_folder():
    def run(epochs):
        others = (
            stock.ModelCheckpoint("ckpts", "stock", save_last=True),
            stock.LearningRateMonitor(),
            stock.EarlyStopping("score", patience=9),
        )
        return fit(
            *others, *family(), model=Model(SCORES), logger=CSVLogger("logs"), max_epochs=epochs, ckpt_path="last"
        )

    run(2)
    assert run(4).test(dataloaders=batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]
    assert names() == sorted([*FILES, "stock.ckpt"])
    assert count_in("ckpts/last.ckpt") == count_in("ckpts/stock.ckpt") == 16


def test_a_project_that_swaps_only_one_callback():
    def run(epochs, ours, other):
        return fit(ours, other, model=Model(SCORES), max_epochs=epochs, ckpt_path="last")

    for epochs in 3, 4:
        made = run(epochs, BestCheckpoint("a", monitor="score", mode="max"), stock.ModelCheckpoint("b", save_last=True))
    assert made.ckpt_path.endswith("b/last.ckpt")
    made = run(4, IntervalCheckpoint("c"), stock.ModelCheckpoint("d", monitor="score", mode="max"))
    assert made.test(dataloaders=batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]


def test_several_instances_of_each_class():
    first, second = family("a"), [each for each in family("b") if not isinstance(each, hooks.ExactResume)]
    fit(*first, *second, model=Model(SCORES))
    assert names("a") == names("b") == FILES


@pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="not in this Lightning")
def test_weight_averaging_saves_and_exports_what_was_validated():
    class Averaged(Model):
        def on_train_batch_start(self, *args):
            self.part[0].bias.data.fill_(self.global_step)

        def validation_step(self, batch, batch_idx):
            self.log("score", self.part[0].bias[0])

    export = hooks.SubmoduleSaver("ckpts", submodule="part", monitor="score", mode="max")
    best = BestCheckpoint("ckpts", monitor="score", mode="max")
    fit(stock.WeightAveraging(), export, best, model=Averaged(), val=1, max_epochs=2)
    saved = load(best.best_model_path)["state_dict"]["part.0.bias"][0]
    assert best.best_model_score == saved == load("ckpts/part-best.pt")["0.bias"][0] == 3.5


def test_compiled_and_bf16_on_two_ranks():
    precisions = "bf16-mixed", "bf16-true"

    class Logs(Model):
        def training_step(self, batch, batch_idx):
            return {"loss": -self.count, "value": self.part(batch).sum()}

        def on_train_batch_end(self, outputs, *args):  # Lightning's own `log` cannot be traced in every torch.
            self.log("value", outputs["value"], on_epoch=True)

    def work(rank):
        for each in precisions:
            model = torch.compile(Logs(SCORES), backend="eager")
            fit(*family(each), model=model, precision=each, logger=ListLogger(), log_every_n_steps=2)

    on_ranks(work)
    assert [(names(each), count_in(f"{each}/last.ckpt")) for each in precisions] == [(FILES, 16)] * 2


def test_a_trainer_pickles_during_fit_and_is_left_as_it_was():
    callbacks, wrapped = family(), []

    def wrapped_methods(made):
        loop = made.fit_loop.epoch_loop
        return [name for name in vars(loop) if callable(getattr(type(loop), name, None))]

    def pickle_all(made):
        pickle.dumps((made.fit_loop.epoch_loop._results, callbacks))
        wrapped.append("on_advance_end" in wrapped_methods(made))

    look = at("on_train_batch_end", pickle_all)
    made = fit(*callbacks, look, model=Model(SCORES))
    assert (wrapped, wrapped_methods(made)) == ([True] * 16, [])
    assert copy.deepcopy(callbacks)[1].monitor == callbacks[1].monitor
    reference = weakref.ref(made)
    for each in callbacks:
        del each.log, each.log_dict  # Lightning's own references.
    del made, look
    gc.collect()
    assert reference() is None


def test_loggers_are_told_after_the_commit_on_the_main_thread():
    told = []

    class Uploads(ListLogger):
        def after_save_checkpoint(self, saver):
            told.append(
                (saver.monitor, [count_in(path) for path in saver.best_k_models], threading.current_thread().name)
            )

    fit(*family()[:2], model=Model([1, 0]), logger=Uploads())
    assert told == [("score", [4], "MainThread"), (None, [4], "MainThread"), (None, [8], "MainThread")]


@pytest.mark.skipif(LIGHTNING == (2, 5), reason="its MLFlowLogger hands MLflow a Path, which MLflow refuses")
@pytest.mark.parametrize("log_model", [True, "all"])
def test_mlflow_uploads_the_best_file(log_model):
    logger = MLFlowLogger("test", tracking_uri=Path("mlruns").absolute().as_uri(), log_model=log_model)
    fit(*family()[:2], model=Model(SCORES), logger=logger)
    uploaded = {path.name: count_in(path) for path in Path("mlruns").rglob("*.ckpt")}
    assert (uploaded[FILES[0]], uploaded[FILES[1]]) == (8, 16)
    assert ("best-epoch=0-step=4-score=1.0000.ckpt" in uploaded) == (log_model == "all")


@pytest.mark.slow
def test_wandb_offline_logs_artifacts_and_refuses_uploads():
    def work(rank):
        os.environ.update({f"WANDB_{name}_DIR": os.getcwd() for name in ("CACHE", "DATA", "CONFIG")})
        logger = WandbLogger(project="test", mode="offline", log_model=True)
        artifacts, original = [], logger.experiment.log_artifact
        logger.experiment.log_artifact = lambda artifact, aliases: (
            artifacts.append((artifact.metadata, aliases)) or original(artifact, aliases=aliases)
        )
        fit(*family()[:2], model=Model(SCORES), logger=logger)
        logger.experiment.finish()
        return [(each["original_filename"], each["score"]) for each, aliases in artifacts if "best" in aliases]

    assert on_ranks(work, size=1) == [[(FILES[0], 9)]]


def test_messages_go_through_logging_from_rank_0():
    def work(rank):
        records = []
        handler = logging.Handler()
        handler.emit = lambda record: records.append(record.getMessage())
        logging.getLogger("lightning_ckpt_hooks").addHandler(handler)
        fit(family()[1], model=Model(SCORES))
        return [each[:24] for each in records]

    assert on_ranks(work) == [["Best score: 9 at epoch 1"], []]


def test_a_trainer_without_our_callbacks_is_unchanged():
    fit(stock.ModelCheckpoint("ckpts"), max_epochs=1)
    with pytest.warns(UserWarning, match="there is no last checkpoint"):
        assert fit(stock.ModelCheckpoint("ckpts"), max_epochs=1, ckpt_path="last").ckpt_path is None
    assert "lightning_ckpt_hooks" not in load("ckpts/epoch=0-step=4.ckpt")


IN_A_THREAD = """
import threading, torch
from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from tests.kit import Model, at, fit

class Large(Model):
    def validation_step(self, batch, batch_idx):
        self.log("step", float(self.global_step), batch_size=1)

def train():
    threading.main_thread().join()
    model = Large()
    for name in "abc":
        model.register_buffer(name, torch.zeros(1 << 19))
    savers = BestCheckpoint("ckpts", monitor="step", mode="max"), IntervalCheckpoint("ckpts")
    fit(*savers, at("on_train_epoch_end", lambda trainer: None), model=model, val=1, max_epochs=2)
    print("finished")

fit(IntervalCheckpoint("imports"), max_epochs=1)  # Some of torch's modules can only be imported while it lives.
threading.Thread(target=train).start()
"""


def test_a_fit_can_outlive_the_main_thread():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    ended = subprocess.run([sys.executable, "-c", IN_A_THREAD], env=environment, capture_output=True, timeout=120)
    assert b"finished" in ended.stdout, ended.stderr.decode()
    assert count_in("ckpts/last.ckpt") == 8
