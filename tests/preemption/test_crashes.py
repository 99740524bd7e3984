"""`save_on_exception`, and what else must hold when a process ends badly."""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, list_checkpoints
from lightning_ckpt_hooks.saving import writer
from tests.kit import Crash, Model, at, count_in, crash, crash_after, fit, our_warnings
from tests.processes import forked
from tests.ranks import HANG_SECONDS, launch, wait_for
from tests.saving.test_faults import fault_at, no_space


def saver():
    return IntervalCheckpoint("ckpts", every_n_train_steps=5, save_on_exception=True)


def saved():
    return [count_in(each) for each in list_checkpoints("ckpts")]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("hook", "step"),
    [
        *[(hook, 7) for hook in ("on_train_batch_start", "on_after_backward", "on_before_optimizer_step")],
        ("on_train_batch_end", 7),
        *[(hook, 8) for hook in ("on_validation_batch_start", "on_train_epoch_end", "on_train_epoch_start")],
    ],
)
def test_the_last_whole_step_is_saved_and_training_goes_on_from_it(hook, step, accumulate):
    options = {"train": 4 * accumulate, "val": 1, "accumulate_grad_batches": accumulate, "max_epochs": 3}
    with pytest.raises(Crash):
        fit(saver(), at(hook, crash, step), **options)
    assert saved() == [5, step]
    made = fit(saver(), ckpt_path="last", **options)
    assert (made.global_step, made.lightning_module.count) == (12, 12)


def test_exact_resume_says_that_the_file_is_not_exact():
    with pytest.raises(Crash):
        fit(saver(), ExactResume(), crash_after(7), max_epochs=3)
    with our_warnings() as messages:
        fit(saver(), ExactResume(), max_epochs=3, ckpt_path="last")
    assert ["not bit for bit" in each for each in messages] == [True]


class Strikes(Model):
    """In the middle of its eighth optimizer step."""

    def __init__(self, strike):
        super().__init__()
        self.strike = strike

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.count == 8 and self.strike())
        return optimizer


def test_a_half_applied_step_is_not_saved():
    with our_warnings() as messages, pytest.raises(Crash):
        fit(saver(), model=Strikes(lambda: crash(None)), max_epochs=3)
    assert (saved(), ["being applied" in each for each in messages]) == ([5], [True])


def test_ctrl_c_lets_the_step_finish():
    with pytest.raises(SystemExit):
        fit(saver(), model=Strikes(lambda: signal.raise_signal(signal.SIGINT)), max_epochs=3)
    assert saved() == [5, 8]


def test_weights_that_are_swapped_in_are_not_saved():
    swap = at("on_validation_start", lambda trainer: trainer.lightning_module.count.data.add_(100), 8)
    with our_warnings() as messages, pytest.raises(Crash):
        fit(saver(), swap, at("on_validation_batch_end", crash, 8), val=1, max_epochs=3)
    assert (saved(), ["swapped" in each for each in messages]) == ([5], [True])


def test_a_failed_save_does_not_hide_the_error():
    refuses = at("on_save_checkpoint", lambda trainer: no_space(), 7)
    with our_warnings() as messages, pytest.raises(Crash):
        fit(saver(), refuses, crash_after(7), max_epochs=3)
    assert ["No space left" in each for each in messages] == [True]


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_of_two_ranks_with_lightnings_defaults(rank):
    strike = at("on_before_backward", crash, 7, rank)
    outcomes = launch(lambda _: fit(saver(), strike, max_epochs=3, logger=True, enable_progress_bar=True))
    assert (type(outcomes[rank].error), saved()) == (Crash, [5, 7])


def test_a_hook_that_needs_the_other_ranks_is_not_left_waiting():
    def work(rank):
        gathers = at("on_save_checkpoint", lambda trainer: trainer.strategy.barrier())
        with our_warnings() as messages, pytest.raises(Crash):
            fit(saver(), gathers, crash_after(7), max_epochs=3)
        return ["needs the other ranks" in each for each in messages]

    assert ([each.value for each in launch(work)], saved()) == ([[True], []], [5])


