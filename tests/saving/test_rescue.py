"""A best file that cannot be written is not lost to a resume that passes its step."""

import errno
import os
import shutil

import pytest

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, SubmoduleSaver, latest_checkpoint
from lightning_ckpt_hooks.filesystems.local import LocalStore
from tests.kit import Model, at, count_in, fit, names
from tests.ranks import launch, on_ranks


def fill_up(patch, is_full):
    put = LocalStore._put

    def full(store, name, make):
        if is_full(store.path(name)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        put(store, name, make)

    return at("on_train_batch_start", lambda _: patch.setattr(LocalStore, "_put", full), 6)


def job(saver, *callbacks, **options):
    interval = IntervalCheckpoint("ckpts", every_n_train_steps=3, every_n_epochs=1, keep_last=1)
    fit(saver, interval, *callbacks, model=Model([1, 9, 2, 3]), ckpt_path="last", **options)
    return saver


@pytest.mark.parametrize("options", [{}, {"save_optimizer": False, "filename": "best"}])
def test_it_goes_to_another_folder_and_comes_back_on_two_ranks_with_lightnings_defaults(monkeypatch, options):
    def work(*callbacks):
        best = BestCheckpoint("tops", monitor="score", mode="max", **options)
        return job(best, *callbacks, logger=True, enable_progress_bar=True).best_model_path

    for outcome in launch(lambda rank: work(fill_up(monkeypatch, lambda path: "/tops/" in path))):
        assert "ckpts/rescued-best" in str(outcome.error)
    assert count_in(latest_checkpoint("ckpts")) >= 8
    assert [count_in(each) for each in on_ranks(lambda rank: work())] == [8, 8]
    assert (len(names("tops")), names()) == (1, ["epoch=3-step=16.ckpt", "last.ckpt"])


@pytest.mark.parametrize("format", ["pt", "safetensors"])
def test_so_does_a_best_export(format):
    def run(*callbacks):
        options = {"every_n_epochs": 0, "save_final": False, "format": format}
        job(SubmoduleSaver("tops", submodule="part", monitor="score", mode="max", **options), *callbacks)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="rescued-part-best"):
        run(fill_up(patch, lambda path: "/tops/" in path))
    with open(f"ckpts/rescued-part-best.{format}", "rb") as stream:
        rescued = stream.read()
    run()
    with open(f"tops/part-best.{format}", "rb") as stream:
        assert (stream.read(), len(names("tops"))) == (rescued, 1)


def test_without_another_folder_the_step_gets_no_file_to_resume_from():
    def best():
        return BestCheckpoint("ckpts", monitor="score", mode="max", save_optimizer=False)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        job(best(), fill_up(patch, lambda path: "/best-" in path))
    assert count_in(latest_checkpoint("ckpts")) == 6
    assert count_in(job(best()).best_model_path) == 8


def test_a_mirror_gets_no_file_to_resume_from_that_is_past_the_rescued_one():
    def run(*callbacks):
        mirrors = (CheckpointMirror(f"far/{each}", dirpath=each) for each in ("tops", "ckpts"))
        return job(BestCheckpoint("tops", monitor="score", mode="max"), *mirrors, *callbacks)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="rescued-best"):
        run(fill_up(patch, lambda path: path.startswith(os.path.abspath("tops"))))
    for folder in "tops", "ckpts":
        shutil.rmtree(folder)
    assert count_in(run().best_model_path) == 8
