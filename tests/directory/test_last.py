"""Each name is a file of its own, and `last.ckpt` costs training nothing."""

import errno
import os
import stat
import threading

import pytest
import torch

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, best_checkpoint
from lightning_ckpt_hooks.cli import main
from tests.kit import OWN_FILES, Model, at, contents, count_in, fit, load, names
from tests.ranks import HANG_SECONDS, on_ranks
from tests.saving.test_faults import fault_at


def job(epochs, *callbacks, **interval):
    best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best")
    saver = IntervalCheckpoint("ckpts", keep_last=1, **interval)
    made = fit(saver, best, *callbacks, model=Model([1, 2, 3, 4]), max_epochs=epochs, ckpt_path="last")
    return saver, made


@pytest.mark.parametrize("kernel_copies", [True, False])
@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt", "epoch=0-step=4.ckpt"])
def test_an_edit_in_place_changes_no_other_name(name, kernel_copies, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another device")

    if not kernel_copies:
        monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    job(1)
    before = contents()
    torch.save({"mine": 1}, f"ckpts/{name}")
    assert [each for each, content in contents().items() if content != before[each]] == [name]
    assert main(["verify", "ckpts"]) == 0


def test_an_edited_last_is_resumed_from_and_kept():
    job(1)
    edited = load("ckpts/last.ckpt")
    edited["state_dict"]["count"] += 100
    torch.save(edited, "ckpts/last.ckpt")
    assert count_in(best_checkpoint("ckpts")) == 4
    job(2)
    assert (count_in("ckpts/last-v1.ckpt"), count_in("ckpts/last.ckpt")) == (104, 108)


def test_saves_do_not_wait_for_the_copy_and_those_that_are_overtaken_are_skipped():
    gate, held = threading.Event(), threading.Event()

    def release(trainer):
        assert count_in(trainer.checkpoint_callback.best_model_path) == 6
        assert names() == ["epoch=0-step=6.ckpt"]
        gate.set()

    saver = IntervalCheckpoint("ckpts", every_n_train_steps=1, keep_last=1, save_final=False)
    hooks = at("on_train_batch_start", lambda _: held.wait(HANG_SECONDS), 1), at("on_train_batch_start", release, 6)
    with fault_at(1, lambda: held.set() or gate.wait(HANG_SECONDS), "ckpt-hooks-copier") as seen:
        fit(saver, *hooks, train=7, max_epochs=1)
    assert len([each for each in seen if each[0] == "replace"]) <= 3
    assert (sorted(os.listdir("ckpts")), count_in("ckpts/last.ckpt")) == (
        [*OWN_FILES, "epoch=0-step=7.ckpt", "last.ckpt"],
        7,
    )


@pytest.mark.parametrize("reader", [0, 1])
def test_a_reader_of_last_model_path_waits_for_the_copy_on_any_rank(reader):
    def work(rank):
        saver, seen = IntervalCheckpoint("ckpts"), []
        read = at("on_train_batch_start", lambda _: seen.append(count_in(saver.last_model_path)), 4, reader)
        with fault_at(1, lambda: threading.Event().wait(0.3), "ckpt-hooks-copier"):
            fit(saver, read, max_epochs=2, logger=True, enable_progress_bar=True)
        return seen

    assert on_ranks(work)[reader] == [4]


def test_save_last_link_and_false():
    saver, _ = job(2, CheckpointMirror("far"), save_last=False)
    assert (saver.last_model_path, names(), names("far")) == ("", *[["best.ckpt", "epoch=1-step=8.ckpt"]] * 2)
    saver, made = job(3, save_last="link")
    assert (os.readlink(saver.last_model_path), made.ckpt_path[-11:]) == ("epoch=2-step=12.ckpt", "step=8.ckpt")
    job(4)
    assert (os.path.islink("ckpts/last.ckpt"), len(names())) == (False, 3)


def test_a_link_goes_when_no_last_is_wanted_any_more():
    job(1, save_last="link")
    job(2, save_last=False)
    assert names() == ["best.ckpt", "epoch=1-step=8.ckpt"]


@pytest.mark.parametrize("value", ["copy", None, 1])
def test_another_save_last_is_refused(value):
    with pytest.raises(ValueError, match="`save_last` must be True, False or 'link'"):
        IntervalCheckpoint(save_last=value)


def test_a_file_keeps_its_mode_when_it_is_replaced():
    job(1, CheckpointMirror("far"), filename="now")
    paths = [f"{folder}/{name}" for folder in ("ckpts", "far") for name in (*names(), OWN_FILES[0])]
    for path in paths:
        os.chmod(path, 0o600)
    job(3, CheckpointMirror("far"), filename="now")
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in paths} == {0o600}
    assert {count_in(path) for path in paths if path.endswith(".ckpt")} == {12}
