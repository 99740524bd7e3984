import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
)

from lightning_ckpt_hooks import IntervalCheckpoint, SamplerEpochSetter
from tests.kit import Model, fit, our_warnings
from tests.ranks import on_ranks


class Epochal:
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch


class Stream(Epochal, IterableDataset):
    def __iter__(self):
        return iter([self.epoch])


class Items(Epochal, Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch


class Picks(Epochal, Sampler):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter([self.epoch])


class PicksBatches(Picks):
    def __iter__(self):
        return iter([[self.epoch]])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


class Sees(Model):
    def __init__(self, estimates=False):
        super().__init__()
        self.trained, self.validated, self.estimates = [], [], estimates

    def training_step(self, batch, batch_idx):
        self.trained.append([int(each) for each in batch.values()] if isinstance(batch, dict) else int(batch))
        return -self.count

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.validated.append(int(batch))

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def seen(loader, validation=None, estimates=False, **options):
    """Two epochs, and then a resume to four."""
    models = []
    for epochs in 2, 4:
        models.append(Sees(estimates))
        callbacks = SamplerEpochSetter(), IntervalCheckpoint("ckpts")
        fit(
            *callbacks,
            model=models[-1],
            train=loader(),
            val=(validation or loader)(),
            max_epochs=epochs,
            ckpt_path="last",
            **options,
        )
    return models[0].trained + models[1].trained, models[0].validated + models[1].validated


LOADERS = {
    "stream": lambda **o: DataLoader(Stream(), **o),
    "chain": lambda **o: DataLoader(ChainDataset([Stream()]), **o),
    "subset of concat": lambda **o: DataLoader(Subset(ConcatDataset([Subset(range(3), [0]), Items()]), [1]), **o),
    "sampler": lambda **o: DataLoader(range(9), sampler=Picks(), **o),
    "batch sampler": lambda **o: DataLoader(range(9), batch_sampler=PicksBatches(), **o),
    "wrapped": lambda **o: DataLoader(range(9), batch_sampler=BatchSampler(Wrapper(Wrapper(Picks())), 1, False), **o),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_every_part_sees_each_epoch_across_a_resume(kind, workers):
    assert seen(lambda: LOADERS[kind](num_workers=workers)) == ([0, 1, 2, 3], [0, 1, 2, 3])


@pytest.mark.parametrize("options", [{"estimates": True}, {"reload_dataloaders_every_n_epochs": 1}, {"max_steps": 99}])
def test_however_lightning_makes_the_iterator(options):
    assert seen(lambda: DataLoader(Items(), num_workers=1), **options)[0] == [0, 1, 2, 3]


def test_several_loaders():
    trained, validated = seen(
        lambda: {"a": DataLoader(Items()), "b": LOADERS["wrapped"]()},
        lambda: [DataLoader(Stream()), DataLoader(Items())],
    )
    assert trained == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert validated == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_sampler_that_lightning_wraps_for_ddp():
    def work(rank):
        return seen(lambda: LOADERS["sampler"](num_workers=1), use_distributed_sampler=True)[0]

    assert on_ranks(work) == [[0, 1, 2, 3]] * 2


def test_persistent_workers_warn_once_and_only_where_a_dataset_is_blind():
    class Shared(Items):
        def __init__(self):
            self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        def set_epoch(self, epoch):
            self.epoch.fill_(epoch)

    def warned(**parts):
        with our_warnings() as messages:
            loader = DataLoader(**parts, num_workers=1, persistent_workers=True)
            fit(SamplerEpochSetter(), model=Sees(), train=loader, max_epochs=3)
        return messages

    (message,) = warned(dataset=Items())
    assert "Items.set_epoch does not reach persistent workers" in message
    assert warned(dataset=Shared()) == warned(dataset=range(9), sampler=Picks()) == []
