import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, best_checkpoint
from lightning_ckpt_hooks.directory import lease, process
from lightning_ckpt_hooks.directory.lock import LOCK, Lock
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.saving.folders import Folders
from tests.kit import Crash, Model, at, count_in, crash_after, fit, names, our_warnings
from tests.ranks import HANG_SECONDS, launch, on_ranks, wait_for


@pytest.fixture
def elsewhere(monkeypatch):
    """Each run seems to be on a machine of its own."""
    monkeypatch.setattr(process, "lives", lambda *_: None)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.parametrize("machine", ["same", "elsewhere"])
@pytest.mark.parametrize("place", ["disk", "no_locks", "s3", "s3 as the mirror"])
def test_a_second_live_run_is_refused(request, place, machine):
    for fixture in {machine, place} & {"elsewhere", "no_locks"}:
        request.getfixturevalue(fixture)
    url = request.getfixturevalue("s3") if "s3" in place else "ckpts"

    def savers(own):
        return (IntervalCheckpoint(own), CheckpointMirror(url)) if "mirror" in place else [IntervalCheckpoint(url)]

    def second(trainer):
        with pytest.raises(RuntimeError, match=rf"Another live run is saving to .*\(process {os.getpid()} on"):
            fit(*savers("second"), crash_after(0), max_epochs=1)

    assert fit(*savers("first"), at("on_train_batch_start", second, 1), max_epochs=1).global_step == 4
    assert fit(*savers("first"), max_epochs=2, ckpt_path="last").global_step == 8
    assert not {LOCK, lease.LEASE} & store_at(url).files().keys()


@pytest.mark.parametrize("machine", ["same", "elsewhere"])
def test_a_killed_run_holds_no_relaunch_on_s3_up(request, s3, machine, monkeypatch):
    if machine == "elsewhere":
        request.getfixturevalue("elsewhere")
    monkeypatch.setattr(lease, "SILENT_SECONDS", 1 if machine == "elsewhere" else 10 * HANG_SECONDS)
    kill = at("on_train_batch_start", lambda _: os.kill(os.getpid(), signal.SIGKILL), 5)
    launch(lambda rank: fit(IntervalCheckpoint(s3, background=False), kill, max_epochs=2), size=1)
    assert store_at(s3).stat(lease.LEASE)
    assert fit(IntervalCheckpoint(s3), max_epochs=2, ckpt_path="last").ckpt_path.endswith("step=4.ckpt")


@pytest.mark.parametrize("silent_for", [0, 10 * HANG_SECONDS])
def test_a_kernel_lock_that_has_outlived_its_run_is_broken(elsewhere, monkeypatch, silent_for):
    """As on NFS. Where the silence is old enough, there is no wait."""
    monkeypatch.setattr(lease, "SILENT_SECONDS", silent_for or 0.5)
    os.mkdir("ckpts")
    lease.Lease().write(LocalStore("ckpts"))
    os.utime(f"ckpts/{lease.LEASE}", (time.time() - silent_for,) * 2)
    code = f"import fcntl, sys; fcntl.flock(f := open('ckpts/{LOCK}', 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert fit(IntervalCheckpoint("ckpts"), max_epochs=1).global_step == 4
        holder.communicate(b"\n", HANG_SECONDS)


def test_of_two_that_find_a_prefix_free_at_once_one_gets_it(s3):
    store = store_at(s3)
    assert [lease.Lease().write(store), lease.Lease().write(store)] == [True, False]
    seen = store.stat(lease.LEASE)
    assert [lease.Lease().write(store, seen), lease.Lease().write(store, seen)] == [True, False]


def test_a_run_whose_folder_was_taken_over_stops_and_leaves_the_other_its_lock():
    locks = []

    def start_another(made):
        os.rename("ckpts", "gone")
        locks.append(Lock(LocalStore(os.path.abspath("ckpts"))))

    for callbacks in [at("on_train_batch_start", start_another, 1)], []:
        with pytest.raises(RuntimeError, match="Another live run"):
            fit(IntervalCheckpoint("ckpts"), *callbacks, max_epochs=1)
    locks[0].release()
    assert names() == []


