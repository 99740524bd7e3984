"""A metric on several ranks against the same metric, worked out from the samples."""

from functools import partial

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.retrieval import RetrievalMAP

from lightning_ckpt_hooks import BestCheckpoint, EarlyStopper, ExactValidation, LogReducer
from tests.kit import Model, batches, our_warnings, trainer
from tests.ranks import launch, on_ranks

ONE_IN_FIVE = torch.tensor([1.0, 0, 0, 0, 0])
KEEPS = "ExactValidation keeps the sampler's padding, which adds 1 to 5 samples: "


class Means(Model):
    def __init__(self):
        super().__init__()
        self.means, self.samples = nn.ModuleList(MeanMetric() for _ in range(3)), CatMetric()
        self.kept = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.means[dataloader_idx].update(batch)
        self.log("object", self.means[dataloader_idx])
        self.log("plain", batch.mean())
        self.log("synced", batch.mean(), sync_dist=True, prog_bar=True)
        self.log("sum", batch.sum(), reduce_fx="sum", sync_dist=True)
        self.samples.update(batch)
        self.kept.append(batch)
        self.in_step(batch)

    def in_step(self, batch):
        pass

    def on_validation_epoch_end(self):
        self.log("samples", float(len(self.samples.compute())))
        self.samples.reset()
        self.at_end()
        self.kept = []

    def at_end(self):
        pass

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self):
        self.on_validation_epoch_end()


def evaluate(stage, loaders, *callbacks, model=Means, **options):
    """With Lightning's default bar, logger and sanity check."""
    made = L.Trainer(accelerator="cpu", strategy="ddp", callbacks=list(callbacks), **{"devices": 2, **options})
    with our_warnings() as messages:
        if stage == "fit":
            made.fit_loop.max_epochs = 2
            made.fit(model(), batches(6), loaders)
        else:
            getattr(made, stage)(model(), loaders, verbose=False)
    return {name: value.item() for name, value in made.callback_metrics.items()}, messages


def expected_of(*sets):
    values = {"samples": sum(map(len, sets))}
    for index, each in enumerate(sets):
        suffix = f"/dataloader_idx_{index}" * (len(sets) > 1)
        values.update({name + suffix: each.mean().item() for name in ("object", "plain", "synced")})
        values["sum" + suffix] = each.sum().item()
    return pytest.approx(values)


def test_one_in_five_is_a_fifth_in_every_stage_and_batch_size():
    def work(rank):
        cases = [(stage, size) for stage in ("fit", "validate", "test") for size in (1, 2, 8)]
        padded = evaluate("validate", DataLoader(ONE_IN_FIVE))[0]["synced"]
        return padded, [evaluate(stage, DataLoader(ONE_IN_FIVE, size), ExactValidation()) for stage, size in cases]

    assert on_ranks(work) == [(pytest.approx(1 / 3), [(expected_of(ONE_IN_FIVE), [])] * 9)] * 2


def test_several_loaders_of_several_kinds_on_three_ranks():
    sets = torch.arange(7.0) ** 2, torch.arange(4.0) - 9, torch.arange(11.0).sin()

    def work(rank):
        own = DistributedSampler(sets[0], 3, rank, shuffle=True)
        plain = [DataLoader(each, 2) for each in sets]
        special = [
            DataLoader(sets[0], 4, sampler=own, num_workers=1, persistent_workers=True),
            DataLoader(sets[1], 1, sampler=SubsetRandomSampler(range(4), torch.Generator())),
            StatefulDataLoader(sets[2], 2),
        ]
        best = partial(BestCheckpoint, monitor="plain/dataloader_idx_0", mode="max")
        return [
            evaluate("fit", special, ExactValidation(), LogReducer(), best("ckpts"), devices=3),
            evaluate("test", plain, ExactValidation(), devices=3),
        ]

    assert on_ranks(work, 3) == [[(expected_of(*sets), [])] * 2] * 3


class StepLogs(Means):
    def in_step(self, batch):
        self.log("step", 1.0, on_step=True, on_epoch=False, sync_dist=True)


class StepGathers(Means):
    def in_step(self, batch):
        self.all_gather(batch)


class StepHasGradients(Means):
    def in_step(self, batch):
        torch.set_grad_enabled(True)


def collect(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)


class EndGathers(Means):
    def at_end(self):
        collect(torch.cat(self.kept))


class LastStepGathers(Means):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if batch_idx == 1:
            self.all_gather(batch)


class EpochGathers(Means):
    def at_end(self):
        self.outputs = torch.cat(self.kept)

    def on_train_epoch_end(self):
        self.all_gather(self.outputs)


class EndReduces(Means):
    def at_end(self):
        dist.all_reduce(torch.cat(self.kept).gather(0, torch.tensor([0])))
        dist.all_gather_object([None, None], self.kept)


class Retrieves(Means):
    def __init__(self):
        super().__init__()
        self.retrieval = RetrievalMAP()


