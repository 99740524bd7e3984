from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch

from lightning_ckpt_hooks import reduce_tree
from tests.kit import counted_collectives
from tests.ranks import join_group, launch, on_ranks

Pair = namedtuple("Pair", "x y")


def reduced(make, op):
    def work(rank):
        join_group()
        data = make(rank)
        with counted_collectives() as calls:
            result = reduce_tree(data, op)
        torch.testing.assert_close(data, make(rank), rtol=0, atol=0)
        assert calls.count("all_reduce") <= 2
        return result

    return on_ranks(work)


def test_shapes_types_and_exact_integers():
    def make(rank):
        return OrderedDict(
            big=2**60 + rank,
            tensors=[torch.full((2, 3), 1.5 + rank, dtype=torch.bfloat16), torch.tensor(2**40), torch.empty(0)],
            pair=Pair(0.25, (torch.tensor([200], dtype=torch.uint8), True)),
            counts=defaultdict(int, a=1),
        )

    for result in reduced(make, "sum"):
        assert (type(result), type(result["pair"]), type(result["counts"])) == (OrderedDict, Pair, defaultdict)
        assert (result["big"], type(result["big"])) == (2**61 + 1, int)
        expected = [torch.full((2, 3), 4.0, dtype=torch.bfloat16), torch.tensor(2**41), torch.empty(0)]
        torch.testing.assert_close(result["tensors"], expected, rtol=0, atol=0)
        assert result["pair"] == (0.5, (400, 2))


@pytest.mark.parametrize(("op", "a"), [("mean", 1.5), ("sum", 3), ("min", 1), ("max", 2)])
def test_leaves_pair_by_place(op, a):
    first, second = reduced(lambda rank: [{"a": 1, "b": 0.0}, {"only": -7, "b": 0, "a": 2}][rank], op)
    assert (first, second) == ({"a": a, "b": 0}, {"a": a, "b": 0, "only": -7})


def nested(depth):
    data = 1
    for _ in range(depth):
        data = [data]
    return data


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        ({"a": [1, "text"]}, TypeError, "data['a'][1] has type str"),
        ({"a": nested(5000)}, ValueError, "deeper than 64"),
        ({"a": [torch.zeros(3)]}, ValueError, "data['a'][0] has shape (3,) on rank 1"),
        ({"a": [2**70]}, ValueError, "64 bits"),
    ],
)
def test_a_fault_on_one_rank_is_an_error_on_all(bad, error, words):
    def work(rank):
        join_group()
        reduce_tree(bad if rank else {"a": [1, 2]})

    for outcome in launch(work):
        assert type(outcome.error) is error
        assert words in str(outcome.error)


def test_without_a_group_it_only_checks():
    assert reduce_tree({"a": (1, nested(60))}) == {"a": (1, nested(60))}
    with pytest.raises(TypeError, match=r"data\[0\] has type NoneType"):
        reduce_tree([None])
    with pytest.raises(ValueError, match="median"):
        reduce_tree(1, "median")
