import asyncio
import io
import os
import signal

import fsspec
import pytest
import s3fs
import torch

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointLoader,
    IntervalCheckpoint,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import s3 as s3_store
from tests.kit import OWN_FILES, Model, batches, fit, our_warnings, trainer
from tests.ranks import launch, on_ranks

SCORES = [1, 9, 2, 3, 4]
MULTIPART = 5_000_000  # 20 MB, in three parts.


def savers(url):
    return IntervalCheckpoint(url, keep_last=2), BestCheckpoint(url, monitor="score", mode="max")


def job(url, epochs, ballast=0):
    return fit(*savers(url), model=Model(SCORES, ballast=ballast), max_epochs=epochs, ckpt_path="last")


def listing(url):
    fs, root = fsspec.core.url_to_fs(url)
    fs.invalidate_cache()
    return sorted(path.rsplit("/", 1)[1] for path in fs.ls(root, detail=False))


def count_at(url):
    with fsspec.open(url) as stream:
        return torch.load(io.BytesIO(stream.read()), weights_only=True)["state_dict"]["count"].item()


def uploads(url):
    return fsspec.filesystem("s3").list_multipart_uploads(url.split("/")[2])


@pytest.fixture(params=["s3", "memory"])
def url(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else f"memory://{tmp_path.name}/run"


def test_saving_pruning_last_and_best(url):
    job(url, 3)
    assert job(url, 5).ckpt_path == f"{url}/epoch=2-step=12.ckpt"
    best = "best-epoch=1-step=8-score=9.0000.ckpt"
    assert listing(url) == [*OWN_FILES, best, "epoch=3-step=16.ckpt", "epoch=4-step=20.ckpt", "last.ckpt"]
    assert count_at(f"{url}/last.ckpt") == 20
    assert best_checkpoint(url) == f"{url}/{best}"
    assert trainer(*savers(url)).test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 8}]


def test_fallback_from_damaged_files_and_a_lost_record(url):
    job(url, 4)
    fs = fsspec.core.url_to_fs(url)[0]
    for name in "epoch=3-step=16.ckpt", "last.ckpt":
        data = bytearray(fs.cat(f"{url}/{name}"))
        data[len(data) // 2] ^= 1
        fs.pipe(f"{url}/{name}", bytes(data))
    fs.rm(f"{url}/.ckpt-hooks.jsonl")
    with our_warnings() as messages:
        assert job(url, 5).ckpt_path == f"{url}/epoch=2-step=12.ckpt"
    assert f"{url}/epoch=3-step=16.ckpt" in messages[0]
    assert {"epoch=3-step=16.ckpt", "epoch=3-step=16-v1.ckpt", "last-v1.ckpt"} < set(listing(url))


def test_two_ranks_and_a_multipart_upload(s3):
    assert on_ranks(lambda rank: [job(s3, n, MULTIPART).ckpt_path for n in (1, 2)][1]) == 2 * [
        f"{s3}/epoch=0-step=4.ckpt"
    ]
    assert "-" in fsspec.filesystem("s3").info(best_checkpoint(s3), refresh=True)["ETag"]
    assert count_at(latest_checkpoint(s3)) == 8


@pytest.mark.parametrize("fault", ["denied", "killed"])
def test_an_upload_that_fails_half_way_publishes_nothing(s3, fault):
    job(s3, 1, MULTIPART)
    before = listing(s3)

    def work(rank):
        original = s3fs.S3FileSystem._call_s3

        async def call(self, method, *args, **kwargs):
            if method == "upload_part" and kwargs["PartNumber"] == 2:
                if fault == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise PermissionError("Access Denied")
            return await original(self, method, *args, **kwargs)

        s3fs.S3FileSystem._call_s3 = call
        job(s3, 2, MULTIPART)

    for outcome in launch(work, size=1 if fault == "killed" else 2):
        assert outcome.exit_code == -9 if fault == "killed" else isinstance(outcome.error, PermissionError)
    assert set(listing(s3)) - set(before) == ({".ckpt-hooks.lease"} if fault == "killed" else set())
    assert set(before) <= set(listing(s3))
    assert len(uploads(s3)) == (fault == "killed")
    fit(IntervalCheckpoint(s3, every_n_epochs=0, save_final=False), max_epochs=1)
    assert uploads(s3) == []


def test_parts_go_several_at_once_and_no_more_are_held(s3, monkeypatch):
    monkeypatch.setattr(s3_store, "PART_BYTES", 5 << 20)
    in_flight, most, sizes, original = set(), [], {}, s3fs.S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        if method != "upload_part":
            return await original(self, method, *args, **kwargs)
        in_flight.add(number := kwargs["PartNumber"])
        sizes[number] = len(kwargs["Body"])
        most.append(len(in_flight))
        while len(sizes) < s3_store.PARTS_IN_FLIGHT:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2 * (number == 1))  # The answers come out of order.
        answer = await original(self, method, *args, **kwargs)
        in_flight.remove(number)
        return answer

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    fit(IntervalCheckpoint(s3), model=Model(ballast=9_000_000), max_epochs=1)
    assert max(most) == s3_store.PARTS_IN_FLIGHT
    assert [sizes[number] for number in range(1, 7)] == 6 * [5 << 20]
    assert main(["verify", s3]) == 0


