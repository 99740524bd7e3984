"""`hang_timeout`, a rank 0 that is stuck after another has died, and a stop under torchrun."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, Dataset

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, list_checkpoints
from lightning_ckpt_hooks.preemption import crashes
from lightning_ckpt_hooks.saving.driver import SaveDriver
from tests.kit import ROOT, Crash, Model, at, count_in, crash_after, fit
from tests.ranks import HANG_SECONDS, free_port, launch, on_ranks
from tests.saving.test_faults import fault_at

SECONDS = 2


def saver(**options):
    return IntervalCheckpoint("ckpts", hang_timeout=SECONDS, **options)


def stuck_here(trainer):
    time.sleep(HANG_SECONDS)


def test_a_stuck_rank_and_one_that_waits_for_it_print_their_stacks_and_leave_once_the_write_is_done(capfd):
    def work(rank):
        with fault_at(1, lambda: time.sleep(2 * SECONDS)):
            fit(
                saver(),
                at("on_train_batch_start", stuck_here, 5, rank=1),
                max_epochs=3,
                logger=True,
                enable_progress_bar=True,
            )

    assert [each.exit_code for each in launch(work)] == [1, 1]
    output = capfd.readouterr().err
    assert all(
        each in output
        for each in ("Rank 0 has made no progress", "Rank 1 has made no", "in stuck_here", "parallel/distributed.py")
    )
    assert count_in("ckpts/last.ckpt") == 4


def test_it_ends_a_thread_that_holds_the_gil(capfd):
    def holds_the_gil(trainer):
        ctypes.PyDLL(None).sleep(HANG_SECONDS)

    (outcome,) = launch(lambda rank: fit(saver(), at("on_train_batch_start", holds_the_gil, 1), max_epochs=1), size=1)
    assert (outcome.exit_code, "in holds_the_gil" in capfd.readouterr().err) == (1, True)


def test_it_does_not_fire_in_a_slow_save_or_validation_or_after_fit():
    def work(rank):
        slow = at("on_validation_batch_start", lambda _: time.sleep(SECONDS / 8))
        with fault_at(1, lambda: time.sleep(1.5 * SECONDS)):
            made = fit(saver(every_n_train_steps=2), slow, model=Model([1]), val=12 if rank else 1, max_epochs=1)
        time.sleep(1.5 * SECONDS)
        return made.global_step

    assert on_ranks(work) == [4, 4]


class Slow(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 14

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def test_nor_in_a_replay():
    def run(seconds, *callbacks):
        callbacks = saver(every_n_train_steps=12), ExactResume(replay=True), *callbacks
        return fit(*callbacks, train=DataLoader(Slow(seconds)), max_epochs=1, ckpt_path="last").global_step

    assert isinstance(launch(lambda rank: run(0, crash_after(13)), size=1)[0].error, Crash)
    assert on_ranks(lambda rank: run(SECONDS / 8), size=1) == [14]


@pytest.mark.parametrize("name", ["hang_timeout", "on_change", "auto_resume"])
def test_a_bad_argument_is_named(name):
    with pytest.raises((TypeError, ValueError), match=name):
        IntervalCheckpoint(**{name: 0})


def test_rank_0_leaves_once_its_write_is_done_though_it_is_stuck_in_a_save(monkeypatch):
    """As under NCCL, where a collective with a dead rank neither fails nor ends."""
    monkeypatch.setattr(crashes, "_SECONDS_TO_NOTICE", 0.2)
    monkeypatch.setattr(SaveDriver, "is_saving", True)
    waits, steps = [], []
    monkeypatch.setattr(crashes, "delay_kill", lambda wait: waits.append(wait) or (lambda: None))
    is_writing = threading.Event()

    def about_to_kill(trainer):
        is_writing.wait(HANG_SECONDS)
        waits[0]()
        steps.extend(each.step for each in list_checkpoints("ckpts"))

    with fault_at(1, lambda: is_writing.set() or time.sleep(1)):
        fit(IntervalCheckpoint("ckpts"), at("on_train_batch_start", about_to_kill, 4), max_epochs=2)
    assert steps == [4]


SCRIPT = """
import os, sys, threading, time
from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.cli import main
from tests.kit import at, fit
from tests.ranks import wait_for

def start(trainer):
    print(trainer.global_step, file=open("starts", "a"))
    if sys.argv[1] == "stop":
        wait_for(lambda: os.path.exists("ckpts/.ckpt-hooks.status"))
        threading.Thread(target=main, args=[["stop", "ckpts"]], daemon=True).start()

saver = IntervalCheckpoint("ckpts", stop_after=0.001 if sys.argv[1] == "stop_after" else None)
steps = 10**6 if sys.argv[1] != "finish" else int(sys.argv[2])
options = {"train": 10**4, "max_steps": steps, "strategy": "ddp", "devices": 2}
fit(saver, at("on_train_start", start, rank=0), ckpt_path="last", **options)
"""


@pytest.mark.parametrize("how", ["stop", "stop_after"])
def test_torchruns_restart_does_not_undo_a_stop_and_the_next_launch_goes_on(how):
    def torchrun(*arguments):
        def work(rank):
            from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
            from torch.distributed.run import main

            where = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-conf=is_host=1"
            where += " --local-addr=127.0.0.1"
            with suppress(ChildFailedError):
                return (
                    main(
                        [
                            *where.split(),
                            *["--nproc-per-node=2", "--max-restarts=2", "--start-method=fork", "--run-path", "job.py"],
                            *arguments,
                        ]
                    )
                    or 0
                )
            return 1

        return on_ranks(work, size=1)[0]

    Path("job.py").write_text(SCRIPT)
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    assert torchrun(how) == (how == "stop_after")
    (step,) = [each.step for each in list_checkpoints("ckpts")]
    assert (torchrun("finish", str(step + 1)), Path("starts").read_text().split()) == (0, ["0", str(step)])


@pytest.mark.slow
def test_a_second_sigterm_ends_a_containers_first_process():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rpf", "true"], check=False).returncode:
        pytest.skip("needs a pid namespace")
    code = """
import os, signal, time
from lightning_ckpt_hooks import IntervalCheckpoint
from tests.kit import at, fit

def signal_twice(trainer):
    for _ in range(100):
        os.kill(1, signal.SIGTERM)
        time.sleep(0.1)

assert os.getpid() == 1
fit(IntervalCheckpoint("ckpts"), at("on_train_batch_start", signal_twice, 1), max_epochs=1)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    done = subprocess.run(
        ["unshare", "-rpf", sys.executable, "-c", code], env=environment, timeout=HANG_SECONDS, check=False
    )
    assert (done.returncode, list_checkpoints("ckpts")) == (signal.SIGTERM, [])
