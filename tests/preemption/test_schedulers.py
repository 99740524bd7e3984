"""Time limits, SLURM's own file, and submitit."""

import os
import signal
import time
from pathlib import Path

import pytest

from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.preemption import deadline
from tests.kit import Crash, at, crash_after, fit, send
from tests.preemption.test_preemption import exit_codes, saved, saver
from tests.ranks import launch


class Clock:
    """Each step takes a minute."""

    def __init__(self):
        self.start, self.steps = time.monotonic(), 0

    def monotonic(self):
        return self.start + 60 * self.steps

    def tick(self, trainer):
        self.steps += 1


def timed(limit, **options):
    def work(rank):
        deadline.time = clock = Clock()
        fit(
            saver(stop_after=limit, signals=()),
            at("on_train_batch_end", clock.tick),
            train=50,
            ckpt_path="last",
            **options,
        )

    return work


def test_stop_after_saves_in_time_and_counts_from_each_launch():
    work = timed("10m30s", max_steps=25, logger=True, enable_progress_bar=True)
    assert [exit_codes(work) for _ in range(3)] == [[75, 75], [75, 75], [0, 0]]
    assert saved() == [10, 20, 25]


def test_a_launcher_that_forks_its_ranks_exits_with_75_too():
    assert exit_codes(timed("5m30s", max_steps=25, strategy="ddp_fork", devices=2), size=1) == [75]
    assert saved() == [5]


def test_stop_after_leaves_time_for_a_slow_write():
    def work(rank):
        deadline._ASSUMED_BYTES_PER_SECOND = 36 / 120  # The model's size, in two minutes.
        timed("10m30s", max_steps=25)(rank)

    assert (exit_codes(work, size=1), saved()) == ([75], [4])


@pytest.mark.parametrize("limit", [0, "soon", -1])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="stop_after"):
        IntervalCheckpoint(stop_after=limit)


@pytest.mark.parametrize(("every", "folder", "start"), [(10, "ckpts", 18), (50, "ckpts", 18), (10, "other", 0)])
def test_last_takes_slurms_file_if_it_is_of_this_run(every, folder, start):
    requeue = at("on_train_batch_end", lambda trainer: trainer.save_checkpoint("hpc_ckpt_1.ckpt"), 18)
    with pytest.raises(Crash):
        fit(IntervalCheckpoint("ckpts", every_n_train_steps=every), requeue, crash_after(18), train=50, max_steps=30)
    starts = []
    look = at("on_train_start", lambda trainer: starts.append(trainer.global_step))
    fit(IntervalCheckpoint(folder, every_n_train_steps=every), look, train=50, max_steps=30, ckpt_path="last")
    assert starts == [start]


def under_submitit(rank, *callbacks):
    """As `submitit.core.submission` starts a task, with a `scontrol` that notes what is saved by then."""
    from submitit.core.utils import DelayedSubmission, JobPaths
    from submitit.slurm.slurm import SlurmJobEnvironment

    submission = DelayedSubmission(print)
    submission.set_timeout(600, 3)
    os.environ.update(SLURM_JOB_ID="77", SLURM_PROCID=str(rank), PATH=f"{os.getcwd()}:{os.environ['PATH']}")
    SlurmJobEnvironment()._handle_signals(JobPaths(".", job_id="77"), submission)
    fit(saver(), *callbacks, train=20, max_epochs=1)


@pytest.fixture
def scontrol():
    pytest.importorskip("submitit")
    Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls ckpts) >> requeued\n')
    Path("scontrol").chmod(0o755)


@pytest.mark.parametrize("signalled", [0, 1, None])
def test_submitit_requeues_once_the_step_is_saved(scontrol, signalled):
    preempt = at("on_train_batch_start", send(signal.SIGUSR2), 1, signalled)
    outcomes = launch(lambda rank: under_submitit(rank, preempt))
    assert [each.exit_code for each in outcomes] == [-1, 128 + signal.SIGUSR2]
    assert Path("requeued").read_text() == "requeue 77 epoch=0-step=3.ckpt last.ckpt\n"


def test_under_submitit_sigterm_saves_and_waits_for_the_requeue(scontrol):
    signals = at("on_train_batch_start", send(), 1), at("on_train_batch_start", send(signal.SIGUSR2), 9)
    launch(lambda rank: under_submitit(rank, *signals))
    assert (saved(), Path("requeued").read_text()[:10]) == ([3, 11], "requeue 77")


def test_a_launch_trains_a_step_even_if_its_validation_takes_all_the_time():
    def work(rank):
        deadline.time = clock = Clock()
        slow = at("on_validation_batch_end", clock.tick)
        fit(saver(stop_after="5m"), slow, val=99, val_check_interval=2, train=9, max_epochs=1, ckpt_path="last")

    assert [exit_codes(work, size=1) for _ in range(2)] == [[75], [75]]
    assert saved() == [2, 3]


def test_the_validation_that_a_stock_resume_starts_with_is_left_on_a_signal():
    def work(rank):
        once = send()

        def note(trainer):
            with open("batches", "a") as seen:
                seen.write(".")
            once(trainer)

        fit(saver(), at("on_validation_batch_end", note), val=99, val_check_interval=2, max_epochs=1, ckpt_path="last")

    assert [exit_codes(work, size=1) for _ in range(2)] == [[143], [143]]
    assert os.path.getsize("batches") < 99
