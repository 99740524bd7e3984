"""A file holds the state of its step, although a part of it is copied beside the next step."""

import copy
import ctypes
import gc
import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from functools import partial

import lightning.pytorch as L
import pytest
import torch
from torch import nn

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, list_checkpoints
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.staging import copies
from lightning_ckpt_hooks.staging.deferred import Deferred
from tests.kit import Model, at, fit, load
from tests.optimizers import optimizer_named
from tests.ranks import HANG_SECONDS, on_ranks
from tests.sharded import kit as sharded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STEPS = 4


class HeldBack(L.Callback):
    """The deferred copy does not happen until training asks for it, or the next save waits for it."""

    def __init__(self, monkeypatch):
        self.go, self.deferred = threading.Event(), []
        stage, defer, wait = Snapshots.stage, Deferred.__init__, Deferred.wait
        side_stream = copies._side_stream

        def counted_stage(*args):
            self.go.clear()
            self.deferred.append(0)
            return stage(*args)

        def counted_defer(own, stager, parts, gpus):
            self.deferred[-1] = sum(len(each) for _, state in parts for each in state.values())
            defer(own, stager, parts, gpus)

        def late_wait(own):
            self.go.wait(HANG_SECONDS)
            wait(own)

        def busy_stream(gpu):
            with torch.cuda.stream(side_stream(gpu)):
                torch.cuda._sleep(10**8)
            return side_stream(gpu)

        monkeypatch.setattr(Snapshots, "stage", counted_stage)
        monkeypatch.setattr(Deferred, "__init__", counted_defer)
        monkeypatch.setattr(Deferred, "wait", late_wait)
        monkeypatch.setattr(copies, "_side_stream", busy_stream)

    def on_train_batch_end(self, *args):
        self.go.set()


@pytest.fixture
def held(monkeypatch):
    return HeldBack(monkeypatch)


class Net(L.LightningModule):
    optimizer = staticmethod(partial(torch.optim.AdamW, lr=0.1))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3), nn.Linear(3, 1))

    def loss(self):
        return (self.net(torch.arange(4, device=self.device)) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss()

    def configure_optimizers(self):
        return self.optimizer(self.net.parameters())

    @property
    def moments(self):
        return self.optimizers().state[self.net[2].weight]


class Truth(L.Callback):
    """What each dump held, copied on the spot."""

    def __init__(self):
        self.dumps = {}

    def on_save_checkpoint(self, trainer, module, checkpoint):
        own = {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}
        self.dumps.setdefault(trainer.global_step, copy.deepcopy(own))


def tensors_of(checkpoint):
    return checkpoint["state_dict"], [each["state"] for each in checkpoint["optimizer_states"]]


def check(held, model, *callbacks, device="cpu", **options):
    """Returns how many tensors each save has deferred."""
    truth, saver = Truth(), IntervalCheckpoint("ckpts", every_n_train_steps=1, save_final=False)
    stop = at("on_train_batch_end", lambda trainer: setattr(held.go, "clear", lambda: None), STEPS)
    fit(saver, truth, held, stop, *callbacks, model=model, train=9, max_steps=STEPS, accelerator=device, **options)
    if model.global_rank == 0:
        files = list_checkpoints("ckpts")
        assert len(files) == STEPS
        for file in files:
            expected = tensors_of(truth.dumps[file.step])
            torch.testing.assert_close(tensors_of(load(file)), expected, rtol=0, atol=0, check_device=False)
    return held.deferred


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
def test_a_known_optimizers_state_is_deferred(held, options, device):
    model = Net()
    model.optimizer = partial(torch.optim.AdamW, lr=0.1, **options)
    assert check(held, model, device=device) == STEPS * [5 * (3 + ("amsgrad" in options))]


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "NAdam", "LBFGS"])
def test_other_optimizers_of_torch(held, name):
    model = Net()
    model.optimizer = partial(getattr(torch.optim, name), lr=0.1, **({"momentum": 0.9} if name == "SGD" else {}))
    assert len(check(held, model)) == STEPS


