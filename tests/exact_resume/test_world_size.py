"""An epoch that goes on with another number of ranks."""

from collections import Counter
from itertools import chain

import lightning.pytorch as L
import pytest
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, LogReducer
from tests.kit import Model, fit
from tests.ranks import on_ranks

SAMPLES = 122


class Reads(Model):
    def __init__(self):
        super().__init__()
        self.read, self.mean, self.all = [], MeanMetric(), CatMetric()

    def training_step(self, batch, batch_idx):
        self.read.append(batch.tolist())
        values, epoch = batch.float(), {"on_step": False, "on_epoch": True}
        self.mean.update(values)
        self.all.update(values)
        self.log("object", self.mean, **epoch)
        self.log("mean", values.mean(), **epoch)
        self.log("synced", values.mean(), sync_dist=True, **epoch)
        self.log("sum", values.sum(), reduce_fx="sum", **epoch)
        self.log("max", values.max(), reduce_fx="max", sync_dist=True, **epoch)
        return -self.count

    def on_train_epoch_end(self):
        self.log("listed", float(len(self.all.compute())))


def launch(ranks, batch_size, steps=-1, folder="ckpts", epochs=1, **options):
    """The global batches of one launch, and the epoch's values."""

    def work(rank):
        L.seed_everything(0, verbose=False)
        model, loader = Reads(), DataLoader(range(SAMPLES), batch_size, **{"shuffle": True, **options})
        limits = {"max_epochs": epochs, "max_steps": steps, "use_distributed_sampler": True}
        made = fit(
            IntervalCheckpoint(folder),
            ExactResume(),
            LogReducer(),
            model=model,
            train=loader,
            ckpt_path="last",
            **limits,
        )
        return model.read, {name: value.item() for name, value in made.callback_metrics.items()}

    reads, values = zip(*on_ranks(work, ranks), strict=True)
    return [sorted(chain(*batches)) for batches in zip(*reads, strict=True)], values[0]


@pytest.mark.parametrize(
    ("launches", "padding", "options"),
    [
        ([(2, 4, 7), (3, 4, -1)], 0, {}),
        ([(3, 4, 2), (2, 4, 5), (2, 4, 7), (3, 5, -1)], 2, {}),
        ([(1, 4, 3), (2, 4, -1)], 0, {"shuffle": False, "num_workers": 1}),
        ([(1, 4, 3), (2, 4, -1)], 0, {}),
        ([(1, 4, 3), (2, 4, -1)], 0, {"num_workers": 1}),
        ([(2, 4, 3), (1, 4, 5), (2, 4, -1)], 0, {}),
    ],
)
def test_each_sample_is_seen_once_and_counts_in_the_epochs_values(launches, padding, options):
    results = [launch(*each, **options) for each in launches]
    seen = [sample for batches, _ in results for batch in batches for sample in batch]
    assert (set(seen), len(seen), max(Counter(seen).values())) == (
        set(range(SAMPLES)),
        SAMPLES + padding,
        1 + bool(padding),
    )
    mean = sum(seen) / len(seen)
    expected = {"object": mean, "mean": mean, "synced": mean, "sum": sum(seen), "max": SAMPLES - 1, "listed": len(seen)}
    assert results[-1][1] == pytest.approx(expected, rel=1e-5)


def test_the_same_global_batch_size_gives_the_same_batches_in_this_epoch_and_the_next():
    options = {"epochs": 2, "num_workers": 1, "persistent_workers": True}
    straight, _ = launch(2, 6, folder="straight", **options)
    resumed = launch(2, 6, 4, **options)[0] + launch(3, 4, **options)[0]
    assert [each for each in resumed if len(each) == 12] == [each for each in straight if len(each) == 12]
    assert len(resumed) == len(straight) == 22


def test_one_process_with_warm_workers_hands_over_its_order():
    options = {"epochs": 2, "num_workers": 1, "persistent_workers": True}
    second_epoch = launch(1, 4, 31 + 3, **options)[0][31:] + launch(2, 4, **options)[0]
    assert sorted(chain(*second_epoch)) == list(range(SAMPLES))