@pytest.mark.slow
def test_rank_zero_of_a_plain_ddp_script_is_not_killed_under_its_write():
    Path("train.py").write_text("""
import os, time, psutil
from lightning_ckpt_hooks import IntervalCheckpoint
from tests.kit import at, fit, watch_ranks_closely
from tests.ranks import wait_for
from tests.saving.test_faults import fault_at

def outlast_the_other_rank():
    wait_for(lambda: not psutil.Process().children())  # Lightning's launcher has found it dead.
    time.sleep(0.5)

watch_ranks_closely()
strike = at("on_train_batch_start", lambda trainer: os._exit(1), 5, rank=1)
with fault_at(1, outlast_the_other_rank):
    fit(IntervalCheckpoint("ckpts"), strike, max_epochs=3, strategy="ddp", devices=2)
""")
    with forked("train.py") as process:
        process.join(HANG_SECONDS)
        assert process.exitcode in (1, -signal.SIGKILL)
    assert saved() == [4]


def test_a_write_that_does_not_return_is_named(monkeypatch):
    monkeypatch.setattr(writer, "SLOW_WRITE_SECONDS", 0.05)
    with our_warnings() as messages, fault_at(1, lambda: wait_for(lambda: messages)):
        fit(IntervalCheckpoint("ckpts"), max_epochs=1)
    assert ["step=4.ckpt has not returned" in each for each in messages] == [True]


def wait_until_another_counts(number):
    """Signals that come close together are one. After that, the system's own action is back."""
    action_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    wait_for(lambda: action_of(number) is None)


@pytest.mark.parametrize("signals", [(), ("SIGTERM",)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_a_process_whose_write_hangs(number, signals):
    def hang():
        os.kill(os.getpid(), number)
        wait_until_another_counts(number)
        Path("survived the first").touch()
        os.kill(os.getpid(), number)
        threading.Event().wait()

    def work(rank):
        with fault_at(1, hang):
            fit(IntervalCheckpoint("ckpts", signals=signals), max_epochs=1)

    assert (launch(work, size=1)[0].exit_code, os.path.exists("survived the first")) == (-number, True)


def test_an_orphaned_worker_obeys_sigterm():
    class Stuck(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            Path("worker").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGKILL)
            threading.Event().wait()

    def work(rank):
        if (trainer := os.fork()) == 0:
            fit(IntervalCheckpoint("ckpts"), train=DataLoader(Stuck(), num_workers=1), max_epochs=1)
        os.waitpid(trainer, 0)
        worker = psutil.Process(int(Path("worker").read_text()))
        worker.terminate()
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)

    assert launch(work, size=1)[0].exit_code == 0


def test_a_second_signal_ends_a_rank_that_waits_in_a_collective():
    def signal_the_other(trainer):
        other = psutil.Process(int(Path("pid-0").read_text()))
        wait_for(lambda: os.path.exists("backward"))
        time.sleep(0.3)  # The test passes without this too, but the handler might then run before the collective.
        other.terminate()
        wait_for(lambda: os.path.exists("survived the first"))
        other.terminate()
        wait_for(lambda: not other.is_running())
        os._exit(0)

    def report():
        wait_until_another_counts(signal.SIGTERM)
        Path("survived the first").touch()

    def enter_backward(trainer):
        threading.Thread(target=report, daemon=True).start()
        Path("backward").touch()

    def work(rank):
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        hooks = (
            at("on_before_backward", enter_backward, 2, rank=0),
            at("on_before_backward", signal_the_other, 2, rank=1),
        )
        fit(IntervalCheckpoint("ckpts"), *hooks, max_epochs=1)

    assert launch(work)[0].exit_code == -signal.SIGTERM


def test_a_signal_to_a_worker_is_not_the_ranks_first():
    def signal_twice(trainer):
        psutil.Process().children()[0].terminate()
        time.sleep(0.8)
        signal.raise_signal(signal.SIGTERM)

    def work(rank):
        loader = DataLoader(range(9), num_workers=1)
        fit(IntervalCheckpoint("ckpts"), at("on_train_batch_end", signal_twice, 2), train=loader, max_epochs=1)

    assert (launch(work, size=1)[0].exit_code, saved()) == (143, [2])


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_that_a_launcher_forks_save_too(rank):
    strike = at("on_before_backward", crash, 7, rank)

    def work(_):
        with pytest.raises(Exception, match="Crash"):
            fit(saver(), strike, max_epochs=3, strategy="ddp_fork", devices=2)

    assert (launch(work, size=1)[0].trace, saved()) == ("", [5, 7])
