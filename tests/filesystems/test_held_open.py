"""On Windows, an open file can be neither replaced nor removed. Elsewhere, these tests impose that rule."""

import errno
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, SubmoduleSaver, best_checkpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import held_open
from lightning_ckpt_hooks.mirror.transfer import Transfer
from tests.kit import Model, at, count_in, fit, names, our_warnings
from tests.ranks import HANG_SECONDS

SCORES = 1, 2, 3, 4, 5


@pytest.fixture(autouse=True)
def rules_of_windows(monkeypatch):
    def strict(change, code):
        def call(*paths, **options):
            if {os.path.abspath(each) for each in paths} & {each.path for each in psutil.Process().open_files()}:
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = code
                raise error
            change(*paths, **options)

        return call

    monkeypatch.setattr(held_open, "PAUSES", (0.001,))
    if sys.platform != "win32":
        monkeypatch.setattr(os, "replace", strict(os.replace, 5))
        monkeypatch.setattr(os, "unlink", strict(os.unlink, 32))


def savers(**options):
    return (
        IntervalCheckpoint("ckpts", keep_last=1, **options),
        BestCheckpoint("ckpts", monitor="score", mode="max", filename="best"),
        SubmoduleSaver("ckpts", submodule="part", monitor="score", mode="max"),
    )


def reader(stack, saver, step):
    def open_all(trainer):
        assert saver.last_model_path
        for name in [*names(), ".ckpt-hooks.jsonl", ".ckpt-hooks.status"]:
            stack.enter_context(Path("ckpts", name).open("rb"))  # noqa: SIM115

    return at("on_train_batch_start", open_all, step)


@pytest.mark.parametrize("background", [True, False])
def test_a_reader_of_every_file_ends_no_run_and_what_it_has_held_goes_later(background):
    own = savers(background=background)
    with ExitStack() as stack:
        closing = at("on_train_batch_start", lambda _: own[0].last_model_path and stack.close(), 13)
        fit(*own, reader(stack, own[0], 5), closing, model=Model(SCORES))
    assert [name for name in names() if name.startswith("epoch")] == ["epoch=4-step=20.ckpt"]
    assert [count_in(f"ckpts/{name}") for name in names() if name.startswith(("best", "last"))] == [20, 20]
    assert main(["verify", "ckpts"]) == 0


def test_files_that_stay_open_to_the_end_lose_nothing():
    own = savers()
    with ExitStack() as stack, our_warnings() as messages:
        fit(*own, reader(stack, own[0], 5), model=Model(SCORES), max_epochs=3)
    assert any("last.ckpt is open" in each for each in messages)
    assert count_in(best_checkpoint("ckpts")) == 12
    assert fit(*savers(), model=Model(SCORES), ckpt_path="last").ckpt_path.endswith("step=12.ckpt")
    assert [count_in(f"ckpts/{name}") for name in names() if name.endswith(".ckpt")] == [20, 20, 20]


def test_a_slow_mirror_holds_nothing_up(monkeypatch):
    copy, has_begun, may_end = Transfer._copy, threading.Event(), threading.Event()
    monkeypatch.setattr(Transfer, "_copy", lambda *a: has_begun.set() or (may_end.wait(HANG_SECONDS) and copy(*a)))
    hooks = (
        at("on_train_batch_start", lambda _: has_begun.wait(HANG_SECONDS), 5),
        at("on_train_batch_start", lambda _: may_end.set(), 17),
    )
    fit(*savers(), CheckpointMirror("mirror"), *hooks, model=Model(SCORES))
    for folder in "ckpts", "mirror":
        assert [count_in(f"{folder}/{name}") for name in names(folder) if name.endswith(".ckpt")] == [20, 20, 20]
