"""A fault at each stage of a commit, slow disks, and errors that must be loud."""

import errno
import fcntl
import os
import resource
import signal
import stat
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

from lightning_ckpt_hooks import (
    BestCheckpoint,
    IntervalCheckpoint,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import durable
from lightning_ckpt_hooks.staging.stager import Stager
from tests.kit import (
    OWN_FILES,
    Crash,
    Model,
    at,
    batches,
    contents,
    count_in,
    crash_after,
    fit,
    load,
    names,
    our_warnings,
    trainer,
)
from tests.ranks import HANG_SECONDS, Outcome, launch, on_ranks

STAGES = [(durable.FullWriter, "write"), *[(os, name) for name in ("fsync", "replace", "link", "unlink")]]


@contextmanager
def fault_at(number, fault, thread="ckpt-hooks-writer"):
    """Call `fault` before the nth file operation of a writer thread. Yields the operations so far."""
    seen = []

    def spy(name, original):
        def operation(*args, **kwargs):
            if threading.current_thread().name.startswith(thread):
                seen.append((name, *args))
                if len(seen) == number:
                    fault()
            return original(*args, **kwargs)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STAGES:
            patch.setattr(owner, name, spy(name, getattr(owner, name)))
        yield seen


def job(epochs, folder="ckpts"):
    best = BestCheckpoint(folder, monitor="score", mode="max", filename="best")
    savers = (
        IntervalCheckpoint(folder, keep_last=1),
        best,
        SubmoduleSaver(folder, submodule="part", keep_last=1, save_final=False),
    )
    fit(*savers, model=Model([1, 2, 3]), max_epochs=epochs, ckpt_path="last")
    return best


def after_one_epoch(folder):
    """A copy with the links and the times, which is quicker than a fit."""
    if not os.path.exists("one-epoch"):
        job(1, "one-epoch")
    subprocess.run(["cp", "-a", "one-epoch", folder], check=True, timeout=HANG_SECONDS)
    return folder


def operations_of_one_save():
    folder = after_one_epoch("counted")
    with fault_at(0, None) as seen:
        job(2, folder)
    return seen


def test_the_order_of_a_commit():
    job(1)
    with fault_at(0, None) as seen:
        fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=2, ckpt_path="last")
    steps = [(name, os.path.basename(args[-1]) if name in ("replace", "unlink") else "") for name, *args in seen]
    steps = [step for step in steps if not step[1].endswith(".tmp") and step[0] != "write"]
    assert steps == [
        *[("fsync", ""), ("replace", "epoch=1-step=8.ckpt"), ("fsync", ""), ("fsync", "")],
        ("link", ""),  # From this hidden name, another thread copies `last.ckpt`.
        ("unlink", "epoch=0-step=4.ckpt"),
    ]


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_at_every_stage_loses_nothing(fault):
    operations = operations_of_one_save()
    assert len(operations) > 20
    manifest_stages = 0
    for number, (operation, *arguments) in enumerate(operations, 1):
        folder = after_one_epoch(f"stage-{number}")

        def work(rank, number=number, folder=folder):
            strike = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if fault == "kill" else no_space
            with fault_at(number, strike), our_warnings() as messages:
                job(2, folder)
            return messages

        try:
            outcome = launch(work, size=1)[0] if fault == "kill" else Outcome(0, work(0))
        except OSError as error:
            outcome = Outcome(1, error=error, trace=str(error))
        # Without a link, the writer makes the copy itself. A removal is of an old file, or of what a rename has left.
        prunes = operation == "unlink" and not arguments[0].endswith(".tmp")
        tidies = operation == "unlink" and number > 2 and operations[number - 3][0] == "replace" and not prunes
        if fault == "kill":
            assert outcome.exit_code == -9
        elif outcome.value and "Could not update" in outcome.value[0]:
            manifest_stages += 1
            assert (len(outcome.value), count_in(f"{folder}/last.ckpt")) == (1, 8)
        elif operation == "link" or prunes or tidies:
            assert outcome.exit_code == 0, outcome.trace
            assert ["Could not delete" in each for each in outcome.value] == [True] * prunes
            assert [count_in(f"{folder}/{name}") for name in ("last.ckpt", "best.ckpt")] == [8, 8]
        else:
            assert getattr(outcome.error, "errno", None) == errno.ENOSPC, (number, operation)
        assert main(["verify", folder]) == 0
        assert count_in(latest_checkpoint(folder)) in (4, 8)
        assert [each.score * 4 for each in list_checkpoints(folder) if each.score] == [
            count_in(best_checkpoint(folder))
        ]
        job(3, folder)
        assert sorted(os.listdir(folder)) == [
            *OWN_FILES,
            "best.ckpt",
            "epoch=2-step=12.ckpt",
            "last.ckpt",
            "part-epoch=2.pt",
        ]
    assert manifest_stages == (0 if fault == "kill" else 2 * 3)  # A write and a sync for each saver's file.


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_at_every_stage_of_the_copy_to_last_is_made_up_for(fault):
    folder = after_one_epoch("counted")
    with fault_at(0, None, "ckpt-hooks-copier") as seen:
        job(2, folder)
    errors = []
    for number in range(1, len(seen) + 1):
        folder = after_one_epoch(f"stage-{number}")

        def work(rank, number=number, folder=folder):
            strike = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if fault == "kill" else no_space
            with fault_at(number, strike, "ckpt-hooks-copier"):
                job(2, folder)

        errors.append(str(launch(work, size=1)[0].error))
        assert (main(["verify", folder]), count_in(latest_checkpoint(folder))) == (0, 8)
        job(2, folder)
        assert names(folder) == ["best.ckpt", "epoch=1-step=8.ckpt", "last.ckpt", "part-epoch=1.pt"]
        assert count_in(f"{folder}/last.ckpt") == 8
    assert any("last.ckpt: No space" in each for each in errors) == (fault == "error")


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_stops_every_rank_and_keeps_the_older_files(background):
    def work(rank):
        def fill_disk(trainer):
            trainer.checkpoint_callback.best_model_path  # noqa: B018  Waits for the first file.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))

        best = BestCheckpoint("ckpts", monitor="score", mode="max", background=background)
        pace = at("on_train_batch_end", lambda trainer: time.sleep(0.05 * (trainer.global_step > 8)))
        made = trainer(best, at("on_train_batch_end", fill_disk, 5), pace, max_epochs=50)
        with pytest.raises(OSError, match=r"Could not save .*best-epoch=1.*File too large"):
            made.fit(Model(range(50), ballast=10**6), batches(4), batches(1))
        return made.global_step, best.best_model_path

    (step, path), other = on_ranks(work)
    assert other == (step, path)
    assert step <= 12
    assert count_in(path) == 4
    assert sorted(os.listdir("ckpts")) == [*OWN_FILES, os.path.basename(path)]


