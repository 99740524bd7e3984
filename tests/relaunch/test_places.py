"""Which folder a launch saves to: after a requeue, with `auto_resume`, and beside other trials."""

import os
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, SubmoduleSaver, list_checkpoints
from lightning_ckpt_hooks.relaunch import fits
from tests.kit import LIGHTNING, Crash, Model, at, batches, count_in, crash_after, fit, names, our_warnings
from tests.ranks import HANG_SECONDS, on_ranks

pytestmark = pytest.mark.usefixtures("new_years_eve")


def new_process(job=None, requeues=0, **more):
    fits.FITS.clear()
    if job:
        os.environ.update(SLURM_JOB_ID=str(job), SLURM_RESTART_COUNT=str(requeues), **more)


def dated(root, *callbacks, scores=(9, 1, 2), **options):
    """Returns the best saver, the step at which training began, and our warnings."""
    best, starts = BestCheckpoint(monitor="score", mode="max"), []
    savers = best, IntervalCheckpoint(keep_last=1), SubmoduleSaver(submodule="part", every_n_epochs=0)
    start = at("on_train_start", lambda trainer: starts.append(trainer.global_step))
    with our_warnings() as messages, suppress(Crash):
        fit(
            *savers,
            start,
            *callbacks,
            model=Model([*scores, 0]),
            max_epochs=3,
            default_root_dir=root,
            ckpt_path="last",
            **options,
        )
    return best, starts, messages


@pytest.mark.parametrize(
    "roots",
    [
        ("outputs/2026-12-30/23-59-58", "outputs/2026-12-31/00-10-00", "outputs/2027-01-01/08-00-00"),
        ("runs[1]/a_20261230_1011/0", "runs[1]/a_20261231_1112/0", "runs[1]/a_20270101_1213/0"),
    ],
)
def test_a_requeued_job_goes_on_in_its_first_folder_on_two_ranks_with_lightnings_defaults(roots):
    def work(requeues, *callbacks):
        new_process(7, requeues)
        best, starts, messages = dated(roots[requeues], *callbacks, logger=True, enable_progress_bar=True)
        return best.best_model_score.item(), best.dirpath, starts, messages

    on_ranks(lambda rank: work(0, crash_after(5)))
    on_ranks(lambda rank: work(1, crash_after(9)))
    assert on_ranks(lambda rank: work(2)) == [(9, os.path.abspath(f"{roots[0]}/checkpoints"), [8], [])] * 2
    assert [os.path.exists(each) for each in roots] == [True, False, False]
    assert (names(f"{roots[0]}/lightning_logs"), len(names(f"{roots[0]}/checkpoints"))) == (["version_7"], 4)


@pytest.mark.parametrize("other", ["job", "task", "fold", "command", "no restart"])
def test_another_jobs_folder_is_not_taken(other, monkeypatch):
    new_process(7, SLURM_ARRAY_TASK_ID="0")
    dated("out/2026-12-30/10-00-00/fold_0", crash_after(5))
    new_process(8 if other == "job" else 7, other != "no restart" and 1, SLURM_ARRAY_TASK_ID=str(int(other == "task")))
    if other == "command":
        monkeypatch.setattr("sys.argv", ["train.py", "fold=1"])
    _, starts, messages = dated(f"out/2026-12-30/11-00-00/fold_{int(other == 'fold')}")
    assert (starts, ["nothing of its earlier attempt" in each for each in messages]) == (
        [0],
        [True] * (other != "no restart"),
    )


def test_folds_of_one_job_that_differ_only_in_time_are_not_mixed_up():
    new_process(7)
    dated("out/2026-12-30_10-00-00", scores=(5, 1, 1))
    dated("out/2026-12-30_10-30-00", crash_after(5), scores=(6, 1, 1))
    new_process(7, 1)
    folds = [dated(f"out/2026-12-30_12-0{n}-00", scores=(7, 1, 1)) for n in range(3)]
    assert [(best.best_model_score, starts, messages) for best, starts, messages in folds] == [
        (5, [], []),
        (6, [4], []),
        (7, [0], []),
    ]


