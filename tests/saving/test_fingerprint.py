import pytest
import torch

from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint

CHANGES = {
    "one value": lambda each: each[-1].add_(1),
    "every sign": torch.Tensor.neg_,
    "every value": lambda each: each.mul_(1.01),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [slice(None), slice(1, None), slice(None, None, 2), slice(8)])
def test_a_change_is_seen_and_a_copy_matches(change, dtype, view):
    weights = torch.randn(4099, generator=torch.Generator().manual_seed(0)).to(dtype)[view]
    before = Fingerprint([weights])
    assert before.matches(Fingerprint([weights.detach()]))
    CHANGES[change](weights)
    assert not before.matches(Fingerprint([weights]))


def test_each_weight_has_its_own_part_whatever_stands_beside_it():
    small, large = torch.tensor([1.0, 2.0, float("nan")]), torch.arange(4096.0)
    weights = [large.double(), "no tensor", small, torch.ones(0), torch.ones(()).half(), large, large[::2]]
    whole = Fingerprint(weights)
    assert whole.has([5, 1, 3, 2, 6], Fingerprint([large.clone(), None, torch.ones(0), small.clone(), large[::2]]))
    assert not whole.has([2], Fingerprint([small[[1, 0, 2]]]))
    small.zero_()
    assert not whole.has([2], Fingerprint([small]))
    assert Fingerprint([torch.ones(0)]).matches(Fingerprint([torch.ones(0)]))
