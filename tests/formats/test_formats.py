"""Files that 0.1.0 stored, with format version 1, and the sharded folders of each release."""

import io
import json
import shutil
from collections import OrderedDict

import pytest
import torch
from torchmetrics import SumMetric

from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.formats.serialize import serialize
from tests.formats.jobs import exact_job, sharded_job, shared_folder_job, store
from tests.kit import ROOT, load, names, our_warnings
from tests.ranks import on_ranks

STORED = ROOT / "tests/formats/1"
STEPS = {
    "batch_ending": 5,
    "validation_due": 6,
    "validation_ending": 6,
    "between_batches": 5,
    "epoch_ending": 4,
    "between_epochs": 4,
}


@pytest.fixture(scope="module")
def phases(tmp_path_factory):
    """In old torchmetrics, a sum has another state than the stored one, so there the files are made anew."""
    if hasattr(SumMetric(), "sum_value"):
        return STORED / "phases"
    folder = tmp_path_factory.mktemp("stored")
    on_ranks(lambda rank: store(folder), size=1)
    return folder / "phases"


@pytest.mark.parametrize(("phase", "step"), STEPS.items())
def test_a_two_rank_file_of_each_phase_resumes_bit_for_bit(phases, phase, step):
    path = phases / f"{phase}.ckpt"
    assert load(path)["lightning_ckpt_hooks"]["callbacks"]["exact resume #1"]["phase"] == phase
    monitors = phase != "validation_due"

    def work(rank):
        with our_warnings() as messages:
            return exact_job(IntervalCheckpoint("ckpts"), monitors=monitors, seed=7, ckpt_path=path), messages

    never_stopped = json.loads((phases / "never_stopped.json").read_text())
    for (resumed, messages), straight in zip(on_ranks(work), never_stopped, strict=True):
        assert (resumed["weight"], messages) == (straight["weight"], [])
        assert resumed["best"] == (straight["best"] if monitors else None)
        logs = resumed["logs"]
        assert logs == straight["logs"][-len(logs) :]
        assert [at for at, row in logs if "slope_step" in row] == list(range(step - (phase == "batch_ending"), 12))
        # In `on_train_batch_end`, 0.1.0 had yet to call the function for that step.
        assert resumed["calls"] == straight["calls"][2 * step - (phase == "batch_ending") :]


def test_savers_that_share_a_folder_know_their_files_again():
    shutil.copytree(STORED / "shared", "ckpts", copy_function=shutil.copy)
    with our_warnings() as messages:
        shared_folder_job("ckpts", 4)
    assert ["holds no ExactResume state" in each for each in messages] == [True]
    assert names() == [
        "best.ckpt",
        "epoch=3-step=16.ckpt",
        "last.ckpt",
        "light-epoch=2.ckpt",
        "part-best.pt",
        "part-epoch=3.pt",
        "part-final.pt",
        "step=16.ckpt",
    ]


@pytest.mark.parametrize("release", ["1", "0.2.0"])
def test_sharded_folders_resume_and_are_pruned(release):
    shutil.copytree(STORED.with_name(release) / "sharded", "ckpts", symlinks=True, copy_function=shutil.copy)
    assert main(["verify", "ckpts"]) == main(["export", "ckpts", "best.pt"]) == 0
    assert load("best.pt")["part.weight"].tolist() == [[1 + 1.5 + 1.75 + 1.875]] * 2

    def work(rank):
        with our_warnings() as messages:
            return sharded_job("ckpts", 3) == sharded_job("straight", 3), messages

    assert on_ranks(work) == [(True, [])] * 2
    assert (
        names() == names("straight") == ["best-epoch=1-step=8-score=3.0000.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]
    )


def test_our_pickler_writes_what_torchs_would():
    whole, tagged = torch.arange(12.0).view(3, 4), torch.ones(3, 4)
    tagged.unit = "m"
    tensors = [whole, whole + 1, whole.t(), whole[1:], whole.bfloat16(), whole.to(torch.float8_e5m2), tagged]
    tensors += [(whole * 1j).conj(), whole.to_sparse(), (whole + 2).requires_grad_(), torch.empty(0), torch.empty(0)]
    ours, theirs = io.BytesIO(), io.BytesIO()
    serialize(ours, "a.ckpt", [*tensors, OrderedDict()], {})
    torch.save([*tensors, OrderedDict()], theirs)
    found, expected = (torch.load(io.BytesIO(each.getvalue()), weights_only=True) for each in (ours, theirs))
    assert repr(found) == repr(expected)
    assert (found[2].stride(), found[2].data_ptr(), found[6].unit) == ((1, 4), found[0].data_ptr(), "m")
    assert found[0]._backward_hooks is not found[1]._backward_hooks
