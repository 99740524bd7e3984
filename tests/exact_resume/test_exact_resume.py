"""Resumes from each kind of point in a run, against the run that never stopped."""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric, MinMaxMetric
from torchmetrics.aggregation import RunningMean

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointLoader,
    EarlyStopper,
    ExactResume,
    IntervalCheckpoint,
    LogPrinter,
    LogReducer,
    SamplerEpochSetter,
    list_checkpoints,
)
from tests.kit import (
    Crash,
    ListLogger,
    Model,
    Rising,
    at,
    contents,
    crash,
    crash_after,
    fit,
    load,
    our_warnings,
    resume_points,
    send,
    trainer,
)
from tests.ranks import on_ranks


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Points(Dataset):
    def __init__(self, size=8, augment=False):
        self.size, self.augment = size, augment

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index / 4, 1.0]) + (noise() if self.augment else 0)


class Stream(IterableDataset):
    def __init__(self, size=8):
        self.size = size

    def __iter__(self):
        points = Points(self.size, augment=True)
        return (points[index] for index in torch.randperm(self.size).tolist())


class Net(L.LightningModule):
    def __init__(self, manual=False):
        super().__init__()
        self.automatic_optimization = not manual
        self.a = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3))
        self.b = nn.Linear(8, 1)
        self.register_buffer("level", torch.zeros(()))
        self.recent = MinMaxMetric(RunningMean(3))
        self.mean, self.all, self.val_mean = MeanMetric(), CatMetric(), MeanMetric()

    def loss(self, batch):
        batch = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        if self.training:
            self.level.lerp_(batch.mean(), 0.5)
        return (self.b(self.a(batch - self.level)) - noise()).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        self.all.update(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        self.log("peak", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("object", self.mean, on_step=False, on_epoch=True)
        self.recent.update(loss.detach())
        self.log("recent", sum(self.recent.compute().values()) if self.trainer.world_size == 1 else 0.0)
        self.log("flat", 1.0, batch_size=2)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for every, optimizer in enumerate(self.optimizers(), start=1):
            if (batch_idx + 1) % every == 0:  # The second optimizer accumulates.
                optimizer.step()
                optimizer.zero_grad()
        self.lr_schedulers().step()
        return None

    def on_train_epoch_start(self):
        noise()

    def on_train_epoch_end(self):
        self.log("by_hand", self.all.compute().sum() + noise(), sync_dist=True)
        self.all.reset()

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.val_mean.update(loss)
        self.log("val", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("val_object", self.val_mean)

    def configure_optimizers(self):
        if not self.automatic_optimization:
            optimizers = [torch.optim.Adam(each.parameters(), 0.05) for each in (self.a, self.b)]
            return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.9)]
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedulers = [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
        ]
        for interval, factor in ("epoch", 0.5), ("step", 0.95):
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=0)
            schedulers.append({"scheduler": plateau, "interval": interval, "monitor": "flat"})
        return [optimizer], schedulers


def shuffled(size=8, augment=False, kind=DataLoader, **options):
    return lambda: kind(Points(size, augment), batch_size=2, shuffle=True, **options)


def every_step(folder):
    return [IntervalCheckpoint(folder, every_n_train_steps=1)]


def stock(**options):
    return lambda folder: [ModelCheckpoint(folder, save_top_k=-1, **options)]


