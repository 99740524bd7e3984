import os
import signal
import time
from pathlib import Path

import lightning.pytorch as L
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, list_checkpoints
from tests.kit import Model, at, batches, count_in, fit, load, send, trainer
from tests.ranks import launch, on_ranks, wait_for


def saver(**options):
    return IntervalCheckpoint("ckpts", every_n_epochs=0, **options)


def saved():
    return [count_in(each) for each in list_checkpoints("ckpts")]


def exit_codes(work, size=2):
    outcomes = launch(work, size)
    assert [each.trace for each in outcomes] == [""] * size
    return [each.exit_code for each in outcomes]


@pytest.mark.parametrize("rank", [0, 1, None])
@pytest.mark.parametrize(
    ("hook", "step", "expected"),
    [
        ("on_train_batch_start", 1, 3),
        ("on_train_batch_end", 4, 4),
        ("on_train_epoch_end", 4, 4),
        ("on_train_start", 0, 1),
    ],
)
def test_a_signal_to_any_rank_saves_one_step_and_exits(rank, hook, step, expected):
    assert exit_codes(lambda _: fit(saver(), at(hook, send(), step, rank), max_epochs=9)) == [143, 143]
    assert saved() == [expected]


def test_signals_at_different_moments_wait_for_the_optimizer_step():
    def work(rank):
        late = at(
            "on_train_batch_start", lambda trainer: trainer.fit_loop.batch_idx == 4 + 2 * rank and send()(trainer)
        )
        fit(saver(), late, train=20, accumulate_grad_batches=4, max_epochs=1)

    assert exit_codes(work) == [143, 143]
    assert saved() == [2]


def test_a_long_uneven_validation_is_left_at_once_and_runs_again():
    def run(*callbacks, val):
        best = BestCheckpoint("best", monitor="score", mode="max")
        fit(saver(), best, *callbacks, model=Model([1, 0]), val=val, max_epochs=2, ckpt_path="last")
        return count_in(best.best_model_path)

    def work(rank):
        def note(trainer):
            with open(f"batches-{rank}", "a") as seen:
                seen.write(".")
            if os.path.getsize(f"batches-{rank}") == 5:
                send()(trainer)

        run(at("on_validation_batch_start", note), val=[2, 1000][rank])

    assert exit_codes(work) == [143, 143]
    assert (saved(), Path("batches-1").stat().st_size < 5 + 16, list_checkpoints("best")) == ([4], True, [])
    assert run(val=1) == 4


@pytest.mark.parametrize("where", ["in hooks", "in the step"])
def test_weights_that_validation_has_swapped_are_not_saved(where):
    class Swaps(Model):
        if where == "in hooks":

            def on_validation_start(self):
                self.count.data += 100

            def on_validation_end(self):
                self.count.data -= 100

        else:

            def validation_step(self, batch, batch_idx):
                self.count.data += (100, 0, -100)[batch_idx]
                if batch_idx == 0 and self.global_rank and not self.trainer.sanity_checking:
                    signal.raise_signal(signal.SIGTERM)

    signals = [at("on_validation_batch_end", send(), rank=1)] if where == "in hooks" else []
    options = {"val": 3, "max_epochs": 9, "num_sanity_val_steps": 0}
    assert exit_codes(lambda _: fit(saver(), *signals, model=Swaps(), **options)) == [143] * 2
    assert saved() == [4]


