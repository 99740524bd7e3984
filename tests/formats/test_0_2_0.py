"""Folders that 0.2.0 stored."""

import shutil

import lightning.pytorch as L
import pytest

from lightning_ckpt_hooks import CheckpointLoader
from lightning_ckpt_hooks.cli import main
from tests.formats.jobs import Noisy, plain_job
from tests.kit import ROOT, fit, load, names, our_warnings


def copy(name):
    shutil.copytree(ROOT / "tests/formats/0.2.0" / name, "ckpts", copy_function=shutil.copy)
    assert main(["verify", "ckpts"]) == 0


@pytest.mark.parametrize(("name", "options"), [("plain", {}), ("slim", {"save_frozen": False})])
def test_a_file_from_mid_epoch_resumes_bit_for_bit_with_the_savers_alone(name, options):
    copy(name)
    with our_warnings() as messages:
        resumed = plain_job("ckpts", 12, exact=False, seed=7, **options)
    assert (resumed, messages) == (plain_job("straight", 12, **options), [])
    assert names() == names("straight")


def test_a_file_without_exact_state_resumes_as_it_did_with_one_warning():
    copy("savers-only")
    with our_warnings() as messages:
        plain_job("ckpts", 12, exact=False)
    assert ["as in stock Lightning" in each for each in messages] == [True]
    assert load("ckpts/last.ckpt")["global_step"] == 12


@pytest.mark.parametrize("name", ["plain", "savers-only", "slim"])
def test_the_best_weights_load(name):
    copy(name)
    L.seed_everything(0, verbose=False)  # A slim file needs the frozen weights that it was made with.
    model = Noisy()
    fit(CheckpointLoader("ckpts/best-epoch=0-step=4-score=1.0000.ckpt"), model=model, max_epochs=1, train=[])
    assert model.count.item() == plain_job("straight", 4)