def fold(folder, *callbacks, data=0, auto=False, **hyperparameters):
    """Returns the steps that were trained, and the folder."""
    model, steps, saver = Model(), [], IntervalCheckpoint(folder, auto_resume=auto)
    model.save_hyperparameters(hyperparameters)
    note = at("on_train_batch_start", lambda trainer: steps.append(trainer.global_step))
    loader = DataLoader(Subset(torch.arange(9), [data, 5, 6, 7]))
    with suppress(Crash):
        fit(saver, note, *callbacks, model=model, train=loader, max_epochs=2, ckpt_path=None if auto else "last")
    return len(steps), os.path.relpath(saver.dirpath)


@pytest.mark.parametrize("by", ["a date", "a hyperparameter", "data"])
def test_folds_that_are_each_a_process_of_one_job_keep_their_own_folders(by):
    def run(number, requeues, *callbacks):
        new_process(7, requeues)
        folder = f"202{number}-07-01" if by == "a date" else f"2026-12-30/1{requeues}-0{number}-00"
        return fold(folder, *callbacks, data=number * (by == "data"), fold=number * (by == "a hyperparameter"))

    first = [run(0, 0)[1], run(1, 0, crash_after(5))[1]]
    steps, folders = zip(*(run(number, 1) for number in range(3)), strict=True)
    assert (steps, list(folders[:2]), len(set(folders))) == ((0, 4, 8), first, 3)


def test_folds_that_nothing_tells_apart_start_afresh():
    for number, callbacks in enumerate([[], [crash_after(5)]]):
        new_process(7)
        fold(f"2026-12-30/10-0{number}-00", *callbacks)
    new_process(7, 1)
    with pytest.warns(UserWarning, match="Starting afresh"):
        assert fold("2026-12-30/11-00-00")[0] == 8


@pytest.mark.parametrize("differs", ["data", "rate"])
def test_auto_resume_finds_a_fit_in_any_order_and_never_takes_anothers(differs):
    def run(number, *callbacks):
        return fold("ckpts", *callbacks, auto=True, **{differs: number})

    new_process(7)
    assert [run(0), run(1), run(2, crash_after(5))] == [(8, "ckpts"), (8, "ckpts/fit-2"), (6, "ckpts/fit-3")]
    new_process()
    with pytest.raises(ValueError, match=r"other settings: (the training data|rate from 0 to 3)\."):
        run(3)
    new_process(7, 1)
    with pytest.warns(UserWarning, match="starts afresh, as number 4"):
        assert [run(3), run(2), run(0)] == [(8, "ckpts/fit-4"), (4, "ckpts/fit-3"), (0, "ckpts")]
    new_process()
    assert [run(3), run(4)] == [(0, "ckpts/fit-4"), (8, "ckpts/fit-5")]


def test_data_that_is_drawn_anew_does_not_stop_an_unfinished_fit():
    fold("ckpts", crash_after(5), auto=True)
    new_process()
    assert fold("ckpts", auto=True, data=1) == (4, "ckpts")


def test_a_dated_mirror_is_found_from_a_new_machine(s3):
    for requeues, stop in enumerate([5, 99]):
        new_process(7, requeues)
        best, starts, _ = dated(f"disk-{requeues}", CheckpointMirror(f"{s3}/2026-12-3{requeues}"), crash_after(stop))
    assert (starts, best.best_model_score) == ([4], 9)
    assert [each.step for each in list_checkpoints(f"{s3}/2026-12-30")] == [4, 12]


class Library(Model):
    """It keeps its loss and its callbacks among its hyperparameters, and makes its own Trainer for each window."""

    def __init__(self, loss, callbacks):
        super().__init__([1, 2, 3, 0])
        self.save_hyperparameters(logger=False)

    def cross_validate(self, *callbacks, stop=None, **options):
        for window in range(3):
            stops = [crash_after(stop[1])] if stop and stop[0] == window else []
            fit(*self.hparams.callbacks, *callbacks, *stops, model=self, train=2 + window, max_epochs=3, **options)


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.containers = AttributeDict(a=1), deque([1]), np.array(["a", None])


def library():
    savers = (
        IntervalCheckpoint("ckpts", auto_resume=True, keep_last=1),
        BestCheckpoint("ckpts", monitor="score", mode="max"),
    )
    return Library(Loss(), [*savers, CheckpointMirror("far")])