@pytest.mark.parametrize("saver", [IntervalCheckpoint, lambda folder: SubmoduleSaver(folder, submodule="part")])
@pytest.mark.parametrize("folder", ["file/ckpts", "/proc"])
def test_an_unwritable_folder_fails_on_every_rank_before_the_first_step(saver, folder):
    Path("file").touch()
    for outcome in launch(lambda rank: fit(saver(folder), at("on_train_batch_start", lambda t: 1 / 0), max_epochs=1)):
        assert isinstance(outcome.error, OSError)
        assert f"Cannot save to {os.path.abspath(folder)}" in str(outcome.error)


def test_a_failed_last_write_fails_the_fit():
    with fault_at(2, no_space), pytest.raises(OSError, match="No space left"):
        fit(IntervalCheckpoint("ckpts"), max_epochs=1)
    assert names() == []


def test_a_checkpoint_that_cannot_be_pickled_fails_the_fit():
    model = Model()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(bad=lambda: 0)
    with pytest.raises(RuntimeError, match=r"Could not save .*pickle"):
        fit(IntervalCheckpoint("ckpts"), model=model, max_epochs=1)
    assert names() == []


def test_a_failed_delete_only_warns_and_the_next_run_tries_again(monkeypatch):
    original = os.unlink

    def refuse(path):
        return no_space() if str(path).endswith("step=4.ckpt") else original(path)

    with monkeypatch.context() as patch, our_warnings() as messages:
        patch.setattr(os, "unlink", refuse)
        fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=3)
    assert ["Could not delete" in each and "step=4" in each for each in messages] == [True]
    fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=4, ckpt_path="last")
    assert names() == ["epoch=3-step=16.ckpt", "last.ckpt"]


def test_an_exception_lets_the_pending_save_finish():
    with fault_at(2, lambda: time.sleep(0.3)), pytest.raises(Crash):
        fit(IntervalCheckpoint("ckpts"), crash_after(4), max_epochs=2)
    assert count_in("ckpts/last.ckpt") == 4


def test_training_goes_on_during_a_write_and_the_file_holds_its_own_step():
    class Remembers(Model):
        def on_train_batch_end(self, *args):
            self.history["steps"].append(self.global_step)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["history"] = self.history

    model, gate, opened = Remembers(), threading.Event(), []
    model.history = {"steps": []}
    with fault_at(1, lambda: opened.append(gate.wait(HANG_SECONDS))):
        fit(IntervalCheckpoint("ckpts"), at("on_train_batch_end", lambda t: gate.set(), 7), model=model, max_epochs=2)
    assert opened == [True]
    first = load("ckpts/epoch=0-step=4.ckpt")
    assert (first["state_dict"]["count"], first["history"]) == (4, {"steps": [1, 2, 3, 4]})


def test_a_slow_disk_makes_training_wait():
    behind, has_gone_on = [], threading.Event()

    def look(trainer):
        behind.append(trainer.global_step - len(list_checkpoints("ckpts")))
        if trainer.global_step:
            has_gone_on.set()

    with fault_at(1, lambda: has_gone_on.wait(HANG_SECONDS) and time.sleep(0.3)):
        fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), at("on_train_batch_start", look), train=6, max_epochs=1)
    assert max(behind) == 1


