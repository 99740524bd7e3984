import argparse
import collections
import dataclasses
import gc
import io
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.staging import blocks
from lightning_ckpt_hooks.staging.collector import without_collections
from lightning_ckpt_hooks.staging.stager import Stager, on_host
from tests.kit import Model, at, fit, load
from tests.ranks import on_ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    items: list


def stored(snapshots, data):
    """`data` as it comes back from a file, if all of it is zeroed right after the snapshot."""
    snapshot, copies = snapshots.lay_out(data)
    copies.start()
    with torch.no_grad():
        for tensor in filter(torch.is_tensor, torch.utils._pytree.tree_leaves(data)):
            if not tensor.is_quantized:
                tensor.zero_()
    copies.wait()
    stream = io.BytesIO()
    torch.save(snapshot, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def kinds(device):
    torch.manual_seed(0)
    with torch.device(device):
        tagged = torch.rand(3).as_subclass(Tagged)
        tagged.unit = ["m"]
        return {
            "large": torch.rand(300, 300),
            "bf16": torch.rand(5).bfloat16(),
            "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(True),
            "parameter": nn.Parameter(torch.rand(2)),
            "with a graph": torch.rand(2, requires_grad=True) * 2,
            "subclass": tagged,
            "wrapper": TwoTensor(*[torch.ones(2)] * 2),
        }


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_tensor_survives(device):
    snapshots = Stager()
    for _ in range(2):
        found, expected = stored(snapshots, kinds(device)), kinds(device)
        for name, tensor in expected.items():
            assert type(found[name]) is type(tensor), name
            assert torch.equal(found[name].to_dense(), tensor.cpu().to_dense()), name
            assert (found[name].dtype, found[name].layout) == (tensor.dtype, tensor.layout), name
        assert found["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert found["subclass"].unit == ["m"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real="such tensors"))])
def test_sparse_and_conjugate_tensors_survive(device):
    dense = torch.eye(3, device=device)
    found = stored(Stager(), [dense.to_sparse(), dense.to_sparse_csr(), (dense * 1j).conj()])
    assert [each.layout for each in found] == [torch.sparse_coo, torch.sparse_csr, torch.strided]
    assert [each.to_dense().sum().item() for each in found] == [3, 3, -3j]


@pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="This torch has no quantized tensors.")
@pytest.mark.parametrize("dtype", ["qint8", "quint4x2"])
def test_quantized_tensors_survive(dtype):
    tensor = torch.quantize_per_tensor(torch.arange(8.0), 1, 0, getattr(torch, dtype))
    assert stored(Stager(), [tensor])[0].int_repr().equal(tensor.int_repr())


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Locked(torch.Tensor):
    def __getstate__(self):
        return self.unit

    def __setstate__(self, state):
        self.unit = state


class NotToBeCopied(list):
    def __deepcopy__(self, memo):
        raise TypeError


def test_what_pickle_takes_survives():
    slotted, locked = (torch.ones(1).as_subclass(kind) for kind in (Slotted, Locked))
    slotted.unit, locked.unit, locked.lock = ["m"], ["s"], threading.Lock()
    found = stored(Stager(), [slotted, locked, NotToBeCopied("a")])
    assert [found[0].unit, found[1].unit, found[2]] == [["m"], ["s"], ["a"]]


def test_a_negated_view_is_not_taken_for_its_base():
    base = torch.ones(1)
    assert [each.item() for each in Stager().take([base, base._neg_view()])] == [1, -1]


@pytest.mark.parametrize("device", DEVICES)
def test_tied_weights_and_views_stay_shared(device):
    whole = torch.arange(12.0, device=device).view(3, 4)
    found = stored(Stager(), [whole, whole.detach(), whole.t(), whole[1:, ::2]])
    assert len({each.untyped_storage().data_ptr() for each in found}) == 1
    assert [each.tolist() for each in found[2:]] == [torch.arange(12.0).view(3, 4).t().tolist(), [[4, 6], [8, 10]]]


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_are_reused_and_follow_changing_shapes(device):
    snapshots = Stager()
    first, second = (snapshots.take([torch.rand(50_000, device=device)])[0].data_ptr() for _ in range(2))
    assert first == second
    for shapes in [(50_000,), (2,)], [(2, 25_000)], [(3,), (70_000,), (1,)]:
        found = stored(snapshots, [torch.ones(shape, device=device) for shape in shapes])
        assert all(torch.equal(each, torch.ones(shape)) for each, shape in zip(found, shapes, strict=True))


@pytest.fixture
def made(monkeypatch):
    """Weak references to all blocks that get made."""
    references, original = [], blocks.Block.__init__
    monkeypatch.setattr(blocks.Block, "__init__", lambda b, *a: references.append(weakref.ref(b)) or original(b, *a))
    return references


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_are_made_once_where_checkpoints_exports_and_earned_weights_take_turns(device, made):
    class WithAdam(Model):
        def configure_optimizers(self):
            return torch.optim.Adam([self.count])

    counts = []
    savers = (
        IntervalCheckpoint("ckpts", every_n_train_steps=3),
        BestCheckpoint("ckpts", monitor="score", mode="max"),
        SubmoduleSaver("ckpts", submodule="part"),
    )
    count = at("on_train_epoch_end", lambda trainer: counts.append(len(made)))
    fit(*savers, count, model=WithAdam([1, 2, 0, 3, 0], ballast=500_000), accelerator=device)
    assert counts[1:] == [len(made)] * 4
    assert {each() for each in made} == {None}


def test_buffers_hold_little_more_than_the_largest_snapshot(made):
    snapshots, largest = Stager(), 0
    for sizes in [9, 5], [5], [7, 7], [1, 2, 3], [20], [4, 4, 4, 4], [], [1, 21], [22, 1], [12, 12]:
        tensors = [torch.full((size << 20,), number, dtype=torch.uint8) for number, size in enumerate(sizes)]
        assert all(torch.equal(*pair) for pair in zip(snapshots.take(tensors), tensors, strict=True))
        largest = max(largest, sum(sizes))
        assert sum(sizes) <= sum(each().size for each in made if each()) / 2**20 <= 1.08 * largest + 2


def test_the_rest_of_a_snapshot_leaves_its_first_part_alone():
    snapshots = Stager()
    for size in 1 << 10, 1 << 20, 1 << 22:
        first, copies = snapshots.lay_out([torch.ones(size)], part="first")
        copies.start()
        rest, copies = snapshots.lay_out([first[0], torch.zeros(3 * size), torch.zeros(5)], part="rest")
        copies.start()
        assert rest[0].data_ptr() == first[0].data_ptr()
        assert (rest[0].sum(), rest[1].sum()) == (size, 0)


def test_more_tensors_than_a_process_may_have_mappings(made):
    whole = torch.arange(70_000.0)
    found = Stager().take([each.clone() for each in whole])
    assert torch.equal(torch.stack(found), whole)
    assert len(made) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_save_finds_its_buffers_ready(device, made):
    class WithAdam(Model):
        def configure_optimizers(self):
            self.wide = nn.Parameter(torch.ones(2_000_000, device=self.device))
            return torch.optim.Adam([self.wide])

        def training_step(self, batch, batch_idx):
            return self.wide.sum()

    seen = []

    def look(trainer):
        for thread in threading.enumerate():
            if thread.name == "ckpt-hooks-buffers":
                thread.join()
        seen.append([(each().size // 10**6, bool(each()._bytes.is_pinned())) for each in made])

    looks = at("on_train_batch_start", look, 2), at("on_train_end", look)
    fit(IntervalCheckpoint("ckpts"), *looks, model=WithAdam(ballast=2_000_000), max_epochs=2, accelerator=device)
    assert seen == 2 * [[(33, device == "cuda")]]


@pytest.mark.parametrize("way", ["hook", "state_dict", "save_frozen", "export", "foreground"])
def test_no_buffers_are_made_for_what_is_not_saved(way, made):
    class Drops(Model):
        if way == "hook":

            def on_save_checkpoint(self, checkpoint):
                del checkpoint["state_dict"]["base"]

        if way == "state_dict":

            def state_dict(self, *args, **kwargs):
                return {key: value for key, value in super().state_dict(*args, **kwargs).items() if key != "base"}

    model = Drops()
    model.base = nn.Parameter(torch.ones(2_000_000), requires_grad=False)
    saver = IntervalCheckpoint("ckpts", save_frozen=way != "save_frozen", background=way != "foreground")
    sizes = []
    look = at("on_train_end", lambda trainer: sizes.extend(each().size for each in made))
    fit(SubmoduleSaver("ckpts", submodule="part") if way == "export" else saver, look, model=model, max_epochs=2)
    assert len(sizes) == len(made) == (way != "foreground")
    assert sum(sizes) < 2_000_000


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_deep_in_other_objects_go_through_the_buffers_too(device):
    def nested():
        history = collections.defaultdict(list, loss=[torch.ones(2, device=device)])
        return Box(torch.ones(1, device=device), [{"shadow": Box(torch.ones(3, device=device), [history])}])

    def tensors(box):
        inner = box.items[0]["shadow"]
        return box.tensor, inner.tensor, inner.items[0]["loss"][0]

    snapshots = Stager()
    first, second = (tensors(snapshots.take(nested())) for _ in range(2))
    assert [(each.data_ptr(), True) for each in first] == [(each.data_ptr(), each.is_cpu) for each in second]


class Forgetful:
    def __init__(self):
        self.kept, self.cache = torch.ones(2), torch.ones(1000)

    def __getstate__(self):
        return {"kept": self.kept, "sum": self.kept.sum()}


def test_what_an_object_leaves_out_of_its_pickle_is_not_copied(made):
    snapshots = Stager()
    found = stored(snapshots, [Forgetful(), Forgetful()])
    assert [(each.kept.tolist(), each.sum.item()) for each in found] == [([1, 1], 2)] * 2
    assert sum(each().used for each in made if each()) == 4 * 64


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_are_moved_to_the_host_stay_tied(device):
    tied = torch.ones(3, device=device)
    moved = on_host({"a": tied, "b": tied.detach()})
    assert (moved["a"].is_cpu, moved["a"].data_ptr(), moved["a"].tolist()) == (True, moved["b"].data_ptr(), [1, 1, 1])


def test_many_small_tensors_are_copied_in_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    found = stored(Stager(), [torch.full((3,), n, dtype=[torch.int64, torch.float32][n % 2]) for n in range(2000)])
    assert [each.tolist() for each in found] == [[n] * 3 for n in range(2000)]


def test_other_objects_are_copied_and_keep_their_type():
    module = nn.Linear(2, 2)
    module.cached = module(torch.ones(2))
    data = {
        "state": module.state_dict(),
        "module": module,
        "box": Box(torch.ones(1), [1]),
        "others": [np.ones(2), argparse.Namespace(a=[1]), collections.Counter("aa"), {1}],
    }
    data["self"] = data
    snapshot = Stager().take(data)
    data["box"].items.append(2), data["box"].tensor.zero_(), data["others"][0].fill(0), data["others"][1].a.clear()
    assert (snapshot["box"].items, snapshot["box"].tensor, snapshot["others"][0].sum()) == ([1], 1, 2)
    assert snapshot["others"][1:] == [argparse.Namespace(a=[1]), {"a": 2}, {1}]
    assert snapshot["self"] is snapshot
    assert snapshot["state"]._metadata == data["state"]._metadata
    assert snapshot["module"].weight.data_ptr() == snapshot["state"]["weight"].data_ptr() != module.weight.data_ptr()


def test_a_checkpoint_whose_shapes_change_in_a_fit():
    def grow(trainer):
        trainer.lightning_module.ballast = torch.full((20_000 * trainer.global_step,), float(trainer.global_step))

    fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), at("on_train_batch_end", grow), max_epochs=1)
    for step in 1, 2, 3, 4:
        assert torch.equal(
            load(f"ckpts/epoch=0-step={step}.ckpt")["state_dict"]["ballast"], torch.full((20_000 * step,), step)
        )


@pytest.mark.parametrize(("background", "limit"), [(True, 1.15), (False, 0.15)])
def test_memory_holds_one_copy_at_most_and_is_given_back(background, limit):
    fit(IntervalCheckpoint("warm"), max_epochs=1)
    model, used = Model(ballast=25_000_000), []
    start = psutil.Process().memory_info().rss

    def extra(trainer=None):
        used.append((psutil.Process().memory_info().rss - start) / 100e6)

    saver = IntervalCheckpoint("ckpts", every_n_train_steps=1, keep_last=1, background=background)
    fit(saver, at("on_train_batch_start", extra), model=model, max_epochs=1)
    extra()
    assert max(used) <= limit
    assert used[-1] < 0.1


def test_a_tensor_that_takes_anothers_address_is_copied_as_itself():
    snapshots, memory = Stager(), torch.arange(6.0)
    for view in memory, memory.view(2, 3), memory.view(3, 2).t(), memory.view(torch.int32), memory[:4], memory:
        memory.add_(1)
        first, tied = snapshots.take([view, view.detach()])
        assert (first.tolist(), first.dtype, first.data_ptr()) == (view.tolist(), view.dtype, tied.data_ptr())


@pytest.mark.parametrize("threshold", [0, 700])
def test_the_garbage_collector_is_left_as_it_was(threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), max_epochs=1)
        with without_collections():
            assert (gc.get_threshold()[0], on_ranks(lambda _: gc.get_threshold()[0], 1)) == (0, [threshold])
        assert gc.get_threshold() == (threshold, *before[1:])
    finally:
        gc.set_threshold(*before)
