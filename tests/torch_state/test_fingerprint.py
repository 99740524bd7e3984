import threading

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]
VIEWS = [slice(None), slice(1, None), slice(None, None, 2), slice(8)]


def changes(size):
    """Places of bytes to flip the top bit of. The pairs and the rectangle would cancel in a plain sum."""
    return [[0], [size // 2], [size - 1], [3, 7], [0, size - 1], [0, 4, size - 8, size - 4]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_changed_bit_is_seen_and_a_copy_matches(dtype, device):
    for view in VIEWS:
        memory = (torch.arange(20_011 * dtype.itemsize) % 2).to(device, torch.uint8)
        weights, places = memory.view(dtype)[view], torch.arange(len(memory)).view(-1, dtype.itemsize)[view].flatten()
        before = Fingerprint([weights])
        assert before.matches(Fingerprint([memory.clone().view(dtype)[view]]))
        for change in changes(len(places)):
            changed = memory.to("cpu", copy=True)
            changed[places[change]] ^= 128
            assert not before.matches(Fingerprint([changed.to(device).view(dtype)[view]])), (view, change)


MOVES = {
    "a mask that is pruned and regrown": lambda each: (each[0, 0].fill_(1), each[1, 0].fill_(0)),
    "a row that is negated": lambda each: each[1].neg_(),
    "rows that trade places": lambda each: each.copy_(each.flip(0)),
    "a transpose in place": torch.Tensor.t_,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("rows", [4, 2100])
def test_values_that_only_move_are_seen(move, rows, device):
    mask = (torch.arange(rows) % 2).float().view(-1, 1).repeat(1, 2048).to(device)
    before = Fingerprint([mask])
    MOVES[move](mask)
    assert not before.matches(Fingerprint([mask]))


def test_the_least_change_in_a_channels_last_weight_is_seen(device):
    weight = torch.ones(16, 16, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    before = Fingerprint([weight])
    weight[3, 4, 1, 1] += 2**-23
    assert not before.matches(Fingerprint([weight]))


def test_a_change_is_found_in_the_right_one_of_large_and_small_weights(device):
    weights = [torch.zeros(size, device=device) for size in (300_000, 3, 300_000, 3, 300_000)]
    for name, weight in zip("abcde", weights, strict=True):
        before = Fingerprint(weights).by_name("abcde")
        weight[-1] = 1
        assert [key for key, mark in Fingerprint(weights).by_name("abcde").items() if mark != before[key]] == [name]


def test_each_weight_has_its_own_part_whatever_stands_beside_it(device):
    small, large = torch.tensor([1.0, 2.0, float("nan")], device=device), torch.arange(4096.0, device=device)
    empty, freed = torch.ones(0, device=device), torch.ones(5000)
    freed.untyped_storage().resize_(0)
    others = [torch.ones((), device=device).half(), torch.nn.UninitializedParameter(), freed]
    whole = Fingerprint([large.double(), "no tensor", small, empty, large, *others])
    assert whole.has([4, 1, 3, 2], Fingerprint([large.clone(), "no tensor", empty.clone(), small.clone()]))
    assert not whole.has([2], Fingerprint([small[[1, 0, 2]]]))
    small.zero_()
    assert not whole.has([2], Fingerprint([small]))


def in_a_cycle(tensor):
    tree = {"children": []}
    tree["children"].append(tree)
    tree["value"] = tensor
    return tree


FORMS = {
    "after a cycle": in_a_cycle,
    "nested": lambda each: {"list": [1, each]},
    "beside a lock": lambda each: [each, threading.Lock()],
    "numbers": lambda each: each.tolist(),
    "an array": lambda each: np.array(each.tolist()),
    "sparse": lambda each: each.cpu().to_sparse(),
    "compressed rows": lambda each: each.cpu().to_sparse_csr(),
    "a wrapper": lambda each: TwoTensor(*[each.cpu()] * 2),
}
if hasattr(torch, "quantize_per_tensor"):
    FORMS["quantized"] = lambda each: torch.quantize_per_tensor(each.cpu(), 1, 0, torch.qint8)


@pytest.mark.parametrize("form", FORMS)
def test_what_is_no_dense_tensor_is_covered_too(form, device):
    before, same, other = (Fingerprint([FORMS[form](torch.eye(3, device=device) * by)]) for by in (1, 1, 2))
    assert (before.matches(same), before.matches(other)) == (True, False)
