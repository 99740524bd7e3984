"""Exact resume with litdata, Hugging Face datasets and webdataset. `make test-data` installs them."""

import os

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, SamplerEpochSetter, list_checkpoints
from tests.kit import Model, fit, our_warnings
from tests.ranks import join_group, on_ranks

pytestmark = pytest.mark.data


class Reads(Model):
    def __init__(self):
        super().__init__()
        self.read = []

    def training_step(self, batch, batch_idx):
        self.read.append((batch.tolist(), torch.rand(()).item()))
        return -self.count


def run(loader, folder, *others, replay=False, **options):
    L.seed_everything(0, verbose=False)
    model, saver = Reads(), IntervalCheckpoint(folder, every_n_train_steps=1)
    with our_warnings() as messages:
        fit(saver, *[ExactResume(replay=True)] * replay, *others, model=model, train=loader(), max_epochs=3, **options)
    return model.read, messages


def inexact_steps(loader, *others, every=3, **options):
    """Resumes from a spread of steps, epoch ends among them. Gives the samples of a whole run too."""
    straight, _ = run(loader, "straight", *others, **options)
    per_epoch, wrong = len(straight) // 3, []
    for point in list_checkpoints("straight"):
        if point.step % every == 0 or point.step % per_epoch == 0:
            resumed = run(loader, f"from-{point.step}", *others, ckpt_path=point.path, **options)
            if resumed != (straight[point.step :], []):
                wrong.append(point.step)
    return sum(len(batch) for batch, _ in straight), wrong


@pytest.fixture
def streaming():
    import litdata

    cache = litdata.streaming.Cache("chunks", chunk_size=4)
    for index in range(32):
        cache[index] = index
    cache.done()
    cache.merge()
    folder = os.path.abspath("chunks")
    return lambda **k: litdata.StreamingDataLoader(litdata.StreamingDataset(folder, shuffle=True), batch_size=4, **k)


@pytest.mark.parametrize(
    ("workers", "options", "samples"),
    [(0, {}, 96), (2, {}, 96), (0, {"replay": True}, 96), (0, {"limit_train_batches": 5}, 60)],
)
def test_litdata(streaming, workers, options, samples):
    assert inexact_steps(lambda: streaming(num_workers=workers), **options) == (samples, [])


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata_on_two_ranks(streaming, workers):
    def work(rank):
        join_group()  # litdata counts the ranks when its dataset is made.
        return inexact_steps(lambda: streaming(num_workers=workers))

    assert on_ranks(work) == [(48, [])] * 2


@pytest.fixture
def hugging_face():
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(shuffled=True, **options):
        stream = datasets.Dataset.from_dict({"id": list(range(32))}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=0, buffer_size=10) if shuffled else stream
        return StatefulDataLoader(stream, 4, collate_fn=lambda rows: torch.tensor([e["id"] for e in rows]), **options)

    return loader


@pytest.mark.parametrize(("workers", "sets_epoch"), [(0, True), (0, False), (2, True)])
def test_a_shuffled_hugging_face_stream_is_replayed_exactly(hugging_face, workers, sets_epoch):
    others = [SamplerEpochSetter()] * sets_epoch
    assert inexact_steps(lambda: hugging_face(num_workers=workers), *others) == (96, [])


@pytest.mark.parametrize("sets_epoch", [True, False])
def test_an_unshuffled_one_goes_on_from_its_own_state(hugging_face, sets_epoch):
    assert inexact_steps(lambda: hugging_face(shuffled=False), *[SamplerEpochSetter()] * sets_epoch) == (96, [])


def test_a_shuffled_one_in_a_plain_loader(hugging_face):
    def loader():
        stateful = hugging_face()
        return DataLoader(stateful.dataset, 4, collate_fn=stateful.collate_fn)

    assert inexact_steps(loader) == (96, [])


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset(workers):
    import webdataset

    with webdataset.ShardWriter("shard-%d.tar", maxcount=8, verbose=0) as shards:
        for index in range(32):
            shards.write({"__key__": str(index), "cls": index})

    def loader():
        stream = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=4, detshuffle=True, seed=0)
        return DataLoader(stream.compose(webdataset.detshuffle(6)).map(lambda e: int(e["cls"])), 4, num_workers=workers)

    assert inexact_steps(loader) == (96, [])


def test_a_shuffled_litdata_validation_loader(streaming):
    class Validates(Reads):
        def validation_step(self, batch, batch_idx):
            self.read.append(batch.tolist())

    def read(folder, **options):
        model = Validates()
        loaders = {"train": streaming(), "val": streaming(), "limit_val_batches": 2, "num_sanity_val_steps": 0}
        fit(IntervalCheckpoint(folder), ExactResume(), model=model, max_epochs=3, **loaders, **options)
        return model.read

    assert read("straight")[10:] == read("resumed", ckpt_path="straight/epoch=0-step=8.ckpt")