@dataclass
class Case:
    train: object = field(default_factory=shuffled)
    val: object = lambda: DataLoader(Points(4), batch_size=2)
    options: dict = field(default_factory=dict)
    savers: object = every_step
    extra: object = list
    manual: bool = False
    replay: bool = False
    every_point: bool = False

    def exact_resume(self, folder, enabled):
        """Our savers bring it along."""
        has_ours = any(isinstance(each, IntervalCheckpoint | BestCheckpoint) for each in self.savers(folder))
        return [] if enabled and has_ours and not self.replay else [ExactResume(replay=self.replay, enabled=enabled)]

    def run(self, folder, seed, *callbacks, ckpt_path=None, exact=True, **options):
        L.seed_everything(seed, workers=True, verbose=False)
        model, logger = Net(self.manual), ListLogger()
        options = {"max_epochs": 3, "log_every_n_steps": 1, "use_distributed_sampler": True, **self.options, **options}
        rows_at_saves = []
        callbacks = [*callbacks, at("on_save_checkpoint", lambda _: rows_at_saves.append(len(logger.rows)))]
        callbacks = [*callbacks, *self.extra(), *self.savers(folder), *self.exact_resume(folder, exact)]
        made = trainer(*callbacks, logger=logger, **options)
        torch.manual_seed(seed + made.local_rank)
        made.fit(model, self.train(), self.val and self.val(), ckpt_path=ckpt_path)
        optimizers = [each.state_dict() for each in made.optimizers]
        # The model's buffers are rank 0's. Those of other ranks show in the weights that they lead to.
        weights = model.state_dict() if made.is_global_zero else dict(model.named_parameters())
        return {
            "tensors": {"weights": weights, "optimizers": [each["state"] for each in optimizers]},
            "rates": [each["param_groups"] for each in optimizers],
            "step": made.global_step,
            "logs": logger.rows,
            "rows at saves": rows_at_saves,
        }


def assert_same(resumed, straight, logs, where=""):
    """`logs` is what the resumed run should have logged."""
    assert resumed["step"] == straight["step"], where
    assert resumed["rates"] == straight["rates"], where
    torch.testing.assert_close(resumed["tensors"], straight["tensors"], rtol=0, atol=0, msg=lambda m: f"{where}: {m}")
    assert all(map(torch.equal, resumed["tensors"]["weights"].values(), straight["tensors"]["weights"].values()))
    assert resumed["logs"] == logs, where


def phase_of(path):
    return load(path)["lightning_ckpt_hooks"]["callbacks"]["exact resume #1"]["phase"]


def training_rows(result):
    return [(step, row) for step, row in result["logs"] if "loss_step" in row]


def rows_after(step, result):
    """The rows from that of the next training step on."""
    return result["logs"][result["logs"].index(training_rows(result)[step]) :]


def check_resumes(case):
    untouched = case.run("plain", 0, exact=False)
    straight = case.run("straight", 0)
    assert_same(straight, untouched, untouched["logs"], "the callback changed a run that never stopped")
    points = list_checkpoints("straight")
    chosen = points if case.every_point else resume_points(points, phase_of)
    for number, (point, rows) in enumerate(zip(points, straight["rows at saves"], strict=True)):
        if point not in chosen:
            continue
        with our_warnings() as messages:
            resumed = case.run(f"resumed-{number}", 1 + number, ckpt_path=point.path)
        # A job that had reached its last hooks is finished, and logs nothing more.
        finished = point.step == straight["step"] and phase_of(point) == "epoch_ending"
        assert_same(resumed, straight, [] if finished else straight["logs"][rows:], point.path)
        assert messages == []
    return len(chosen)


def generator():
    return torch.Generator().manual_seed(int(torch.randint(99, ())))


class Transformed(Points):
    class Jitter:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __call__(self, point):
            return point + self.rng.random()

    def __init__(self):
        super().__init__()
        self.transforms = [self.Jitter()]

    def __getitem__(self, index):
        return self.transforms[0](super().__getitem__(index))


class Drawn(L.Callback):
    """Gives the module loaders that draw their data, and more of it in each epoch."""

    def setup(self, trainer, module, stage):
        def loader():
            return DataLoader(Subset(Points(20), torch.randperm(20)[: 4 + 2 * trainer.current_epoch].tolist()), 2)

        module.train_dataloader = loader


