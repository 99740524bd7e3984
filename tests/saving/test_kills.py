"""After a kill and a relaunch, the folder ends as that of a run never stopped."""

import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, SubmoduleSaver, list_checkpoints
from tests.kit import Crash, Model, at, contents, count_in, crash, crash_after, fit, load, names, our_warnings
from tests.ranks import launch
from tests.saving.test_faults import fault_at
from tests.saving.test_validated_weights import Scored, shift


def job(root, scores=(1, 2)):
    """Two savers' files of one name, which need a write each."""
    savers = (
        BestCheckpoint(f"{root}/best", monitor="score", mode="max", filename="model"),
        IntervalCheckpoint(f"{root}/all", filename="model", keep_last=1),
        IntervalCheckpoint(f"{root}/more", keep_last=1),
        SubmoduleSaver(f"{root}/all", submodule="part", keep_last=1),
    )
    fit(*savers, model=Model(scores), ckpt_path="last", num_sanity_val_steps=0)


def state(root):
    paths = sorted(Path(root).glob("*/*"))
    return {str(each.relative_to(root)): each.suffix == ".ckpt" and count_in(each) for each in paths}


def test_a_kill_at_each_stage_of_the_last_save():
    with fault_at(0, None) as seen:
        job("straight")
    stages = [number for number, (name, *_) in enumerate(seen, 1) if name in ("replace", "unlink")]
    for number in stages[len(stages) * 2 // 5 :: 2]:

        def work(rank, number=number):
            with fault_at(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                job(number)

        assert launch(work, size=1)[0].exit_code == -9
        with our_warnings() as messages:
            job(number)
        assert (state(str(number)), messages) == (state("straight"), []), number
    before = contents(f"{number}/all")
    job(number)
    assert contents(f"{number}/all") == before


@pytest.mark.parametrize(("ckpt_path", "expected"), [("last", ["best.ckpt"]), (None, ["best-v1.ckpt", "best.ckpt"])])
def test_an_attempt_without_a_resumable_file_is_the_same_run(ckpt_path, expected):
    def run(*callbacks):
        best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best", save_optimizer=False)
        fit(best, *callbacks, model=Model([1, 2]), ckpt_path=ckpt_path)

    with pytest.raises(Crash):
        run(crash_after(5))
    run()
    assert (names(), count_in(f"ckpts/{expected[0]}")) == (expected, 8)


def test_a_resume_from_a_stock_file_writes_what_was_due_at_its_step():
    class Fails(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            if trainer.global_step == 4:
                crash(trainer)

    def run(stock):
        swaps = at("on_validation_start", shift(100)), at("on_validation_end", shift(-100))
        savers = IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="score", mode="min")
        fit(*swaps, *savers, stock("stock", save_last=True), model=Scored(), val=1, max_epochs=2, ckpt_path="last")

    with pytest.raises(Crash):
        run(Fails)
    run(ModelCheckpoint)
    found = [(each.epoch, each.score, count_in(each)) for each in list_checkpoints("ckpts")]
    assert found == [(0, 104, 104), (0, None, 4), (1, None, 8)]


def test_the_final_export_gets_what_the_last_hooks_do():
    def run(*callbacks):
        savers = IntervalCheckpoint("ckpts"), SubmoduleSaver("ckpts", submodule="part")
        fit(*savers, *callbacks, at("on_train_end", shift(100)), model=Scored(), max_epochs=1, ckpt_path="last")

    with pytest.raises(Crash):
        run(at("on_train_end", crash))
    run()
    assert (load("ckpts/part-final.pt")["0.bias"][0], count_in("ckpts/last.ckpt")) == (104, 4)