def test_every_rank_can_read_all_files_when_fit_returns():
    def work(rank):
        with fault_at(1, lambda: time.sleep(0.3)):
            fit(IntervalCheckpoint("ckpts"), max_epochs=1)
            return count_in("ckpts/last.ckpt")

    assert on_ranks(work) == [4, 4]


def test_the_users_own_save_is_synchronous():
    found = []

    def save(trainer):
        trainer.save_checkpoint("own.ckpt")
        found.append(count_in("own.ckpt"))

    fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), at("on_train_batch_end", save), max_epochs=1)
    assert found == [1, 2, 3, 4]


def test_files_have_the_users_permissions():
    earlier = os.umask(0o027)
    try:
        fit(IntervalCheckpoint("ckpts"), SubmoduleSaver("ckpts", submodule="part", format="safetensors"), max_epochs=1)
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("ckpts").iterdir()} == {0o640}


@pytest.mark.parametrize("lacks", [["link"], ["link", "symlink"]])
def test_a_file_system_without_locks_or_links(monkeypatch, lacks):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    for name in lacks:
        monkeypatch.setattr(os, name, unsupported)
    job(1)
    job(3)
    assert names() == ["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt", "part-epoch=2.pt"]
    assert [count_in(f"ckpts/{name}") for name in names()[:3]] == [12] * 3


def test_a_second_live_run_is_refused_and_changes_nothing():
    errors = []

    def second_run(trainer):
        before = contents(is_live=True)
        (outcome,) = launch(lambda rank: fit(IntervalCheckpoint("ckpts"), max_epochs=1), size=1)
        errors.append(str(outcome.error))
        assert contents(is_live=True) == before

    fit(IntervalCheckpoint("ckpts", background=False), at("on_train_batch_end", second_run, 5), max_epochs=2)
    assert f"Another live run is saving to {os.path.abspath('ckpts')}" in errors[0]


def test_the_workers_of_a_killed_run_do_not_keep_its_lock():
    def work(rank):
        if (killed := os.fork()) == 0:

            def die(trainer):
                if os.fork() == 0:
                    threading.Event().wait()  # An orphan, until `launch` ends the process group.
                os.kill(os.getpid(), signal.SIGKILL)

            fit(IntervalCheckpoint("ckpts", background=False), at("on_train_batch_end", die, 5), max_epochs=2)
        os.waitpid(killed, 0)
        return fit(IntervalCheckpoint("ckpts"), max_epochs=2, ckpt_path="last").global_step

    assert on_ranks(work, size=1) == [8]


def test_best_interval_and_last_on_one_step_are_one_snapshot_and_one_write(monkeypatch):
    dumps, snapshots, take = [], [], Stager.lay_out
    monkeypatch.setattr(Stager, "lay_out", lambda *args, **kwargs: snapshots.append(dumps[-1]) or take(*args, **kwargs))
    savers = [
        IntervalCheckpoint("ckpts", every_n_train_steps=2, every_n_epochs=1),
        BestCheckpoint("elsewhere", monitor="score", mode="max", save_top_k=-1),
    ]
    with fault_at(0, None) as seen:
        fit(
            *savers,
            at("on_save_checkpoint", lambda t: dumps.append(t.global_step)),
            model=Model([1, 2]),
            val_check_interval=2,
        )
    assert dumps == snapshots == [2, 4, 6, 8]
    assert len([each for each in seen if each[0] == "write" and bytes(each[2][:4]) == b"PK\3\4"]) == 4
    assert len(names()) + len(names("elsewhere")) == 9


@pytest.mark.parametrize("fault", [None, "a full disk", "Ctrl-C", "what cannot be pickled"])
def test_a_large_foreground_save_with_its_second_thread(monkeypatch, fault):
    fit(IntervalCheckpoint("ckpts"), max_epochs=1)
    before, written, write = names(), [], durable.FullWriter.write

    def failing(stream, data):
        written.append(len(data))
        if fault and sum(written) > 5_000_000:
            raise KeyboardInterrupt if fault == "Ctrl-C" else OSError(errno.ENOSPC, "No space left on device")
        return write(stream, data)

    monkeypatch.setattr(durable.FullWriter, "write", failing)
    model = Model()
    model.ballast = torch.rand(5_000_000)
    if fault == "what cannot be pickled":
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(lock=threading.Lock())
    expected, words = {
        "a full disk": (OSError, "Could not save .*No space left"),
        "Ctrl-C": (SystemExit, "^1$"),
        "what cannot be pickled": ((RuntimeError, TypeError), "cannot pickle '_thread.lock'"),
    }.get(fault, (None, None))
    with pytest.raises(expected, match=words) if fault else nullcontext():
        fit(IntervalCheckpoint("ckpts", background=False), model=model, max_epochs=1)
    assert "ckpt-hooks-serializer" not in [each.name for each in threading.enumerate()]
    if fault:
        assert names() == before
    else:
        assert torch.equal(load(latest_checkpoint("ckpts"))["state_dict"]["ballast"], model.ballast)
