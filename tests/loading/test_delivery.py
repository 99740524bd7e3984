"""Each rank reads the file once at most, and one that cannot see it gets it from rank 0."""

import os
import shutil
from functools import wraps

import psutil
import pytest
import s3fs
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, CheckpointLoader, IntervalCheckpoint
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.in_memory import InMemoryFile
from tests.kit import Model, at, batches, fit, flip_bit, trainer
from tests.ranks import launch, on_ranks

BALLAST = 5_000_000
WAYS = ["last", "path", "path if it is there", "loader"]


def job(epochs, way="last", folder="ckpts", ballast=BALLAST, on_start=lambda: None):
    """Returns the weight that training started from."""
    model, path = Model([1, 2, 3], ballast=ballast), f"{folder}/last.ckpt"
    callbacks = [IntervalCheckpoint(folder, keep_last=1), BestCheckpoint(folder, monitor="score", mode="max")]
    callbacks += [CheckpointLoader(path, resume=True)] * (way == "loader")
    ckpt_path = {"last": "last", "path": path, "path if it is there": path if os.path.exists(path) else None}.get(way)
    starts, callbacks = [], [*callbacks, at("on_train_start", lambda _: on_start())]
    model.on_train_start = lambda: starts.append((model.count.item(), model.global_step, model.ballast.sum().item()))
    fit(*callbacks, model=model, max_epochs=epochs, ckpt_path=ckpt_path, logger=True, enable_progress_bar=True)
    return starts[0]


def on_own_disk(rank):
    os.makedirs(f"node-{rank}", exist_ok=True)
    os.chdir(f"node-{rank}")


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="This system does not count reads.")
@pytest.mark.parametrize("way", ["last", "path", "loader"])
def test_each_rank_reads_the_file_once(way):
    def work(rank):
        job(1)
        before = psutil.Process().io_counters().read_chars
        assert job(2, way, on_start=lambda: reads.append(psutil.Process().io_counters().read_chars)) == (4, 4, BALLAST)
        return (reads[0] - before) / (4 * BALLAST)

    reads = []
    first, second = on_ranks(work)
    assert (2 <= first < 2.1, 1 <= second < 1.1) == (True, True)  # Rank 0 verifies the best file too.


@pytest.mark.parametrize("way", WAYS)
def test_node_local_disks(way):
    def work(rank):
        on_own_disk(rank)
        job(1)
        start, model = job(2, way), Model(ballast=BALLAST)
        best = BestCheckpoint("ckpts", monitor="score", mode="max")
        tested = trainer(best).test(model, batches(1), ckpt_path="best", verbose=False)
        return start, tested, best.best_model_score.item(), os.path.exists("ckpts")

    assert on_ranks(work) == [((4, 4, BALLAST), [{"count": 8}], 2, rank == 0) for rank in range(2)]


@pytest.mark.parametrize("way", ["last", "path"])
@pytest.mark.parametrize("copy", ["stale", "damaged"])
def test_a_bad_copy_on_another_node_is_passed_over(copy, way):
    def work(rank):
        on_own_disk(rank)
        for epochs in 1, 2:
            job(epochs)
            if rank == 0 and epochs == (1 if copy == "stale" else 2):
                shutil.copytree("ckpts", "../node-1/ckpts")
                for name in "last.ckpt", f"epoch={epochs - 1}-step={4 * epochs}.ckpt":
                    flip_bit(f"../node-1/ckpts/{name}")
        return job(3, way)

    assert on_ranks(work) == 2 * [(8, 8, BALLAST)]


@pytest.mark.parametrize("other_node", ["finds none", "has a damaged copy"])
def test_a_test_from_a_path_that_each_node_has_for_itself(other_node):
    job(1, ballast=0)
    shutil.copytree("ckpts", "copy")
    flip_bit("copy/last.ckpt")

    def work(rank):
        path = ["ckpts/last.ckpt", None if other_node == "finds none" else "copy/last.ckpt"][rank]
        return trainer(IntervalCheckpoint("ckpts")).test(Model(), batches(1), ckpt_path=path, verbose=False)

    assert on_ranks(work) == 2 * [[{"count": 4}]]


