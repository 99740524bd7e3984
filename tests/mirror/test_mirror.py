import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import fsspec
import pytest
import torch

from lightning_ckpt_hooks import (
    BestCheckpoint,
    BestStatsTracker,
    CheckpointMirror,
    IntervalCheckpoint,
    SubmoduleSaver,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import retry
from lightning_ckpt_hooks.filesystems.base import TEMPORARY, temporary_name
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.subfolders import new_temporary_name
from lightning_ckpt_hooks.mirror.transfer import Transfer
from tests.kit import (
    OWN_FILES,
    Crash,
    Model,
    at,
    batches,
    count_in,
    crash_after,
    fit,
    flip_bit,
    names,
    our_warnings,
    trainer,
)
from tests.ranks import HANG_SECONDS, launch, on_ranks, wait_for


def job(url, scores, *callbacks, timeout=HANG_SECONDS, **options):
    best = BestCheckpoint("ckpts", monitor="score", mode="max")
    savers = best, IntervalCheckpoint("ckpts", keep_last=1), SubmoduleSaver("ckpts", submodule="part", keep_last=1)
    options |= {"model": Model([*scores, 0]), "max_epochs": len(scores)}
    fit(*savers, CheckpointMirror(url, timeout=timeout), *callbacks, ckpt_path="last", **options)
    return best


def listing(url):
    fs, root = fsspec.core.url_to_fs(url)
    fs.invalidate_cache()
    return sorted(name for name in map(os.path.basename, fs.ls(root, detail=False)) if not name.startswith("."))


def count_at(url):
    with fsspec.open(url) as stream:
        return torch.load(stream, weights_only=True)["state_dict"]["count"].item()


def test_an_outage_in_mid_run_and_a_new_machine(s3, relay):
    def cut(trainer):
        fs, root = fsspec.core.url_to_fs(s3)
        wait_for(lambda: len(listing(s3)) == 4)
        # A cut between a file and its line in the manifest would give a warning of its own.
        wait_for(lambda: all(f'"{name}"'.encode() in fs.cat_file(f"{root}/{OWN_FILES[0]}") for name in listing(s3)))
        relay.down()

    def mend(trainer):
        wait_for(lambda: [each.step for each in list_checkpoints("ckpts")] == [8, 16])
        relay.up()

    outage = at("on_train_batch_start", cut, 5), at("on_train_batch_start", mend, 17)
    with our_warnings() as messages, pytest.raises(Crash):
        job(s3, [1, 5, 2, 3, 4, 4, 4], *outage, crash_after(21))
    assert ["Training and local saves go on" in each for each in messages] == [True]
    assert (listing(s3), main(["verify", s3]), count_at(f"{s3}/last.ckpt")) == (names(), 0, 20)
    shutil.rmtree("ckpts")
    best = job(s3, [0, 0, 0, 0, 0, 4, 4])
    assert best.best_model_path == os.path.abspath("ckpts/best-epoch=1-step=8-score=5.0000.ckpt")
    assert listing(s3) == names()
    tester = trainer(BestCheckpoint("ckpts", monitor="score", mode="max"), CheckpointMirror(s3))
    assert tester.test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]
    job(s3, [0] * 7 + [6])
    assert listing(s3) == names()


def test_two_ranks_with_lightnings_defaults_go_on_from_the_mirror():
    def work(scores):
        return lambda rank: job("far", scores, logger=True, enable_progress_bar=True).best_model_path

    on_ranks(work([2, 1]))
    shutil.rmtree("ckpts")
    assert [count_in(each) for each in on_ranks(work([0, 0, 1]))] == [4, 4]
    assert count_in("far/last.ckpt") == 12


@pytest.fixture
def gate(monkeypatch):
    """Uploads wait for it, with their file open. `seen` has their names."""
    gate, copy = threading.Event(), Transfer._copy
    gate.seen = []

    def held(mirror, source, target):
        gate.seen.append(os.path.basename(source.name))
        assert gate.wait(HANG_SECONDS)
        copy(mirror, source, target)

    monkeypatch.setattr(Transfer, "_copy", held)
    return gate


def test_training_and_pruning_do_not_wait_and_obsolete_files_are_skipped(gate):
    def release(trainer):
        assert names() == ["epoch=4-step=20.ckpt", "last.ckpt"]
        gate.set()

    started = at("on_train_batch_start", lambda trainer: wait_for(lambda: gate.seen), 5)
    with our_warnings() as messages:
        saver = IntervalCheckpoint("ckpts", keep_last=1)
        fit(saver, CheckpointMirror("far"), started, at("on_train_end", release), max_epochs=5)
    assert (gate.seen, names("far"), messages) == (["epoch=0-step=4.ckpt", "epoch=4-step=20.ckpt"], names(), [])