class Freezes(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.a.requires_grad_(False).eval()


MID = {"val_check_interval": 2}
CASES = {
    "plain": Case(),
    "no validation": Case(val=None),
    "validation inside": Case(options=MID, every_point=True),
    "validation off the end": Case(options={"val_check_interval": 3}),
    "validation across epochs": Case(options={"val_check_interval": 3, "check_val_every_n_epoch": None}),
    "validation every other epoch": Case(options={"check_val_every_n_epoch": 2}),
    "max_steps": Case(options={"max_epochs": -1, "max_steps": 10, **MID}),
    "accumulation": Case(shuffled(14), options={"accumulate_grad_batches": 3, **MID}),
    "accumulation schedule": Case(shuffled(12), extra=lambda: [GradientAccumulationScheduler({0: 1, 1: 2})]),
    "limited": Case(shuffled(20), options={"limit_train_batches": 3}),
    "augmented": Case(shuffled(augment=True)),
    "own generator": Case(
        lambda: shuffled(generator=generator())(), lambda: DataLoader(Points(4), 2, generator=generator())
    ),
    "weighted": Case(lambda: DataLoader(Points(), 2, sampler=WeightedRandomSampler(range(1, 9), 8))),
    "workers": Case(shuffled(num_workers=2), options={"max_epochs": 2}),
    "workers that draw": Case(shuffled(augment=True, num_workers=2), options={"max_epochs": 2}, replay=True),
    "persistent workers": Case(
        shuffled(num_workers=2, persistent_workers=True),
        lambda: DataLoader(Points(2), 2, num_workers=1, persistent_workers=True),
        {"max_epochs": 2, "num_sanity_val_steps": 0},
    ),
    "reloaded": Case(options={"reload_dataloaders_every_n_epochs": 2}),
    "drawn anew": Case(lambda: None, options={"reload_dataloaders_every_n_epochs": 1}, extra=lambda: [Drawn()]),
    "frozen by a hook": Case(extra=lambda: [Freezes()]),
    "transform with a generator": Case(lambda: DataLoader(Transformed(), 2)),
    "stateful replayed": Case(
        shuffled(augment=True, kind=StatefulDataLoader, num_workers=1), options={"max_epochs": 1}, replay=True
    ),
    "manual": Case(manual=True, options=MID),
    "cycled loaders": Case(lambda: [shuffled(10)(), shuffled(4, True)()]),
    "uneven loaders": Case(lambda: CombinedLoader([shuffled(8)(), shuffled(4, generator=generator())()], "max_size")),
    "stream": Case(lambda: DataLoader(Stream(), 2), options=MID),
    "stream with workers": Case(lambda: DataLoader(Stream(4), 2, num_workers=2), options={"max_epochs": 2}),
    "stream and map": Case(lambda: [DataLoader(Stream(), 2), shuffled(4)()]),
    "stateful": Case(shuffled(augment=True, kind=StatefulDataLoader)),
    "stateful with workers": Case(shuffled(kind=StatefulDataLoader, num_workers=2), options={"max_epochs": 2}),
    "stateful to max_steps": Case(shuffled(kind=StatefulDataLoader), options={"max_steps": 11}),
    "with the other hooks": Case(extra=lambda: [SamplerEpochSetter(), LogReducer()], options=MID),
    "best files": Case(
        shuffled(12),
        options={"accumulate_grad_batches": 2, "val_check_interval": 3},
        savers=lambda folder: [BestCheckpoint(folder, monitor="val", mode="min", save_top_k=-1)],
    ),
    "stock files by step": Case(savers=stock(every_n_train_steps=1), options=MID),
    "stock files by validation": Case(savers=stock(save_on_train_epoch_end=False), options=MID),
    "stock files by epoch": Case(savers=stock(save_on_train_epoch_end=True)),
}
TWO_RANKS = {
    "plain": Case(shuffled(12, True)),
    "workers": Case(shuffled(12, True, num_workers=2), options={"max_epochs": 1}, replay=True),
    "reduced": Case(shuffled(16), extra=lambda: [LogReducer()], options={"max_steps": 7, **MID}),
    "accumulation": CASES["best files"],
    "manual": Case(shuffled(12), manual=True, options={"max_epochs": 2}),
    "stream": Case(lambda: DataLoader(Stream(6), 2), options={"max_epochs": 2}),
    "stateful": Case(shuffled(12, kind=StatefulDataLoader), options={"max_epochs": 2}),
    "stock files": Case(shuffled(12), savers=stock(save_on_train_epoch_end=True), extra=lambda: [LogReducer()]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_resume_point(name):
    assert check_resumes(CASES[name]) >= 3


@pytest.mark.parametrize("name", TWO_RANKS)
def test_each_kind_of_resume_point_on_two_ranks(name):
    assert min(on_ranks(lambda rank: check_resumes(TWO_RANKS[name]))) >= 3


@pytest.mark.parametrize("manual", [False, True])
def test_three_ranks_sum_their_gradients_in_the_same_order(manual):
    case = Case(shuffled(18), None, {"max_epochs": 2}, manual=manual)
    assert min(on_ranks(lambda rank: check_resumes(case), size=3)) >= 3


def stop(trainer):
    trainer.should_stop = True


def signal_from(step):
    once = send()
    return lambda trainer: trainer.global_step >= step and once(trainer)


def stopped_again_and_again(case, how):
    """Returns the step that the last launch began at, and its result."""
    for seed, step in enumerate([1, 2, 3, 5, 6, 8]):
        hook = "on_validation_batch_start" if how == "signal in validation" else "on_train_batch_end"
        callback = {
            "crash": crash_after(step),
            "max_steps": L.Callback(),
            "should_stop": at(hook, stop, step),
        }.get(how) or at(hook, signal_from(step))
        try:
            case.run(how, seed, callback, ckpt_path="last", **{"max_steps": step} if how == "max_steps" else {})
        except (Crash, SystemExit) as stopped:
            assert isinstance(stopped, Crash) or stopped.code == 143
    return load(f"{how}/last.ckpt")["global_step"], case.run(how, 9, ckpt_path="last")


@pytest.mark.parametrize("name", ["validation off the end", "stream", "cycled loaders", "stateful"])
def test_stopped_again_and_again_inside_one_epoch(name):
    straight = CASES[name].run("straight", 0)
    for how in "crash", "max_steps", "should_stop", "signal", "signal in validation":
        step, resumed = stopped_again_and_again(CASES[name], how)
        assert training_rows(resumed) == training_rows(straight)[step:] != [], how
        if how == "should_stop":  # Lightning validates at each stop, and counts those batches in later rows.
            assert_same({**resumed, "logs": training_rows(resumed)}, straight, training_rows(straight)[step:], how)
        else:
            assert_same(resumed, straight, straight["logs"][-len(resumed["logs"]) :], how)


def test_a_resume_through_the_checkpoint_loader():
    straight = Case().run("straight", 0)
    resumed = Case().run("resumed", 1, CheckpointLoader("straight/epoch=1-step=6.ckpt", resume=True))
    assert_same(resumed, straight, rows_after(6, straight))


def test_persistent_validation_workers_that_draw_are_named():
    case = Case(val=lambda: DataLoader(Points(4, augment=True), 2, num_workers=1, persistent_workers=True))
    case.run("straight", 0)
    with our_warnings() as messages:
        case.run("resumed", 1, ckpt_path="straight/epoch=1-step=6.ckpt")
    assert ["workers draw random numbers" in each for each in messages] == [True]


def test_a_metric_with_other_states_is_named():
    def run(metric, **options):
        model = Model()
        model.metric = metric
        with our_warnings() as messages:
            fit(*every_step("ckpts"), ExactResume(), model=model, ckpt_path="last", **options)
        return messages

    run(CatMetric(), max_steps=2)
    assert ["the metric 'metric' has other states" in each for each in run(MeanMetric(), max_steps=4)] == [True]


def test_a_checkpoint_that_the_user_saves_after_fit():
    case = Case(savers=lambda folder: [])
    straight = case.run("none", 0)
    trainers = []
    case.run("none", 0, at("on_train_start", trainers.append), max_steps=6)
    trainers[0].save_checkpoint("own.ckpt")
    assert_same(case.run("none", 1, ckpt_path="own.ckpt"), straight, rows_after(6, straight))


class Reads(Model):
    def __init__(self):
        super().__init__()
        self.read, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.read.append(int(batch))
        return -self.count

    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            self.validated.append(self.global_step)
            self.log("score", -abs(self.global_step - 4.0))


class Counter(IterableDataset):
    """A stream with a state of its own."""

    def __init__(self, start=0):
        self.start = self.next = start

    def __iter__(self):
        while self.next % 100 < 6:
            self.next += 1
            yield self.next - 1
        self.next = self.start

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def read_after(step, first, second=None, replay=False, **options):
    """What a run reads when it resumes after `step`."""
    model, options = Reads(), {"max_epochs": 1, **options}
    with pytest.raises(Crash):
        fit(*every_step("ckpts"), ExactResume(), crash_after(step), model=Reads(), train=first(), **options)
    fit(
        *every_step("ckpts"),
        ExactResume(replay=replay),
        model=model,
        train=(second or first)(),
        ckpt_path="last",
        **options,
    )
    return model.read


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_no_skipped_sample_is_loaded(options):
    class Noted(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            Path(f"loaded-{index}").touch()
            return index

    assert read_after(
        13, lambda: DataLoader(range(8), **options), lambda: DataLoader(Noted(), **options), max_epochs=2
    ) == [5, 6, 7]
    assert sorted(name for name in os.listdir() if name != "ckpts") == ["loaded-5", "loaded-6", "loaded-7"]


def test_a_stateful_loader_saved_on_its_last_batch_skips_no_epoch():
    assert read_after(4, lambda: StatefulDataLoader(range(4)), max_epochs=3) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_stream_goes_on_at_the_item_that_was_read_ahead(workers):
    assert read_after(3, lambda: StatefulDataLoader(Counter(), num_workers=workers), max_epochs=2) == [
        3,
        4,
        5,
        *range(6),
    ]


def test_each_rank_goes_on_from_its_own_state():
    def work(rank):
        return read_after(3, lambda: StatefulDataLoader(Counter(100 * rank)))

    assert on_ranks(work) == [[3, 4, 5], [103, 104, 105]]


@pytest.mark.parametrize("loader", [lambda: DataLoader(Counter()), lambda: DataLoader(range(6))])
@pytest.mark.parametrize("has_bar", [True, False])
def test_the_way_back_shows_its_progress_unless_the_trainers_bar_is_off(capsys, loader, has_bar):
    assert read_after(2, loader, enable_progress_bar=has_bar) == [2, 3, 4, 5]
    assert ("Replaying data" in capsys.readouterr().err) == has_bar


def test_a_validation_that_was_due_runs_once_and_is_judged():
    options = {"train": DataLoader(range(8)), "val": 1, "val_check_interval": 4, "max_epochs": 1}
    with pytest.raises(Crash):
        fit(*every_step("ckpts"), ExactResume(), at("on_validation_start", crash, 4), model=Reads(), **options)
    model, best = Reads(), BestCheckpoint("ckpts", monitor="score", mode="max")
    fit(*every_step("ckpts"), best, ExactResume(), model=model, ckpt_path="last", **options)
    assert (model.validated, model.read) == ([4, 8], [4, 5, 6, 7])
    assert load(best.best_model_path)["global_step"] == 4


@pytest.mark.parametrize(
    "options", [{"max_epochs": 2}, {"max_steps": 6}, {"max_steps": 8}, {"max_epochs": 9, "stops": True}]
)
def test_a_finished_job_trains_nothing_and_writes_nothing(options):
    def run():
        model, own = Reads(), dict(options)
        stoppers = [EarlyStopping("score", mode="max", patience=1)] * own.pop("stops", 0)
        savers = IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="score", mode="max")
        made = fit(
            *savers, *stoppers, ExactResume(), model=model, train=DataLoader(range(4)), val=1, ckpt_path="last", **own
        )
        return model.read, made.checkpoint_callback.best_model_path

    (_, best), before = run(), contents()
    assert run() == ([], best)
    assert contents() == before


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}, {"max_steps": 8}])
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}, {"save_on_train_epoch_end": False}])
def test_a_finished_job_returns_when_launched_again_from_a_stock_file(limit, when):
    def run(**options):
        model, saver = Reads(), ModelCheckpoint("stock", save_last=True, **when)
        monitor = {"monitor": "score", "mode": "max"}
        ours = IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", **monitor), LogPrinter(), EarlyStopper(**monitor)
        fit(saver, *ours, ExactResume(), model=model, train=DataLoader(range(4)), val=1, **limit, **options)
        return model.read, model.count.item()

    _, count = run()
    stored = load("stock/last.ckpt")["global_step"]
    read, count_again = run(ckpt_path="stock/last.ckpt")
    assert (count_again, len(read)) == (count, count - stored)