def test_a_signal_on_the_last_step_lets_the_run_end_properly():
    ended = at("on_train_end", lambda trainer: Path("ended").touch())
    assert exit_codes(lambda _: fit(saver(), ended, at("on_train_batch_end", send(), 3, 1), max_steps=3)) == [143] * 2
    assert (saved(), os.path.exists("ended")) == ([3], True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_the_users_handler_runs_and_is_restored(number):
    calls = []

    def own(number, frame):
        calls.append(number)

    earlier = signal.signal(number, own)
    try:
        with pytest.raises(SystemExit) as stop:
            fit(saver(signals=[number.name]), at("on_train_batch_end", send(number), 2), max_epochs=9)
        assert (stop.value.code, calls, saved(), signal.getsignal(number)) == (128 + number, [number], [2], own)
        fit(saver(signals=[number.name]), max_epochs=1, ckpt_path="last")
        assert signal.getsignal(number) is own
    finally:
        signal.signal(number, earlier)


def test_a_signal_to_the_workers_too():
    def work(rank):
        def signal_all(trainer):
            os.killpg(os.getpgid(0), signal.SIGTERM)  # The group that `launch` made for this rank.
            time.sleep(0.3)

        loader = DataLoader(batches(50).dataset, num_workers=2)
        fit(saver(), at("on_train_batch_start", signal_all, 2), train=loader, max_epochs=1)

    assert exit_codes(work) == [143, 143]
    assert saved() == [4]


@pytest.mark.parametrize("signals", [["SIGTERM"], ["SIGTERM", "SIGUSR1"]])
def test_slurm_requeue(signals):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)

    def work(rank):
        slurm = {
            "NTASKS": 2,
            "NTASKS_PER_NODE": 2,
            "PROCID": rank,
            "LOCALID": rank,
            "NODEID": 0,
            "JOB_ID": 77,
            "JOB_NAME": "j",
        }
        os.environ.update(
            {f"SLURM_{name}": str(value) for name, value in slurm.items()}, PATH=f"{os.getcwd()}:{os.environ['PATH']}"
        )
        callbacks = (
            at("on_train_batch_start", send(signal.SIGUSR1), 0, rank=1),
            at("on_train_batch_start", send(), 1 + ("SIGUSR1" in signals)),
        )
        fit(saver(signals=signals), *callbacks, max_epochs=1, plugins=[SLURMEnvironment()])

    assert exit_codes(work) == [138 if "SIGUSR1" in signals else 143] * 2
    assert Path("requeued").read_text() == "requeue 77\n"
    assert load("hpc_ckpt_1.ckpt")["global_step"] == 2
    assert saved() == [2 if "SIGUSR1" in signals else 3]


@pytest.mark.parametrize("target", ["rank", "parent"])
def test_a_launcher_that_forks_its_ranks_exits_as_they_do(target):
    def signal_once(trainer):
        os.kill(os.getppid() if target == "parent" else os.getpid(), signal.SIGTERM)
        wait_for(lambda: trainer.received_sigterm)

    def work(rank):
        fit(saver(), at("on_after_backward", signal_once, 0, rank=1), max_epochs=9, strategy="ddp_fork", devices=2)

    assert exit_codes(work, size=1) == [143]
    assert saved() == [2]


def test_no_signals_leaves_lightnings_handling():
    with pytest.raises(L.utilities.exceptions.SIGTERMException):
        fit(saver(signals=()), at("on_train_batch_end", send(), 2), max_epochs=9)
    assert saved() == []


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_start", "on_train_epoch_end"])
def test_the_trainer_knows_of_sigterm_at_once_and_still_saves(hook):
    def work(rank):
        seen = []
        look = at(hook, lambda trainer: seen.append(trainer.received_sigterm), 4, rank=1)
        last = at("on_exception", lambda trainer: seen.append(trainer.received_sigterm))
        with pytest.raises(SystemExit) as stop:
            fit(at(hook, send(), 4, rank=1), look, last, saver(), val=3, max_epochs=9)
        return stop.value.code, set(seen), len(seen) > 1

    assert on_ranks(work) == [(143, {True}, False), (143, {True}, True)]
    assert saved() == [6 if hook == "on_train_batch_start" else 4]


def test_another_signal_is_no_sigterm():
    made = trainer(saver(signals=["SIGUSR1"]), at("on_train_batch_end", send(signal.SIGUSR1), 2), max_epochs=9)
    with pytest.raises(SystemExit):
        made.fit(Model(), batches(4))
    assert not made.received_sigterm


def test_a_hook_that_raises_lightnings_exception_ends_the_run():
    def leave(trainer):
        raise L.utilities.exceptions.SIGTERMException

    with pytest.raises(L.utilities.exceptions.SIGTERMException):
        fit(saver(), at("on_validation_batch_end", leave), val=2, max_epochs=2)


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp_fork", "devices": 2}])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_an_exception_class_that_takes_no_status(monkeypatch, number, options):
    """As on Lightning's main branch."""
    monkeypatch.setattr(
        L.utilities.exceptions.SIGTERMException, "__init__", lambda self: SystemExit.__init__(self, 143)
    )
    strike = at("on_train_batch_end", send(number), 2)
    assert exit_codes(lambda _: fit(saver(signals=[number]), strike, max_epochs=9, **options), 1) == [128 + number]


def test_the_trainers_own_flag_counts_as_sigterm():
    def work(rank):
        flag = at("on_train_batch_end", lambda made: setattr(made._signal_connector, "received_sigterm", True), 2, 1)
        fit(flag, IntervalCheckpoint("ckpts"), train=9, max_epochs=1)

    assert [each.exit_code for each in launch(work)] == [143, 143]
    assert count_in("ckpts/last.ckpt") == 3