def test_a_best_file_that_a_plain_fit_passes_over_is_not_newer():
    def work(rank):
        def callbacks():
            stock = ModelCheckpoint("stock", save_last=True), OnExceptionCheckpoint("stock")
            return *stock, BestCheckpoint("ckpts", monitor="score", mode="max")

        fit(*callbacks(), model=Model([1]))
        return fit(*callbacks(), model=Model([1, 2])).ckpt_path

    assert all("stock" in path for path in on_ranks(work))


@pytest.mark.parametrize("patched", ["instance", "class", "strategy"])
def test_a_reader_that_the_user_has_patched_is_called(monkeypatch, patched):
    job(1, ballast=0)
    made, calls = trainer(IntervalCheckpoint("ckpts"), max_epochs=2), []
    io = made.strategy.checkpoint_io
    owner = {"instance": io, "class": type(io), "strategy": made.strategy}[patched]
    read = owner.load_checkpoint
    monkeypatch.setattr(owner, "load_checkpoint", wraps(read)(lambda *a, **k: calls.append(1) or read(*a, **k)))
    made.fit(Model(), batches(4), ckpt_path="last")
    assert (calls, made.lightning_module.count) == ([1], 8)


@pytest.mark.parametrize("first_has_one", [True, False])
def test_a_newer_file_that_only_another_node_has_is_an_error(first_has_one):
    if first_has_one:
        on_ranks(lambda rank: on_own_disk(0) or job(1, ballast=0), 1)
    on_ranks(lambda rank: on_own_disk(1) or job(2, ballast=0), 1)
    for outcome in launch(lambda rank: on_own_disk(rank) or job(3, ballast=0)):
        assert "rank 1 found" in str(outcome.error), outcome.trace
        assert "node-1/ckpts/epoch=1-step=8.ckpt" in str(outcome.error)


@pytest.mark.parametrize("way", ["last", "path", "loader"])
def test_a_file_on_s3_is_downloaded_once_for_all_ranks(s3, way):
    def run(epochs, way):
        path = f"{s3}/last.ckpt"
        others = [CheckpointLoader(path, resume=True)] * (way == "loader")
        ckpt_path = {"last": "last", "path": path}.get(way)
        model = Model(ballast=BALLAST)
        fit(IntervalCheckpoint(s3), *others, model=model, max_epochs=epochs, ckpt_path=ckpt_path)
        return model.count.item()

    def work(rank):
        sizes, original = [], s3fs.S3FileSystem._call_s3

        async def call(self, method, *args, **kwargs):
            answer = await original(self, method, *args, **kwargs)
            sizes.append(answer["ContentLength"] if method == "get_object" else 0)
            return answer

        run(1, "last")
        s3fs.S3FileSystem._call_s3 = call
        return run(2, way), round(sum(sizes) / (4 * BALLAST), 1)

    assert on_ranks(work) == [(8, 1), (8, 0)]


@pytest.mark.skipif(not psutil.LINUX, reason="Elsewhere, memory is not given back at once.")
def test_a_load_takes_the_memory_of_the_file_once():
    torch.save([torch.full((2_000_000,), float(number)) for number in range(12)], "file.pt")

    def work(rank):
        process, sizes = psutil.Process(), []
        start = process.memory_info().rss

        def note(storage, where):
            sizes.append(process.memory_info().rss - start)
            return storage

        stream = InMemoryFile.named(LocalStore("."), "file.pt").stream(last_use=True)
        loaded = torch.load(stream, map_location=note, weights_only=True)
        assert [(each.min(), each.max()) for each in loaded] == [(number, number) for number in range(12)]
        stream.seek(1_000_000)
        with pytest.raises(RuntimeError, match="twice"):
            stream.read(1)
        return max(sizes) / os.path.getsize("file.pt")

    assert on_ranks(work, 1)[0] < 1.4