def test_parts_grow_with_a_file_that_would_have_too_many(s3, monkeypatch):
    monkeypatch.setattr(s3_store, "_PLANNED_PARTS", 2)
    fit(IntervalCheckpoint(s3), model=Model(ballast=9_000_000), max_epochs=1)
    assert fsspec.filesystem("s3").info(latest_checkpoint(s3), refresh=True)["ETag"].endswith('-3"')


def test_a_missing_bucket_fails_before_the_first_step(s3):
    with pytest.raises(OSError, match="Cannot save to s3://no-such-bucket/run"):
        job("s3://no-such-bucket/run", 1)


def test_one_write_serves_a_local_and_a_remote_saver(s3):
    fit(IntervalCheckpoint(s3), BestCheckpoint("ckpts", monitor="score", mode="max"), model=Model([1]))
    assert [each.step for each in list_checkpoints(s3) + list_checkpoints("ckpts")] == [4, 4]
    assert main(["verify", s3]) == 0


@pytest.mark.parametrize("form", ["pt", "safetensors"])
def test_exports_and_the_loader_and_the_command_line(s3, form):
    trained, fresh = Model(SCORES), Model()
    fit(*savers(s3), SubmoduleSaver(s3, submodule="part", format=form), model=trained, max_epochs=2)
    assert main(["export", s3, f"{s3}/out.{form}", "--submodule", "part"]) == main(["ls", s3]) == 0
    assert main(["average", s3, f"{s3}/mean.ckpt", "--last", "2"]) == 0
    assert count_at(f"{s3}/mean.ckpt") == 6
    for name in "out", "part-final":
        fit(CheckpointLoader(f"{s3}/{name}.{form}", submodule="part"), model=fresh, max_epochs=1)
        assert torch.equal(fresh.part[0].weight, trained.part[0].weight)
        fresh = Model()


def test_last_is_copied_in_parts_that_go_at_once(s3, monkeypatch):
    monkeypatch.setattr(s3_store, "COPIED_PART_BYTES", 5 << 20)
    monkeypatch.setattr(s3_store, "_PLANNED_PARTS", 3)
    spans, original = [], s3fs.S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        if method == "upload_part_copy":
            spans.append(kwargs["CopySourceRange"])
            while len(spans) < 3:  # In series, the first would wait for ever.
                await asyncio.sleep(0.01)
        return await original(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    fit(IntervalCheckpoint(s3), model=Model(ballast=9_000_000), max_epochs=1)
    fs = fsspec.filesystem("s3")
    assert fs.cat(f"{s3}/last.ckpt") == fs.cat(f"{s3}/epoch=0-step=4.ckpt")
    assert (len(spans) in (3, 4), uploads(s3)) == (True, [])


def test_a_file_of_unknown_size_can_be_as_large_as_s3_allows():
    class Counted:
        count = 0

        def send(self, method, Body):
            self.count += 1

    writer, sizes = s3_store._PartWriter(Counted(), s3_store.PART_BYTES), []
    for _ in range(10_000):
        sizes.append(writer._room)
        writer._send()
    assert (len(set(sizes[:5000])), max(sizes), sum(sizes) > 5 << 40) == (1, 5 << 30, True)