def test_a_mirror_that_is_behind_keeps_its_files_and_is_an_error_until_a_relaunch(gate):
    gate.set()
    job("far", [1])
    before = names("far")
    gate.clear()
    gate.seen.clear()
    with pytest.raises(TimeoutError, match=r"far still lacks 'best-epoch=1-step=8.*', 'epoch=1-step=8.ckpt', "):
        job("far", [1, 2], at("on_train_end", lambda trainer: wait_for(lambda: gate.seen)), timeout=0.2)
    assert (names("far"), gate.seen) == (before, ["best-epoch=1-step=8-score=2.0000.ckpt"])
    gate.set()
    wait_for(lambda: not os.path.exists("far/.ckpt-hooks.lock"))
    job("far", [1, 2])
    assert names("far") == names()


def test_a_signal_waits_for_the_mirror():
    signalled = at("on_train_batch_start", lambda trainer: signal.raise_signal(signal.SIGTERM), 5, rank=1)
    assert [each.exit_code for each in launch(lambda rank: job("far", [1, 2, 3], signalled))] == [143, 143]
    assert count_in("far/last.ckpt") == 7


def test_a_damaged_local_file_gives_way_to_its_copy():
    job("far", [2, 1])
    flip_bit("ckpts/epoch=1-step=8.ckpt")
    with our_warnings() as messages:
        job("far", [0, 0, 1])
    assert "far/epoch=1-step=8.ckpt" in messages[0]
    assert count_in(latest_checkpoint("far")) == 12


def test_another_runs_files_in_the_mirror_are_left_alone():
    fit(IntervalCheckpoint("far"), max_epochs=1)
    with pytest.warns(UserWarning, match="far holds files of an earlier run"):
        fit(IntervalCheckpoint("ckpts", keep_last=1), CheckpointMirror("far"), max_epochs=1)
    assert names("far") == ["epoch=0-step=4-v1.ckpt", "epoch=0-step=4.ckpt", "last.ckpt"]


def test_an_unreachable_mirror_is_an_error_only_with_an_empty_disk(s3, relay):
    job(s3, [1])
    relay.down()
    with our_warnings() as messages:
        job(s3, [1, 2], at("on_train_end", lambda trainer: relay.up()))
    assert "Trying again for about a minute" in messages[0]
    assert ("does not answer" in messages[1], count_at(f"{s3}/last.ckpt")) == (True, 8)
    relay.down()
    shutil.rmtree("ckpts")
    with pytest.raises((OSError, RuntimeError), match="Cannot reach the mirror"):
        job(s3, [1, 2, 3], crash_after(0))


@pytest.mark.parametrize(
    ("savers", "options", "message"),
    [
        (["a"], {"url": "s3://no-such-bucket/run"}, "Cannot save to s3://no-such-bucket"),
        (["a"], {"url": "s4://bucket"}, "s4"),
        (["a"], {"url": "a"}, "another URL"),
        ([], {"url": "far"}, "nothing to copy"),
        (["a", "b"], {"url": "far"}, "with `dirpath`"),
        (["a"], {"url": "far", "dirpath": "b"}, "but the savers write to"),
    ],
)
def test_a_wrong_set_up_fails_before_the_first_step(s3, savers, options, message):
    with pytest.raises((OSError, ValueError, RuntimeError), match=message):
        fit(*map(IntervalCheckpoint, savers), CheckpointMirror(**options), crash_after(0), max_epochs=1)


def test_dirpath_chooses_the_folder():
    savers = IntervalCheckpoint("a"), IntervalCheckpoint("b", every_n_train_steps=3)
    fit(*savers, CheckpointMirror("far", dirpath="b"), max_epochs=1)
    assert names("far") == names("b")


@pytest.mark.parametrize("signalled", [False, True])
def test_a_saver_whose_bucket_is_down_cancels_no_other(s3, relay, signalled):
    savers = (IntervalCheckpoint(each, every_n_train_steps=2 if each == s3 else 4) for each in (s3, "ckpts"))
    cut = at("on_train_batch_start", lambda trainer: relay.down(), 0 if signalled else 3)
    signals = [at("on_train_batch_end", lambda trainer: signal.raise_signal(signal.SIGTERM), 3)] * signalled
    wait = at("on_train_batch_start", lambda trainer: signalled or trainer.checkpoint_callback.best_model_path, 2)
    with pytest.raises((OSError, RuntimeError), match="Could not save s3://"):
        fit(*savers, cut, wait, *signals, max_epochs=2)
    assert count_in("ckpts/last.ckpt") == (3 if signalled else 4)


@pytest.mark.parametrize("loss", ["damage", "purge"])
def test_the_copy_of_a_lost_best_file_keeps_its_rank(loss):
    name = "best-epoch=0-step=4-score=5.0000.ckpt"

    def purge(trainer):
        wait_for(lambda: os.path.exists("far/part-epoch=1.pt") and os.path.exists("far/epoch=1-step=8.ckpt"))
        os.remove(f"ckpts/{name}")

    if loss == "damage":
        job("far", [5, 1])
        flip_bit(f"ckpts/{name}")
    best = job("far", [5, 1, 3], *[at("on_train_batch_start", purge, 9)] * (loss == "purge"))
    assert best.best_model_path.startswith(os.path.abspath(f"ckpts/{name.removesuffix('.ckpt')}"))
    assert (count_in(best.best_model_path), best.best_model_score) == (4, 5)
    assert [each.score for each in list_checkpoints("far") if each.score] == [5]