@pytest.mark.parametrize("saved_by", ["a monitor", "an earlier hook"])
def test_an_epoch_whose_hooks_were_under_way_is_judged_once(saved_by):
    def run(folder, *callbacks, **options):
        best = BestCheckpoint(folder, monitor="score", mode="max", save_top_k=-1)
        stopper = EarlyStopper(monitor="score", mode="min", patience=3)
        return fit(*callbacks, best, stopper, ExactResume(), model=Rising(), max_epochs=9, **options).global_step

    saver = ModelCheckpoint("stock", "{step}", save_top_k=-1)
    if saved_by == "an earlier hook":
        saver = at("on_train_epoch_end", lambda trainer: trainer.save_checkpoint("stock/step=8.ckpt"), 8)
    assert run("straight", saver) == run("resumed", ckpt_path="stock/step=8.ckpt") == 16
    steps = 8, 12, 16
    assert [(each.step, each.score) for each in list_checkpoints("resumed")] == [(step, step - 1) for step in steps]


def test_a_checkpoint_without_our_state_resumes_as_in_stock_lightning():
    fit(
        ModelCheckpoint("ckpts", every_n_train_steps=5, filename="m"),
        model=Reads(),
        train=DataLoader(range(8)),
        max_steps=5,
    )
    model = Reads()
    with our_warnings() as messages:
        fit(ExactResume(), model=model, train=DataLoader(range(8)), max_epochs=1, ckpt_path="ckpts/m.ckpt")
    assert model.read == [0, 1, 2]
    assert ["holds no ExactResume state" in each for each in messages] == [True]