class OwnBatches(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def test_where_uneven_ranks_could_hang_the_padding_stays_and_one_warning_says_why():
    in_steps = "there is a collective in each validation step"
    cases = [
        (StepLogs, "validate", 1, {}, in_steps),
        (StepGathers, "validate", 2, {}, in_steps),
        (StepGathers, "fit", 8, {}, in_steps),
        (StepGathers, "test", 8, {}, "`StepGathers.in_step` gathers tensors"),
        (StepHasGradients, "fit", 1, {"inference_mode": False}, in_steps),
        (EndGathers, "fit", 2, {}, "`collect` gathers tensors"),
        (LastStepGathers, "validate", 2, {}, "`LastStepGathers.validation_step` gathers tensors"),
        (EpochGathers, "fit", 2, {}, "`EpochGathers.on_train_epoch_end` gathers tensors"),
        (Retrieves, "test", 2, {}, "RetrievalMAP needs equally many updates"),
    ]

    def work(rank):
        loader = partial(DataLoader, ONE_IN_FIVE)
        results = [evaluate(s, loader(size), ExactValidation(), model=m, **o) for m, s, size, o, _ in cases]
        own = OwnBatches(DistributedSampler(ONE_IN_FIVE, 2, rank, shuffle=False), 2, False)
        return [*results, evaluate("test", loader(batch_sampler=own), ExactValidation(), use_distributed_sampler=False)]

    first, second = on_ranks(work)
    reasons = [*(case[-1] for case in cases), "OwnBatches has its own order"]
    assert [values["synced"] for values, _ in first + second] == [pytest.approx(1 / 3)] * 2 * len(reasons)
    for (_, messages), reason in zip(first, reasons, strict=True):
        assert [each.startswith(KEEPS + reason) for each in messages] == [True], messages
    assert not any(messages for _, messages in second)


def test_collectives_that_take_uneven_data_leave_the_result_exact():
    results = on_ranks(lambda rank: evaluate("fit", DataLoader(ONE_IN_FIVE), ExactValidation(), model=EndReduces))
    assert results == [(expected_of(ONE_IN_FIVE), [])] * 2


def test_loaders_that_cannot_match_one_process_are_named():
    class Pairs(Means):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch[0], batch_idx)

    def work(rank):
        return [
            evaluate("validate", loaders, ExactValidation(), **options)[1]
            for loaders, options in [
                (DataLoader(ONE_IN_FIVE[:1]), {}),
                (DataLoader(torch.arange(6.0), 2, drop_last=True), {}),
                (CombinedLoader([DataLoader(ONE_IN_FIVE)] * 2, "min_size"), {"model": Pairs}),
                (DataLoader(ONE_IN_FIVE), {"limit_val_batches": 2}),
            ]
        ]

    (few,), (dropped,), (combined,), limited = on_ranks(work)[0]
    assert "a rank would have no sample" in few
    assert "`drop_last` leaves out other samples" in dropped
    assert "not sequential" in combined
    assert limited == []


@pytest.mark.parametrize("hook", ["at_end", "on_train_epoch_end"])
def test_a_gather_that_no_search_finds_is_an_error_on_all_ranks_and_no_hang(hook):
    class Hides(Means):
        def in_step(self, batch):
            self.seen = [*getattr(self, "seen", []), batch]

    setattr(Hides, hook, lambda self: getattr(self, "all_" + "gather".lower())(self.seen))
    outcomes = launch(lambda rank: evaluate("fit", DataLoader(ONE_IN_FIVE), ExactValidation(), model=Hides))
    assert ["ExactValidation has given them uneven data" in str(each.error) for each in outcomes] == [True, True]


def test_without_it_a_monitor_warns_once_of_more_than_one_sample_in_a_thousand():
    def work(rank):
        def run(samples, name="plain/dataloader_idx_1"):
            monitors = [EarlyStopper(monitor=name, mode=mode) for mode in ("min", "max")]
            return evaluate("fit", [DataLoader(torch.ones(each), 512) for each in (5, samples)], *monitors)[1]

        return run(999), run(1001), run(6)

    (warning,), *others = on_ranks(work)[0]
    assert "it adds 1 to 999 samples. Add `ExactValidation()`" in warning
    assert others == [[], []]


def test_one_process_is_left_alone():
    made = trainer(ExactValidation())
    assert made.validate(Means(), DataLoader(ONE_IN_FIVE, 2), verbose=False) == [expected_of(ONE_IN_FIVE)]


def test_a_mean_at_the_end_counts_for_its_ranks_samples():
    class EndMeans(Means):
        def at_end(self):
            for sync in True, False:
                self.log(f"end {sync}", torch.cat(self.kept).mean(), sync_dist=sync)

    def work(rank):
        loader = DataLoader(ONE_IN_FIVE, 2)
        values, messages = evaluate("fit", loader, ExactValidation(), model=EndMeans)
        several = evaluate("test", [loader, loader], ExactValidation(), model=EndMeans)[1]
        return values["end True"], values["end False"], messages, ["as `batch_size`" in each for each in several]

    fifth = pytest.approx(0.2)
    assert on_ranks(work) == [(fifth, fifth, [], [True]), (fifth, fifth, [], [])]