@pytest.mark.parametrize("ranks", [1, 2, "forked by Lightning"])
def test_each_fit_of_a_library_goes_on_from_its_own_earlier_attempt(ranks):
    options = {"strategy": "ddp_fork", "devices": 2} if isinstance(ranks, str) else {}

    def note(trainer):
        with open("starts", "a") as stream:
            print(trainer.global_step, os.path.relpath(trainer.checkpoint_callback.dirpath), file=stream)

    def work(stop):
        model = library()
        with our_warnings() as messages, suppress(Exception if stop else ()):
            model.cross_validate(
                at("on_train_start", note, rank=0), stop=stop, logger=True, enable_progress_bar=True, **options
            )
        return model.count.item(), messages

    size = 2 if ranks == 2 else 1
    on_ranks(lambda rank: work((1, 7)), size)
    assert on_ranks(lambda rank: work(None), size) == [(6 + 9 + 12, [])] * size
    assert Path("starts").read_text().splitlines() == ["0 ckpts", "0 ckpts/fit-2", "6 ckpts/fit-2", "0 ckpts/fit-3"]
    assert (len(names("lightning_logs")), names("far/fit-3")) == (3, names("ckpts/fit-3"))


def test_a_fit_that_is_called_again_after_an_exception_goes_on_and_a_named_file_wins():
    with pytest.raises(Crash):
        fit(IntervalCheckpoint("ckpts", auto_resume=True), crash_after(5), max_epochs=2)
    assert fit(IntervalCheckpoint("ckpts", auto_resume=True), max_epochs=2).ckpt_path.endswith("step=4.ckpt")
    path = "ckpts/epoch=0-step=4.ckpt"
    assert fit(IntervalCheckpoint("ckpts", auto_resume=True), max_epochs=1, ckpt_path=path).ckpt_path == path
    assert fit(IntervalCheckpoint("ckpts", auto_resume=True), fast_dev_run=True).ckpt_path is None


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="older versions load any object")
def test_auto_resume_refuses_other_objects_outside_the_hyperparameters():
    def run():
        new_process()
        model = Model()
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(loss=Loss())
        fit(IntervalCheckpoint("ckpts", auto_resume=True), model=model, max_epochs=1)

    with pytest.warns(UserWarning, match=r"refuses \(.*tests.relaunch.test_places.Loss\).*ignore=...\)`.$"):
        run()
    with pytest.raises(Exception, match="Weights only load failed"):
        run()


def test_the_warning_of_an_earlier_run_names_auto_resume():
    fit(IntervalCheckpoint("ckpts"), max_epochs=1)
    with pytest.warns(UserWarning, match="`auto_resume=True`"):
        fit(IntervalCheckpoint("ckpts"), max_epochs=1)


def test_trials_side_by_side_get_a_folder_each():
    together = threading.Barrier(3, timeout=HANG_SECONDS)

    def trial(number):
        best = BestCheckpoint(monitor="score", mode="max")
        scores = [int(epoch == number) for epoch in range(3)]
        wait = at("on_train_start", lambda _: together.wait())
        made = fit(best, IntervalCheckpoint(), wait, model=Model(scores), logger=CSVLogger(".", version=number))
        return best.dirpath, count_in(best.best_model_path), made.test(Model(), batches(1), "best", verbose=False)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(trial, range(3)))
    assert [each[1:] for each in results] == [(count, [{"count": count}]) for count in (4, 8, 12)]
    assert (len({each[0] for each in results}), min(each[0] for each in results)) == (3, os.path.abspath("checkpoints"))


def test_so_do_two_ranks_and_a_resume_is_still_refused():
    def work(rank):
        fit(saver := IntervalCheckpoint(), max_epochs=1, logger=True, enable_progress_bar=True)
        return saver.last_model_path

    def others(trainer):
        first, second = on_ranks(work)
        assert (first == second, "checkpoints-" in first, count_in(first)) == (True, True, 4)
        with pytest.raises(RuntimeError, match="Another live run"):
            fit(IntervalCheckpoint(), max_epochs=9, ckpt_path="last")

    fit(IntervalCheckpoint(), at("on_train_batch_start", others, 1), max_epochs=1)