def test_the_file_is_an_ordinary_checkpoint():
    Case(options=MID, manual=True).run("ckpts", 0)
    for point in list_checkpoints("ckpts"):
        assert load(point)["global_step"] == point.step
        made = fit(
            model=Net(manual=True), train=shuffled()(), val=Case().val(), max_epochs=4, ckpt_path=point.path, **MID
        )
        assert made.global_step == 24


@pytest.mark.parametrize(
    ("second", "words", "read"),
    [
        (
            lambda: DataLoader(range(16)),
            "the data length was 8 and is 16; some samples of this epoch may come twice or not at all",
            list(range(8, 16)),
        ),
        (lambda: DataLoader(range(8), 2, collate_fn=min), "the batch size was 1 and is 2", [4, 6]),
    ],
)
def test_other_data_is_named_once_and_the_same_share_is_left(second, words, read):
    with our_warnings() as messages:
        assert read_after(4, lambda: DataLoader(range(8)), second) == read
    assert messages == [f"This resume works, but cannot go on bit for bit: {words}."]


@pytest.mark.parametrize(("before", "after", "rest"), [(1, 2, [[4, 6], [5, 7]]), (2, 1, [[4, 5, 6, 7]])])
def test_another_world_size_is_named_once(before, after, rest):
    def run(*callbacks):
        model, data = Reads(), range(8)
        sampler = torch.utils.data.DistributedSampler(
            data, int(os.environ.get("RANKS", 1)), int(os.environ.get("LOCAL_RANK", 0)), False
        )
        with our_warnings() as messages:
            fit(
                *every_step("ckpts"),
                ExactResume(),
                *callbacks,
                model=model,
                train=DataLoader(data, sampler=sampler),
                max_epochs=1,
                ckpt_path="last",
            )
        return model.read, messages

    on_ranks(lambda rank: run(at("on_train_batch_end", stop, 4 // before)), size=before)
    reads, messages = zip(*on_ranks(lambda rank: run(), size=after), strict=True)
    assert list(reads) == rest
    assert [each for own in messages for each in own] == [
        f"This resume works, but cannot go on bit for bit: the world size was {before} and is {after}."
    ]


@pytest.mark.parametrize(
    ("options", "step", "replay", "warns"),
    [({}, 2, False, True), ({}, 4, False, False), ({}, 2, True, False), ({"persistent_workers": True}, 4, True, True)],
)
def test_workers_that_draw_are_named_only_where_that_matters(options, step, replay, warns):
    def loader():
        return DataLoader(range(4), num_workers=1, collate_fn=lambda items: items[0] + noise() / 4, **options)

    with our_warnings() as messages:
        assert read_after(step, loader, replay=replay, max_epochs=2) == [0, 1, 2, 3, 0, 1, 2, 3][step:]
    assert ["workers draw random numbers" in each for each in messages] == [True] * warns