def test_a_file_that_is_deleted_in_the_mirror_is_copied_again():
    def delete(trainer):
        wait_for(lambda: os.path.exists("far/part-epoch=1.pt"))
        os.remove("far/best-epoch=0-step=4-score=5.0000.ckpt")

    job("far", [5, 1, 3], at("on_train_batch_start", delete, 9))
    assert names("far") == names()


@pytest.mark.parametrize("url", ["far", "memory://leftovers/far"])
def test_the_temporary_file_of_an_upload_that_an_outage_has_cut_goes_once_the_mirror_is_back(url, monkeypatch):
    def failing(call):
        def method(store, name, *args):
            if "far" in store.url and "weights" not in name and store.stat(first) and not is_back:
                raise OSError(errno.EIO, "The mirror is down")
            return call(store, name, *args)

        return method

    def mend(trainer):
        wait_for(lambda: names() == ["epoch=1-step=8.ckpt", "last.ckpt"])
        mirror.write(of_an_export, lambda stream: stream.write(b"under way"))
        is_back.append(True)
        wait_for(lambda: not mirror.stat(first))

    mirror, is_back = store_at(url), []
    first, of_an_export = temporary_name("epoch=0-step=4.ckpt"), temporary_name("weights.pt")
    for name in "rename", "remove":
        monkeypatch.setattr(type(mirror), name, failing(getattr(type(mirror), name)))
    cut = at("on_train_batch_start", lambda trainer: wait_for(lambda: mirror.stat(first)), 5)
    fit(
        IntervalCheckpoint("ckpts", keep_last=1),
        CheckpointMirror(url),
        cut,
        at("on_train_batch_start", mend, 9),
        max_epochs=3,
    )
    assert listing(url) == names()
    assert [name for name in mirror.files() if name.endswith(TEMPORARY)] == [of_an_export]


def test_what_a_killed_launch_has_left_goes_although_the_mirror_was_down_as_it_was_opened(monkeypatch):
    def down_once(store, name):
        monkeypatch.setattr(LocalStore, "remove_folder", remove)
        raise OSError(errno.EIO, "The mirror is down")

    os.makedirs(f"far/{new_temporary_name()}/shards")
    remove = LocalStore.remove_folder
    monkeypatch.setattr(LocalStore, "remove_folder", down_once)
    job("far", [1])
    assert [name for name in os.listdir("far") if name.endswith(TEMPORARY)] == []


def test_an_upload_of_the_users_into_the_mirror_outlasts_the_run(s3):
    def begin(trainer):
        uploads.append(fs.call_s3("create_multipart_upload", Bucket=bucket, Key=f"{prefix}/mine.pt")["UploadId"])

    (fs, root), uploads = fsspec.core.url_to_fs(s3), []
    bucket, _, prefix = root.partition("/")
    job(s3, [1], at("on_train_batch_start", begin, 1))
    assert [each["UploadId"] for each in fs.call_s3("list_multipart_uploads", Bucket=bucket)["Uploads"]] == uploads


def test_a_name_that_is_taken_in_the_mirror_is_left_to_its_owner():
    junk = at("on_train_batch_start", lambda trainer: Path("far/epoch=0-step=4.ckpt").write_text("mine"), 1)
    job("far", [1], junk)
    assert [each.step for each in list_checkpoints("far") if each.resumable] == [4, 4]
    assert Path("far/epoch=0-step=4.ckpt").read_text() == "mine"


def test_a_failed_write_to_a_bucket_cancels_no_later_local_save(s3, relay, monkeypatch):
    has_gone_on = threading.Event()

    class HeldUp(list):
        def __iter__(self):
            if threading.current_thread().name == "ckpt-hooks-writer":
                has_gone_on.wait(HANG_SECONDS)
            yield from super().__iter__()

    monkeypatch.setattr(retry, "PAUSES", HeldUp(retry.PAUSES))
    savers = IntervalCheckpoint(s3, every_n_train_steps=2), IntervalCheckpoint("ckpts", every_n_train_steps=3)
    cut = at("on_train_batch_start", lambda trainer: relay.down(), 0)
    with pytest.raises((OSError, RuntimeError), match=r"Could not save s3://.*step=2"):
        fit(*savers, cut, at("on_train_batch_end", lambda trainer: has_gone_on.set(), 3), max_epochs=2)
    assert count_in("ckpts/last.ckpt") == 3


def test_two_mirrors_and_a_tracker_share_an_sftp_host(sftp):
    callbacks = [BestStatsTracker(monitor="score", mode="max", path=f"{sftp}/stats.json")]
    for each in "ab":
        callbacks += [IntervalCheckpoint(each), CheckpointMirror(f"{sftp}/{each}", dirpath=each, timeout=HANG_SECONDS)]
    fit(*callbacks, model=Model([1, 2, 3], ballast=100_000))
    assert (names(), names("ckpts/a"), names("ckpts/b")) == (["a", "b", "stats.json"], names("a"), names("b"))