class Counts(torch.optim.Optimizer):
    """As most libraries write theirs, with a plain number among the state."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    def step(self, closure):
        closure()
        self.update()

    @torch.no_grad()
    def update(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            weight -= 0.1 * state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)


class ReadsItsDict(Counts):
    def step(self, closure):
        for state in vars(self)["state"].values():
            state["mean"] *= 2
        super().step(closure)


class KeepsAddresses(Counts):
    """It writes as native code would, which no search of its code can see."""

    def update(self):
        for address in getattr(self, "addresses", ()):
            NATIVE["fill"](address, 0, 4)
        super().update()
        self.addresses = [NATIVE["address"](each["mean"]) for each in self.state.values()]


NATIVE = {"fill": ctypes.memset, "address": torch.Tensor.data_ptr}


@pytest.mark.parametrize(
    ("kind", "deferred"),
    [(type("Mine", (torch.optim.AdamW,), {}), 15), (Counts, 10), (KeepsAddresses, 10), (ReadsItsDict, 0)],
)
def test_optimizers_from_elsewhere(held, kind, deferred):
    model = Net()
    model.optimizer = kind
    assert check(held, model) == STEPS * [deferred]


@pytest.mark.data
@pytest.mark.parametrize(
    "name",
    [
        *("timm.optim.lamb.Lamb", "timm.optim.lion.Lion", "timm.optim.adan.Adan", "timm.optim.adamp.AdamP"),
        *("transformers.optimization.Adafactor", "schedulefree.AdamWScheduleFree", "schedulefree.RAdamScheduleFree"),
    ],
)
def test_the_optimizers_of_other_libraries_are_deferred(held, name):
    model = Net()
    model.optimizer = optimizer_named(name)
    assert all(check(held, model))


@pytest.mark.parametrize("device", DEVICES)
def test_weights_are_copied_beside_the_dump_unless_a_hook_may_change_them(device):
    class Large(Model):
        def on_train_batch_start(self, *args):
            self.ballast += 1

    class Edits(Large):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["ballast"].neg_()

    class EditsState(L.Callback):
        def state_dict(self):
            model.ballast.neg_()
            return {}

    for kind, others, expected in (
        (Large, [], [2, 3, 4]),
        (Edits, [], [-2, 1, -2]),
        (Large, [EditsState()], [-2, 1, -2]),
    ):
        model, saver = (
            kind(ballast=2_000_000),
            IntervalCheckpoint(folder := tempfile.mkdtemp(dir="."), every_n_train_steps=1),
        )
        fit(saver, *others, model=model, max_steps=3, accelerator=device)
        assert [load(each)["state_dict"]["ballast"].unique().item() for each in list_checkpoints(folder)] == expected


def test_under_ddp_with_lightnings_defaults(monkeypatch):
    def work(rank):
        defaults = {"logger": True, "enable_progress_bar": True, "enable_model_summary": True}
        return check(HeldBack(monkeypatch), Net(), **defaults)

    assert on_ranks(work) == [STEPS * [15], []]


EDITS = {
    "a buffer": lambda model: model.net[1].running_mean.add_(1),
    "a weight's data": lambda model: model.net[2].weight.data.mul_(0.5),
    "a moment": lambda model: model.moments["exp_avg"].add_(1),
    "a moment's data": lambda model: model.moments["exp_avg"].data.zero_(),
    "through the Trainer": lambda model: [e["exp_avg"].zero_() for e in model.trainer.optimizers[0].state.values()],
    "through a state dict": lambda model: model.optimizers().state_dict()["state"][0]["exp_avg"].zero_(),
    "a state that is loaded": lambda model: model.optimizers().load_state_dict(model.first_state),
    "a state that is cleared": lambda model: model.optimizers().state.clear(),
    "a state that is replaced": lambda model: setattr(model.trainer.optimizers[0], "state", defaultdict(dict)),
    "an entry of the user's": lambda model: model.optimizers().state.update(seen={}),
    "a copy of the optimizer": lambda model: pickle.loads(pickle.dumps(model.trainer.optimizers[0])).state.popitem(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("edit", EDITS)
def test_edits_in_hooks_between_a_save_and_the_next_step(held, edit, device):
    def act(trainer):
        model = trainer.lightning_module
        if trainer.global_step == 0:
            model.first_state = copy.deepcopy(trainer.optimizers[0].state_dict())
        else:
            EDITS[edit](model)

    assert check(held, Net(), at("on_train_batch_start", act), device=device) == STEPS * [15]


HOLDS = {
    "the state": (lambda m: m.optimizers().state, lambda held: next(iter(held.values()))["exp_avg"], 0),
    "one weight's state": (lambda m: m.moments, lambda held: held["exp_avg"], 12),
    "a state dict": (lambda m: m.optimizers().state_dict(), lambda held: held["state"][0]["exp_avg"], 0),
    "a tensor": (lambda m: m.moments["exp_avg"], lambda held: held, 12),
    "its data": (lambda m: m.moments["exp_avg"].data, lambda held: held, 12),
    "a view": (lambda m: m.moments["exp_avg"][0], lambda held: held, 12),
    "an array": (lambda m: m.moments["exp_avg"].numpy(), lambda held: held, 12),
    "a DLPack tensor": (lambda m: torch.from_dlpack(m.moments["exp_avg"]), lambda held: held, 12),
    "its storage": (lambda m: m.moments["exp_avg"].untyped_storage(), lambda held: torch.empty(0).set_(held), 12),
    "a weak reference": (lambda m: weakref.ref(m.moments["exp_avg"]), lambda held: held(), 12),
}


@pytest.mark.parametrize("hold", HOLDS)
def test_state_that_someone_else_holds_is_copied_at_once(held, hold):
    take, reach, deferred = HOLDS[hold]
    kept = []

    def edit(trainer):
        for each in kept:
            reach(each)[...] = 7

    keep = at("on_train_batch_end", lambda trainer: kept.append(take(trainer.lightning_module)), 1)
    assert check(held, Net(), keep, at("on_train_batch_start", edit)) == STEPS * [deferred]


def test_state_that_a_hook_keeps_from_the_dump_is_copied_at_once(held):
    class Keeps(Net):
        kept = ()

        def on_save_checkpoint(self, checkpoint):
            self.kept = checkpoint["optimizer_states"]

        def on_train_batch_start(self, *args):
            for each in self.kept:
                each["state"][0]["exp_avg"].zero_()

    assert check(held, Keeps()) == STEPS * [0]


class Teacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for mean, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mean.data.lerp_(new.data, 0.5)
        return self.loss()


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.net[:2], self.net[2])]

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        self.zero_grad()
        self.manual_backward(self.loss())
        second.optimizer.step()  # Past Lightning.
        first.step()


class StepsInBackward(Manual):
    def configure_optimizers(self):
        optimizers = [self.optimizer([each]) for each in self.net.parameters()]
        for weight, optimizer in zip(self.net.parameters(), optimizers, strict=True):
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
        return optimizers

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss())
        self.optimizers()[0].step()  # It has no gradient left, and counts the step.


class CompiledStep(Manual):
    def on_train_start(self):
        self.steps = [torch.compile(each.step, backend="eager") for each in self.trainer.optimizers[1:]]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss())
        self.steps[0]()
        self.optimizers()[0].step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "deferred"), [(Teacher, 15), (Manual, 15), (StepsInBackward, 15), (CompiledStep, 9)])
def test_other_ways_to_train(held, kind, deferred, device):
    assert check(held, kind(), device=device) == STEPS * [deferred]


def test_accumulation_and_mixed_precision(held):
    held.on_train_batch_end = lambda trainer, *_: trainer.fit_loop._should_accumulate() or held.go.set()
    assert check(held, Net(), accumulate_grad_batches=2, precision="bf16-mixed") == STEPS * [15]


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_are_swapped_for_a_validation_right_after_a_save(held, device):
    class Swaps(Net):
        def swap(self):
            weight, other = self.net[2].weight.data, self.moments["exp_avg"]
            both = weight.clone(), other.clone()
            other.copy_(both[0]), weight.copy_(both[1])

        def on_validation_start(self):
            self.swap()

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(), batch_size=1)

        def on_validation_end(self):
            self.swap()

    assert check(held, Swaps(), val=1, val_check_interval=1, num_sanity_val_steps=0, device=device) == STEPS * [15]


def test_a_second_dump_for_swapped_weights_takes_no_second_copy_of_the_optimizer(monkeypatch):
    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(), batch_size=1)

    model, sources, start = Validated(), [], copies.Copies.start

    def counted(own, **options):
        sources.extend(source.data_ptr() for _, source in own._pairs)
        start(own, **options)

    monkeypatch.setattr(copies.Copies, "start", counted)
    swaps = [at(f"on_validation_{end}", lambda _: model.net[2].weight.data.neg_()) for end in ("start", "end")]
    savers = IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="loss", mode="min")
    fit(*savers, *swaps, model=model, val=1, max_epochs=1)
    assert sorted(each.resumable for each in list_checkpoints("ckpts")) == [False, True]
    assert sources.count(model.moments["exp_avg"].data_ptr()) == 1


def test_the_optimizer_is_as_it_was_after_the_fit(held):
    def has_own_state(trainer):
        return "state" in vars(trainer.optimizers[0])

    model, seen = Net(), []
    assert check(held, model, at("on_train_batch_start", lambda t: seen.append(has_own_state(t)))) == STEPS * [15]
    assert (seen, has_own_state(model.trainer)) == ([True] + [False] * (STEPS - 1), True)
    optimizer, plain = model.trainer.optimizers[0], fit(model=Net(), max_steps=STEPS).optimizers[0]
    assert (vars(optimizer).keys(), len(optimizer.state)) == (vars(plain).keys(), 5)
    reference = weakref.ref(optimizer)
    held.log = held.log_dict = None  # Lightning's own references.
    del model, optimizer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("holds", "deferred"), [(None, 24), ("a shard", 21), ("its local tensor", 21)])
def test_a_sharded_optimizers_state_is_deferred_unless_it_is_held(monkeypatch, holds, deferred):
    def work(rank):
        held, truth, kept = HeldBack(monkeypatch), {}, []

        def note(trainer):
            truth[trainer.global_step] = sharded.whole(trainer)
            moment = next(iter(trainer.optimizers[0].state.values()))["exp_avg"]
            kept[:] = {None: [], "a shard": [moment], "its local tensor": [moment._local_tensor]}[holds]
            if trainer.global_step == STEPS:
                held.go.clear = lambda: None

        edit = at("on_train_batch_start", lambda trainer: [each.zero_() for each in kept])
        saver = IntervalCheckpoint("ckpts", every_n_train_steps=1, save_final=False)
        sharded.train("fsdp2", saver, held, at("on_train_batch_end", note), edit, samples=48, max_steps=STEPS)
        return held.deferred, truth

    (counts, truth), (other_counts, _) = on_ranks(work)
    assert counts == other_counts == STEPS * [deferred]
    for file in list_checkpoints("ckpts"):
        found = sharded.as_lists(sharded.stored(file.path))
        assert found["optimizer_0"]["state"] == truth[file.step]["optimizer"]["state"]
        assert found["state_dict"] == truth[file.step]["weights"]
