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
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMAP

from lightning_ckpt_hooks import (
    BestCheckpoint,
    BestStatsTracker,
    EarlyStopper,
    ExactValidation,
    LogReducer,
    SubmoduleSaver,
)
from tests.kit import Model, batches, our_warnings, trainer
from tests.ranks import launch, on_ranks

ONE_IN_FIVE = torch.tensor([1.0, 0, 0, 0, 0])
KEEPS = "Scores count some samples twice. ExactValidation keeps the sampler's padding, which adds 1 to 5 samples: "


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


class Retrieves(Means):
    def __init__(self):
        super().__init__()
        self.retrieval = RetrievalMAP()


class OwnBatches(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def test_where_uneven_ranks_could_hang_the_padding_stays_and_one_warning_says_why():
    in_steps, gathers = "there is a collective in each validation step", "` gathers the ranks' results"
    cases = [
        (StepLogs, "validate", 1, {}, in_steps),
        (StepGathers, "validate", 2, {}, "`StepGathers.in_step` may gather"),
        (StepGathers, "fit", 8, {}, f"`StepGathers.in_step{gathers}"),
        (StepHasGradients, "fit", 1, {"inference_mode": False}, in_steps),
        (EndGathers, "fit", 2, {}, f"`collect{gathers}"),
        (LastStepGathers, "validate", 2, {}, f"`LastStepGathers.validation_step{gathers}"),
        (EpochGathers, "fit", 2, {}, f"`EpochGathers.on_train_epoch_end{gathers}"),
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
    def work(rank):
        cases = (EndReduces, 1), (StepLogs, 8)
        return [evaluate("fit", DataLoader(ONE_IN_FIVE, size), ExactValidation(), model=each) for each, size in cases]

    assert on_ranks(work) == [[(expected_of(ONE_IN_FIVE), [])] * 2] * 2


def test_loaders_that_cannot_match_one_process_are_named():
    class Pairs(Means):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch[0], batch_idx)

    def work(rank):
        return [
            evaluate("validate", loaders, ExactValidation(), **options)[1]
            for loaders, options in [
                (DataLoader(torch.arange(6.0), 2, drop_last=True), {}),
                (CombinedLoader([DataLoader(ONE_IN_FIVE)] * 2, "min_size"), {"model": Pairs}),
                (DataLoader(ONE_IN_FIVE), {"limit_val_batches": 2}),
            ]
        ]

    (dropped,), (combined,), limited = on_ranks(work)[0]
    assert "`drop_last` leaves out other samples" in dropped
    assert "not sequential" in combined
    assert limited == []


class Hides(Means):
    """No reading of this finds its gather."""

    name_of_call = "all_gather"

    def in_step(self, batch):
        self.seen = [*getattr(self, "seen", []), batch]

    def gather(self):
        getattr(self, self.name_of_call)(self.seen)


def test_a_gather_that_no_search_finds_is_seen_in_the_sanity_check():
    model = type("AtEnd", (Hides,), {"at_end": Hides.gather})
    (values, messages), _ = on_ranks(lambda rank: evaluate("fit", DataLoader(ONE_IN_FIVE), monitor(), model=model))
    assert values["synced"] == pytest.approx(1 / 3)
    assert [each.startswith(f"{KEEPS}`Hides.gather` gathers") for each in messages] == [True]


def test_one_that_nothing_has_shown_is_an_error_on_all_ranks_and_no_hang():
    model = type("Later", (Hides,), {"on_train_epoch_end": Hides.gather})
    outcomes = launch(lambda rank: evaluate("fit", DataLoader(ONE_IN_FIVE), ExactValidation(), model=model))
    assert ["ExactValidation has given them uneven data" in str(each.error) for each in outcomes] == [True, True]


def monitor(name="synced"):
    return EarlyStopper(monitor=name, mode="max")


def test_each_callback_with_a_monitor_brings_it_along_and_it_can_be_turned_off():
    def work(rank):
        watch = {"monitor": "plain", "mode": "max"}
        best, tracker = BestCheckpoint("ckpts", **watch), BestStatsTracker(**watch)
        export = SubmoduleSaver("exports", submodule="part", **watch)
        runs = [evaluate("fit", DataLoader(ONE_IN_FIVE, 2), each) for each in (best, tracker, export, monitor())]
        runs.append(evaluate("test", DataLoader(ONE_IN_FIVE, 2), best))
        off = BestCheckpoint("off", **watch)
        _, messages = evaluate("fit", DataLoader(ONE_IN_FIVE, 2), off, ExactValidation(enabled=False))
        return runs, messages, [best.best_model_score.item(), tracker.best["plain"], off.best_model_score.item()]

    assert on_ranks(work) == [([(expected_of(ONE_IN_FIVE), [])] * 5, [], pytest.approx([0.2, 0.2, 1 / 3]))] * 2


def test_padding_that_stays_is_worth_a_monitors_warning_above_one_sample_in_a_thousand():
    def work(rank):
        return [evaluate("fit", DataLoader(torch.ones(n), 512), monitor(), model=EndGathers)[1] for n in (999, 1001, 6)]

    (warning,), *others = on_ranks(work)[0]
    assert "which adds 1 to 999 samples" in warning
    assert others == [[], []]


def test_fewer_samples_than_ranks():
    class Classifies(Means):
        def __init__(self):
            super().__init__()
            self.curve = BinaryAUROC()

        def in_step(self, batch):
            self.curve.update(batch.sigmoid(), (batch > 0).long())

        def at_end(self):
            assert self.curve.compute() == 1
            self.curve.reset()
            self.log("own", torch.cat(self.kept).mean())

    def work(rank):
        one, two = torch.tensor([3.0]), torch.tensor([3.0, -1])
        values, messages = evaluate("fit", DataLoader(two, 4), monitor(), model=Classifies, devices=3)
        several = evaluate("test", [DataLoader(each) for each in (one, ONE_IN_FIVE, two)], monitor(), devices=3)
        return (values.pop("own"), values, messages) == (1, expected_of(two), []), several[0] == expected_of(
            one, ONE_IN_FIVE, two
        )

    assert on_ranks(work, 3) == [(True, True)] * 3


class Evaluator:
    def __init__(self):
        self.parts = []

    def take(self, batch):
        self.parts.append(batch)

    def summarize_ranks(self):
        own = torch.cat(self.parts)
        everyones = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(everyones, own)
        return torch.stack(everyones, 1).flatten()[:5]


class Interleaves(Means):
    def at_end(self):
        everyones = [None, None]
        dist.all_gather_object(everyones, torch.cat(self.kept).tolist())
        self.log("own", sum([value for pair in zip(*everyones, strict=False) for value in pair][:5]))


class ThroughFiles(Means):
    def at_end(self):
        torch.save(torch.cat(self.kept), f"part-{self.global_rank}")
        self.trainer.strategy.barrier()
        self.log("own", torch.stack([torch.load(f"part-{rank}") for rank in (0, 1)], 1).flatten()[:5].sum())
        self.trainer.strategy.barrier()


class MakesEvaluators(Means):
    """They are not there when the hooks are read, and the sanity check passes them by."""

    def in_step(self, batch):
        if not self.kept[1:]:
            self.evaluators = {"all": globals()["Evaluator"]()}
        self.evaluators["all"].take(batch)

    def at_end(self):
        if not self.trainer.sanity_checking:
            self.log("own", self.evaluators["all"].summarize_ranks().sum())


class Neighbours(Means):
    """As lightly's KNNClassifier: a step of the second loader gathers the features of the first."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:
            self.features = [*self.features, batch] if batch_idx else [batch]
            return
        if batch_idx == 0:
            self.join_features()
        self.log("own", self.bank.sum() + batch.mean(), sync_dist=True, add_dataloader_idx=False)

    def join_features(self):
        self.bank = self.all_gather(torch.cat(self.features))

    def on_validation_epoch_end(self):
        pass


def test_code_that_gathers_for_itself_gets_what_stock_lightning_gives():
    def work(rank):
        results = []
        for model in Interleaves, ThroughFiles, MakesEvaluators, Neighbours:
            loaders = [DataLoader(torch.arange(1.0, 6), 2) for _ in range(1 + (model is Neighbours))]
            for stage, options in ("fit", {}), ("fit", {"num_sanity_val_steps": 0}), ("validate", {}):
                stock, ours = (evaluate(stage, loaders, *c, model=model, **options) for c in ([], [monitor("own")]))
                results.append((model.__name__, stage, ours[0]["own"] == stock[0]["own"]))
        return [each for each in results if not each[2]]

    assert on_ranks(work) == [[], []]


def test_a_doubt_ends_with_a_whole_pass_and_a_resume_knows_that():
    class Shares(Means):
        def in_step(self, batch):
            if self.training:
                self.all_gather(batch)

    def work(rank):
        def scores(epochs):
            best = BestCheckpoint("ckpts", monitor="synced", mode="max", save_top_k=-1)
            made = trainer(best, use_distributed_sampler=True, max_epochs=epochs)
            made.fit(Shares(), batches(6), DataLoader(ONE_IN_FIVE, 2), ckpt_path="last")
            return [each.item() for each in best.best_k_models.values()]

        scores(1)
        return scores(3)

    assert on_ranks(work) == [pytest.approx([1 / 3, 0.2, 0.2])] * 2


def test_a_step_that_fails_on_the_shorter_batch_gets_the_whole_one():
    class Views(Means):
        def in_step(self, batch):
            batch.view(2, -1)

    results = on_ranks(lambda rank: evaluate("fit", DataLoader(torch.arange(7.0), 2), monitor(), model=Views))
    for values, _ in results:
        assert [values[name] for name in ("plain", "synced", "object", "samples")] == pytest.approx([21 / 8] * 3 + [8])
    assert ["so it gets the whole one" in each for _, messages in results for each in messages] == [True]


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


class Squeezes(Means):
    def at_end(self):
        torch.cat(self.squeezed)

    def in_step(self, batch):
        self.squeezed = [*getattr(self, "squeezed", []), batch.squeeze()]


class Stacks(Means):
    def at_end(self):
        torch.stack(self.kept)


class SyncsLast(Means):
    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        if index == len(self.trainer.val_dataloaders) - 1:
            self.log("last", 1.0, sync_dist=True)


class Reshapes(Means):
    def on_validation_epoch_end(self):
        self.samples.compute().view(self.trainer.world_size, -1)
        super().on_validation_epoch_end()


class KeepsOutputs(Means):
    def at_end(self):
        self.outputs = torch.cat(self.kept)


class GathersAtTheEnd(KeepsOutputs):
    def on_train_end(self):
        self.all_gather(self.outputs)


def test_code_that_relies_on_the_padded_batches_keeps_them():
    cases = [
        (Squeezes, "fit", 2, "squeezes"),
        (Stacks, "fit", 2, "one size"),
        (SyncsLast, "fit", 1, "number of batches"),
        (Reshapes, "fit", 3, "number of ranks"),
        (GathersAtTheEnd, "fit", 3, "gathers"),
        (KeepsOutputs, "test", 8, "your script may gather"),
    ]
    samples = torch.tensor([1.0, *[0] * 6])
    results = on_ranks(lambda rank: [evaluate(s, DataLoader(samples, n), monitor(), model=m) for m, s, n, _ in cases])
    for (values, messages), (*_, words) in zip(results[0], cases, strict=True):
        assert (values["synced"], [words in each for each in messages]) == (2 / 8, [True])


def test_a_library_that_knows_no_torch_raises_no_doubt():
    mean_absolute_error = pytest.importorskip("sklearn.metrics").mean_absolute_error

    class Scores(Means):
        def at_end(self):
            mean_absolute_error(torch.cat(self.kept), torch.cat(self.kept))

    first, _ = on_ranks(lambda rank: evaluate("fit", DataLoader(ONE_IN_FIVE, 8), monitor(), model=Scores))
    assert first == (expected_of(ONE_IN_FIVE), [])
