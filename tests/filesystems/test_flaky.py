"""Storage that fails for a while, lacks a feature, or holds other people's files."""

import errno
import fcntl
import json
import os
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, best_checkpoint, latest_checkpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import durable, local, retry
from lightning_ckpt_hooks.formats import metadata
from tests.kit import OWN_FILES, Model, at, count_in, fit, names, our_warnings
from tests.ranks import HANG_SECONDS, wait_for
from tests.saving.test_faults import fault_at


def job(scores, *callbacks, folder="ckpts"):
    best = BestCheckpoint(folder, monitor="score", mode="max", filename="best")
    made = fit(best, IntervalCheckpoint(folder, keep_last=1), *callbacks, model=Model(scores), ckpt_path="last")
    return made.lightning_module.count.item(), best.best_model_score.item()


def fail(number):
    def raises(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return raises


@contextmanager
def failing_reads(name, times, number=errno.EIO):
    left, original = [times], local.LocalStore.open

    def opened(store, asked):
        stream = original(store, asked)
        if asked == name and left[0]:
            left[0] -= 1
            stream.read = fail(number)
        return stream

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local.LocalStore, "open", opened)
        yield


def test_one_failed_read_does_not_unrank_the_best_file():
    job([5, 1])
    with failing_reads("best.ckpt", 1), our_warnings() as messages:
        assert job([0, 0, 2]) == (12, 5)
    assert ["Trying again" in each for each in messages] == [True]


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("name", ["best.ckpt", "epoch=1-step=8.ckpt"])
def test_a_file_that_stays_unreadable_is_an_error_and_no_damage(name, number):
    job([5, 1])
    with failing_reads(name, 99, number):
        with pytest.raises(OSError, match=f"Cannot read .*{name}"):
            job([0, 0, 2])
        assert main(["verify", "ckpts"]) == 1
    assert job([0, 0, 2]) == (12, 5)


def test_a_mark_is_lifted_once_the_file_verifies():
    job([5, 1])
    manifest = Path("ckpts/.ckpt-hooks.jsonl")
    line = next(json.loads(each) for each in manifest.read_text().splitlines() if '"best.ckpt"' in each)
    del line["crc"], line["diverged"]  # As 0.1.0 wrote it.
    manifest.write_bytes(manifest.read_bytes() + metadata.encode({**line, "damaged": True}) + b"\n")
    assert (count_in(best_checkpoint("ckpts")), job([0, 0, 2])) == (4, (12, 5))


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.ETIMEDOUT])
@pytest.mark.parametrize("stage", [2, 3, 4, 5])
def test_a_transient_error_in_a_write_is_tried_again(number, stage):
    with fault_at(stage, fail(number)), our_warnings() as messages:
        job([1, 2])
    assert (names(), len(messages)) == (["best.ckpt", "epoch=1-step=8.ckpt", "last.ckpt"], 1)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.EROFS])
def test_a_lasting_error_is_not(number):
    with fault_at(2, fail(number)), pytest.raises(OSError, match=os.strerror(number)):
        job([1, 2])


def test_training_goes_on_through_an_outage_of_the_bucket(s3, relay, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", [0.1] * 10 * HANG_SECONDS)

    def mend(trainer):
        wait_for(lambda: messages)
        relay.up()

    outage = at("on_train_batch_end", lambda trainer: relay.down(), 4), at("on_train_batch_end", mend, 7)
    with our_warnings() as messages:
        assert job([2, 1], *outage, folder=s3) == (8, 2)
    assert (["Trying again" in each for each in messages], main(["verify", s3])) == ([True], 0)


@pytest.mark.parametrize(
    ("code", "status", "is_transient"),
    [("ExpiredToken", 400, True), ("SlowDown", 503, True), ("AccessDenied", 403, False), ("NoSuchBucket", 404, False)],
)
def test_which_answers_of_s3_are_transient(code, status, is_transient):
    errors, exceptions = pytest.importorskip("s3fs.errors"), pytest.importorskip("botocore.exceptions")
    answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    assert retry.is_transient(errors.translate_boto_error(exceptions.ClientError(answer, "GetObject"))) is is_transient


def test_touch_changes_nothing():
    def touch(trainer):
        [each.last_model_path for each in trainer.checkpoint_callbacks]  # Waits for the write and its copy.
        for path in Path("ckpts").iterdir():
            with suppress(FileNotFoundError) if path.suffix == ".tmp" else nullcontext():  # Our threads are at work.
                os.utime(path, (trainer.global_step, trainer.global_step))

    job([1, 2, 3], at("on_train_batch_start", touch))
    assert {name: count_in(f"ckpts/{name}") for name in names()} == dict.fromkeys(
        ["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"], 12
    )


@pytest.mark.parametrize("name", ["model.ckpt", "last.ckpt", "best.ckpt", "x.pt", "x.safetensors", ".ckpt-hooks.jsonl"])
@pytest.mark.parametrize(
    "make",
    [
        os.mkfifo,
        os.mkdir,
        lambda path: Path(path).write_text("mine"),
        lambda path: os.symlink(os.path.abspath(path), path),
    ],
)
def test_no_foreign_thing_stops_a_fit_or_hangs_a_command(name, make):
    os.mkdir("ckpts")
    os.mkdir("ckpts/.last.ckpt.ckpt-hooks.tmp")
    make(f"ckpts/{name}")
    Path("ckpts/notes_step1.ckpt").write_text("mine")
    assert [job([1]), job([0, 2])] == [(4, 1), (8, 2)]
    assert (count_in(latest_checkpoint("ckpts")), main(["ls", "ckpts"]), main(["verify", "ckpts"])) == (8, 0, 1)
    assert Path("ckpts/notes_step1.ckpt").read_text() == "mine"


@pytest.mark.parametrize("lacks", ["append", "rename"])
def test_mounts_that_lack_a_feature(monkeypatch, lacks):
    def no_append(path, mode="r", *args, **kwargs):
        return fail(errno.ENOTSUP)() if "a" in mode else open(path, mode, *args, **kwargs)

    monkeypatch.setattr(local, "open", no_append, raising=False)
    for name in ("replace", "link", "symlink") if lacks == "rename" else ():
        monkeypatch.setattr(os, name, fail(errno.ENOSYS))
    with our_warnings() as messages:
        assert [job([1, 2]), job([0, 0, 3])] == [(8, 2), (12, 3)]
    assert (len(os.listdir("ckpts")), count_in("ckpts/last.ckpt"), messages) == (3 + len(OWN_FILES), 12, [])


@pytest.mark.parametrize("name", ["a b#c%20", "lr=1e-3?x", "a::b", "[0]*", "ü+&"])
@pytest.mark.parametrize("where", ["s3", "memory"])
def test_any_characters_in_a_url(request, tmp_path, where, name):
    url = f"{request.getfixturevalue('s3') if where == 's3' else f'memory://{tmp_path.name}'}/{name}"
    assert [job([2], folder=url), job([0, 1], at("on_train_batch_start", lambda t: 1 / t.global_step), folder=url)] == [
        (4, 2),
        (8, 2),
    ]
    assert latest_checkpoint(url) == f"{url}/epoch=1-step=8.ckpt"


def test_sftp_saves_prunes_and_resumes(sftp):
    with our_warnings() as messages:
        assert [job([1, 3], folder=sftp), job([0, 0, 2], folder=sftp)] == [(8, 3), (12, 3)]
    assert (names(), messages) == (["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"], [])


def test_macos_gets_a_full_sync(monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    durable.write_new(lambda stream: stream.write(b"1"), "file")
    assert calls == [51]