@pytest.mark.parametrize("fate", ["deleted", "renamed"])
def test_a_folder_that_vanishes_is_locked_anew_and_the_run_keeps_its_best_score(fate):
    def vanish(trainer):
        os.rename("ckpts", "gone")  # In one step, since the poller may be writing there.
        if fate == "deleted":
            shutil.rmtree("gone", ignore_errors=True)

    def second_run(trainer):
        with pytest.raises(RuntimeError, match="Another live run"):
            Lock(LocalStore(os.path.abspath("ckpts")))

    def work(rank):
        scores, warned = [], []
        for stop in 21, 99:
            best = BestCheckpoint("ckpts", monitor="score", mode="max")
            hooks = [
                at("on_train_batch_start", lambda _, best=best: best.last_model_path, 8),
                at("on_train_batch_start", vanish, 9, rank=0),
                at("on_train_batch_start", second_run, 17, rank=0),
                at(
                    "on_train_batch_start",
                    lambda t, best=best: t.global_step > 8 and scores.append(best.best_model_score.item()),
                ),
            ]
            with our_warnings() as messages, suppress(Crash):
                savers = best, IntervalCheckpoint("ckpts", keep_last=1), crash_after(stop)
                fit(
                    *savers,
                    *hooks,
                    model=Model([1, 9, 2, 3, 1, 4]),
                    ckpt_path="last",
                    logger=True,
                    enable_progress_bar=True,
                )
            warned += ["was deleted or moved under this run" in each for each in messages]
            dist.barrier()
        return set(scores), best.best_model_score.item(), warned

    assert on_ranks(work) == [({9}, 9, [True]), ({9}, 9, [])]
    assert count_in(best_checkpoint("ckpts")) == 24


def test_a_prefix_that_is_emptied_is_locked_anew(s3, elsewhere):
    store, best = store_at(s3), BestCheckpoint(s3, monitor="score", mode="max", background=False)

    def empty(trainer):
        earlier = store.stat(lease.LEASE)
        store.remove(os.path.basename(best.best_model_path))
        while not lock().is_in_doubt:
            store.remove(lease.LEASE)
            time.sleep(0.05)
        wait_for(lambda: store.stat(lease.LEASE) not in (None, earlier))

    def lock():
        return best._run.use(Folders).distinct[0]._lock

    with pytest.warns(UserWarning, match="was deleted or moved under this run"):
        fit(best, IntervalCheckpoint(s3), at("on_train_batch_start", empty, 5), model=Model([9, 1, 2]))
    assert (best.best_model_score, best_checkpoint(s3)) == (9, best.best_model_path)


def test_with_a_mirror_the_files_of_a_vanished_folder_come_back():
    def vanish(trainer):
        wait_for(lambda: Path("far/epoch=1-step=8.ckpt").exists())
        os.rename("ckpts", "gone")

    best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best")
    savers = best, IntervalCheckpoint("ckpts", keep_last=1), CheckpointMirror("far")
    fit(*savers, at("on_train_batch_start", vanish, 9), model=Model([1, 9, 2, 3]))
    assert (names(), count_in(best.best_model_path), best.best_model_score) == (names("far"), 8, 9)
    assert names() == ["best.ckpt", "epoch=3-step=16.ckpt", "last.ckpt"]


def test_a_lease_that_was_copied_with_the_files_refuses_nothing(s3, monkeypatch):
    def start_a_copy(trainer):
        store_at(f"{s3}-copy").duplicate(lease.LEASE, store_at(s3), lease.LEASE)
        monkeypatch.setattr(lease, "SILENT_SECONDS", 0.5)
        assert fit(IntervalCheckpoint(f"{s3}-copy"), max_epochs=1).global_step == 4

    fit(IntervalCheckpoint(s3), at("on_train_batch_start", start_a_copy, 1), max_epochs=1)
