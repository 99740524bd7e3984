"""A relaunch goes on with its loggers' runs."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_ckpt_hooks import CheckpointMirror, IntervalCheckpoint, TensorBoardStats
from tests.curves import curves
from tests.kit import Crash, ListLogger, Model, at, batches, crash_after, fit, names, our_warnings, send
from tests.ranks import launch, on_ranks

FILES = pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])


class Logs(Model):
    def __init__(self, out="/tmp/a"):
        super().__init__([1, 2, 3, 4])
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("count", self.count.item(), on_epoch=True, sync_dist=True, batch_size=1)
        if self.global_step > 5:
            self.log("late", 1.0)
        return -self.count

    def on_train_batch_end(self, *_):
        self.logger.log_metrics({"buffered": self.count.item()}, self.global_step)


def job(logger, *callbacks, folder="ckpts", model=None, **options):
    options = {"ckpt_path": "last", "max_epochs": 3, "log_every_n_steps": 1, **options}
    with our_warnings() as messages, suppress(Crash):
        saver = IntervalCheckpoint(folder, every_n_train_steps=3, background=False)
        fit(saver, LearningRateMonitor("step"), *callbacks, model=model or Logs(), logger=logger, **options)
    return messages


def kill_at(step):
    return at("on_train_batch_start", lambda _: os.kill(os.getpid(), signal.SIGKILL), step)


@FILES
@pytest.mark.parametrize("version", [None, "mine"])
def test_kills_leave_one_folder_with_each_step_once_on_two_ranks_with_lightnings_defaults(kind, version):
    def work(root, *callbacks):
        logger, stats = kind(root, version=version), [TensorBoardStats(every_n_train_steps=1)] * (kind is not CSVLogger)
        return job(logger, *stats, *callbacks, folder=f"{root}/ckpts", enable_progress_bar=True), logger.log_dir

    on_ranks(lambda rank: work("whole"))
    for step in 2, 5, 11:
        launch(lambda rank, step=step: work("killed", kill_at(step)))
    folder = f"lightning_logs/{version or 'version_0'}"
    assert on_ranks(lambda rank: work("killed")) == [([], f"killed/{folder}")] * 2
    assert len(names("killed/lightning_logs")) == 1
    assert curves(f"killed/{folder}") == curves(f"whole/{folder}")
    assert [step for step, _ in curves(f"killed/{folder}")["buffered"]] == list(range(1, 13))


@FILES
def test_what_test_has_logged_outlasts_a_longer_relaunch(kind):
    for epochs in 1, 1, 2:
        made = fit(IntervalCheckpoint("ckpts"), model=Logs(), logger=kind("."), max_epochs=epochs, ckpt_path="last")
        made.test(made.lightning_module, batches(1), verbose=False)
    assert [value for _, value in curves("lightning_logs/version_0")["count"]] == [4, 4, 8]


@pytest.mark.parametrize("by", ["a signal", "the interval"])
def test_a_run_that_stopped_early_just_after_a_save_logs_nothing_when_it_is_launched_again(by):
    def run(folder, *callbacks):
        stopper, saver = EarlyStopping("score", patience=1), IntervalCheckpoint(folder, every_n_train_steps=every)
        options = {"logger": CSVLogger(folder), "val_check_interval": 3, "ckpt_path": "last"}
        with suppress(SystemExit):
            fit(saver, stopper, *callbacks, model=Logs(), train=8, **options)
        return curves(f"{folder}/lightning_logs/version_0")

    every = 100 if by == "a signal" else 3
    whole = run("whole")
    run("ckpts", *[at("on_train_batch_start", send(), 5)] * (by == "a signal"))
    assert (run("ckpts"), run("ckpts")) == (whole, whole)


@FILES
@pytest.mark.parametrize("case", ["version", "name", "another run's file", "a rollback", "a copy", "a fresh run"])
def test_a_new_curve_leaves_the_old_one_as_it_is(kind, case):
    job(kind("."), crash_after(8))
    before = curves("lightning_logs/version_0")
    if case == "another run's file":
        job(ListLogger(), crash_after(8), folder="other")
    if case == "a copy":
        shutil.copytree("ckpts", "copy")
    paths = {"another run's file": "other/last.ckpt", "a rollback": "ckpts/epoch=0-step=3.ckpt", "a fresh run": None}
    logger = kind(".", **{case: "mine"} if case in ("version", "name") else {})
    messages = job(logger, folder="copy" if case == "a copy" else "ckpts", ckpt_path=paths.get(case, "last"))
    assert (curves("lightning_logs/version_0"), len(messages)) == (before, case == "a fresh run")
    assert curves(logger.log_dir)["buffered"][-1][0] == 12


@FILES
@pytest.mark.parametrize("case", ["a named last.ckpt", "a moved folder", "no manifest", "a stale machine"])
def test_these_are_one_curve_too(kind, case):
    job(kind("whole"), folder="whole")
    mirror = [CheckpointMirror("far")] * (case == "a stale machine")
    job(kind("."), crash_after(8), *mirror)
    if case == "a moved folder":
        os.rename("ckpts", "moved")
    if case == "no manifest":
        os.remove("ckpts/.ckpt-hooks.jsonl")
    if case == "a stale machine":  # The checkpoint's mark is of logs that are elsewhere.
        shutil.rmtree("ckpts")
        marker = Path("lightning_logs/version_0/.ckpt-hooks.run")
        marker.write_text(marker.read_text().replace('"id": "', '"id": "x'))
    options = {"a named last.ckpt": {"ckpt_path": "ckpts/last.ckpt"}, "a moved folder": {"folder": "moved"}}
    assert (job(kind("."), *mirror, **options.get(case, {})), names("lightning_logs")) == ([], ["version_0"])
    assert curves("lightning_logs/version_0")["count_step"] == curves("whole/lightning_logs/version_0")["count_step"]


@FILES
@pytest.mark.parametrize("cause", ["log_dir", "experiment", "taken"])
def test_a_logger_that_cannot_go_on_is_named_once_with_the_cure(kind, cause):
    job(kind("."), crash_after(8))
    if cause == "taken":
        shutil.rmtree("lightning_logs")
        job(kind("."), folder="other")
    before, logger = curves("lightning_logs/version_0"), kind(".")
    getattr(logger, cause, None)
    (message,) = job(logger)
    assert f"{kind.__name__} starts a new run" in message
    assert ("another run's logs" if cause == "taken" else "Give it a fixed `version`") in message
    assert (curves("lightning_logs/version_0"), logger.version) == (before, 1)


def test_a_logger_that_we_do_not_know_is_named_if_its_version_changes():
    assert job(ListLogger(), crash_after(5)) == job(ListLogger(), crash_after(8)) == []
    (message,) = job(type("ListLogger", (ListLogger,), {"version": 1})())
    assert "does not go on with its earlier one 0. Give it the id" in message


def test_a_table_that_cannot_be_read_stops_no_resume():
    job(CSVLogger("."), crash_after(8))
    Path("lightning_logs/version_0/metrics.csv").write_bytes(b"\xff\xfe")
    model = Logs()
    assert ["UnicodeDecodeError" in each for each in job(CSVLogger("."), model=model)] == [True]
    assert (model.count, Path("lightning_logs/version_0/metrics.csv").read_bytes()) == (12, b"\xff\xfe")


def test_a_second_live_run_leaves_the_logs_of_the_first_alone():
    def second(trainer):
        with pytest.raises(RuntimeError, match="Another live run"):
            job(CSVLogger("."))

    job(CSVLogger("."), at("on_train_batch_start", second, 5))
    assert [step for step, _ in curves("lightning_logs/version_0")["buffered"]] == list(range(1, 13))


def test_mlflow_keeps_its_run_and_starts_another_where_that_is_gone():
    pytest.importorskip("mlflow")

    def run(*callbacks, out="/tmp/a", **options):
        logger = MLFlowLogger(save_dir="mlruns", **options)
        return job(logger, *callbacks, model=Logs(out)), logger.run_id, logger.experiment

    _, first, client = run(crash_after(4))
    assert run(crash_after(7), out="/tmp/b")[:2] == ([], first)
    assert {each.step for each in client.get_metric_history(first, "count_step")} == set(range(7))
    client.delete_run(first)
    (message,), second, _ = run(crash_after(10))
    assert ("MLFlowLogger starts a new run" in message, second != first) == (True, True)
    own = client.create_run(client.get_run(second).info.experiment_id).info.run_id
    assert run(run_id=own)[:2] == ([], own)


@pytest.mark.slow
def test_wandb_keeps_its_id_unless_the_user_sets_one_or_has_started_the_run():
    wandb = pytest.importorskip("wandb")

    def run(step, before=lambda: None, **options):
        def work(rank):
            before()
            logger = WandbLogger(offline=True, **options)
            messages, version = job(logger, crash_after(step)), logger.version
            wandb.finish()
            return messages, version

        return on_ranks(work, size=1)[0]

    first = run(4)
    assert run(7) == first == ([], first[1])
    assert run(7, id="mine") == ([], "mine")
    (message,), _ = run(10, before=wandb.init)
    assert "before `fit`: `wandb.init`" in message


def test_the_default_logger_goes_on_in_a_job_with_another_id():
    for number, stop in (7, 5), (8, 99):
        os.environ["SLURM_JOB_ID"] = str(number)
        assert job(True, crash_after(stop)) == []
    assert (names("lightning_logs"), len(curves("lightning_logs/version_7")["buffered"])) == (["version_7"], 12)
