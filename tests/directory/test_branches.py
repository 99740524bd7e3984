"""Relaunches, rollbacks and the user's own files, with a Trainer: only a descendant replaces a file."""

import math
import os
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import (
    BestCheckpoint,
    IntervalCheckpoint,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from tests.kit import (
    ROOT,
    Crash,
    Model,
    batches,
    contents,
    count_in,
    crash_after,
    fit,
    load,
    names,
    our_warnings,
    trainer,
)
from tests.ranks import on_ranks


def job(scores, *callbacks, folder="ckpts", ckpt_path="last", interval=(), best=(), **options):
    savers = (
        IntervalCheckpoint(folder, **{"keep_last": 1, **dict(interval)}),
        BestCheckpoint(folder, monitor="score", mode="min", **dict(best)),
    )
    options = {"val": 2, "max_epochs": len(scores), **options}
    fit(*savers, *callbacks, model=Model([*scores, math.inf]), ckpt_path=ckpt_path, **options)
    return savers[1]


def found(folder="ckpts"):
    return sorted((each.step, each.score or 0) for each in list_checkpoints(folder))


def interval_files():
    return {name: data for name, (data, _) in contents().items() if name.startswith("epoch")}


@pytest.mark.parametrize("manifest", ["kept", "lost"])
def test_a_rollback_leaves_the_later_files_to_the_user_and_last_follows_it(manifest):
    job([5, 4, 3, 2], interval={"keep_last": None})
    later = {name: data for name, data in interval_files().items() if name != "epoch=0-step=4.ckpt"}
    job([5, 6], ckpt_path="ckpts/epoch=0-step=4.ckpt")
    if manifest == "lost":
        os.remove("ckpts/.ckpt-hooks.jsonl")
    assert latest_checkpoint("ckpts").endswith("epoch=1-step=8-v1.ckpt")
    assert count_in("ckpts/last.ckpt") == 8
    best = job([5, 6, 7, 8, 9, 9])
    assert interval_files().items() >= later.items()
    assert interval_files().keys() - later.keys() == {"epoch=5-step=24.ckpt"}
    assert (best.best_model_score, count_in(best_checkpoint("ckpts"))) == (2, 16)


def test_a_rollback_on_two_ranks_with_lightnings_defaults_and_a_way_back():
    def work(rank):
        defaults = {"logger": True, "enable_progress_bar": True, "interval": {"keep_last": 2}}
        job([5, 4, 3], **defaults)
        job([5, 4, 1], ckpt_path="ckpts/epoch=1-step=8.ckpt", max_steps=10, **defaults)
        assert count_in(latest_checkpoint("ckpts")) == 10
        torch.distributed.barrier()
        job([5, 4, 3, 3], ckpt_path="ckpts/epoch=2-step=12.ckpt", **defaults)
        return count_in(latest_checkpoint("ckpts"))

    assert on_ranks(work) == [16, 16]
    assert [step for step, score in found() if not score] == [10, 12, 16]


@pytest.mark.parametrize("name", ["last.ckpt", "epoch=1-step=8.ckpt"])
def test_to_name_the_newest_file_is_no_rollback(name):
    job([5, 4])
    job([5, 4, 3, 3], ckpt_path=f"ckpts/{name}")
    assert found() == [(12, 3), (16, 0)]


def test_an_older_file_that_is_copied_over_last_is_a_rollback():
    job([5, 4, 3], interval={"keep_last": None})
    shutil.copy("ckpts/epoch=0-step=4.ckpt", "ckpts/last.ckpt")
    job([5] * 4, ckpt_path="ckpts/last.ckpt")
    assert found() == [(8, 0), (12, 0), (12, 3), (16, 0)]


def test_a_rollback_leaves_the_later_exports():
    def run(**options):
        fit(IntervalCheckpoint("ckpts"), SubmoduleSaver("out", submodule="part", keep_last=1), max_epochs=2, **options)

    run()
    before = {name: contents("out")[name] for name in names("out")}
    run(ckpt_path="ckpts/epoch=0-step=4.ckpt")
    assert before.items() < contents("out").items()


@pytest.mark.parametrize("debug", [{"limit_val_batches": 1}, {"limit_val_batches": 0.5}, {"val": 1}])
def test_a_score_from_a_part_of_the_validation_is_ranked_apart(debug):
    def run(scores, **options):
        export = SubmoduleSaver(
            "ckpts", submodule="part", every_n_epochs=0, save_final=False, monitor="score", mode="min"
        )
        return job(scores, export, best={"filename": "best"}, **options)

    run([5, 3])
    before = {name: contents()[name] for name in ("best.ckpt", "part-best.pt")}
    with our_warnings() as messages:
        debugged = run([5, 3, 2, 1], **debug)
    assert ["ranks its own files apart" in each for each in messages] == [True, True]
    assert (debugged.best_model_score, len(debugged.best_k_models)) == (1, 1)
    assert before.items() <= contents().items()
    with pytest.warns(UserWarning, match="'best-v1.ckpt' has a better score, but from other data"):
        assert count_in(best_checkpoint("ckpts")) == 8
    assert trainer(debugged).test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 16}]
    assert run([5, 3, 2, 1, 4, 2.5]).best_model_score == 2.5
    assert count_in("ckpts/best.ckpt") == 24


def test_a_limit_that_leaves_nothing_out_and_another_world_size_keep_the_ranking():
    job([5, 3], val=batches(6), use_distributed_sampler=True)
    job([5, 3, 2], val=batches(3, size=2), limit_val_batches=3)
    on_ranks(lambda rank: job([5, 3, 2, 1], val=batches(6), use_distributed_sampler=True) and None)
    assert [score for _, score in found() if score] == [1]


def test_a_training_mean_over_fewer_batches_is_ranked_apart():
    class Mean(Model):
        def training_step(self, batch, batch_idx):
            self.log("mean", -self.count.item(), on_step=False, on_epoch=True)
            return -self.count

    for epochs, limit in (1, 1.0), (2, 1):
        saver = BestCheckpoint("ckpts", monitor="mean", mode="min")
        fit(saver, model=Mean(), max_epochs=epochs, limit_train_batches=limit, ckpt_path="last")
    assert found() == [(4, -1.5), (5, -4)]


@pytest.mark.parametrize("best_too", [False, True])
def test_files_without_optimizer_state_never_push_out_the_last_resumable_one(best_too):
    job([5, 4], interval={"keep_last": 2})
    light = {"save_optimizer": False}
    job([5, 4, 3, 2, 1] if best_too else [5, 4, 6, 6, 6], interval=light, best=light if best_too else {})
    assert count_in(latest_checkpoint("ckpts")) == 8
    job([5, 4, 6, 6, 6, 0.5])
    assert found() == [(24, 0), (24, 0.5)]


@pytest.mark.parametrize("name", ["baseline.ckpt", "epoch=4-step=20.ckpt", "best-epoch=4-step=20-score=1.0000.ckpt"])
def test_a_newer_file_of_another_run_is_the_users(name, capsys):
    job([5, 4])
    job([5, 4, 3, 2, 1], folder="other")
    shutil.copy(best_checkpoint("other") if "epoch=" not in name else f"other/{name}", f"ckpts/{name}")
    for epochs in 2, 3:
        assert [count_in(each("ckpts")) for each in (latest_checkpoint, best_checkpoint)] == [4 * epochs, 8]
        assert main(["export", "ckpts", "out.pt", "--force"]) == main(["average", "ckpts", "out.ckpt", "--force"]) == 0
        assert (load("out.pt")["count"], count_in("out.ckpt")) == (8, 2 * epochs + 4)
        job([5, 4, 6, 6][: epochs + 1])
        assert (f"{name} (no saver has put it there)" in capsys.readouterr().out) == (epochs == 2)
    assert count_in(f"ckpts/{name}") == 20


def test_a_users_file_is_chosen_with_a_warning_where_there_is_no_other():
    job([5, 4], folder="other")
    os.mkdir("ckpts")
    shutil.copy("other/last.ckpt", "ckpts/baseline.ckpt")
    with pytest.warns(UserWarning, match="baseline.ckpt, which no saver has put there"):
        job([5, 4, 3], crash_after(0))
    assert names() == ["baseline.ckpt", "best-epoch=2-step=12-score=3.0000.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]


@pytest.mark.parametrize("suffix", [".pth", ".pt"])
def test_last_goes_on_from_stock_files_with_another_suffix(suffix):
    fit(type("Stock", (ModelCheckpoint,), {"FILE_EXTENSION": suffix})("ckpts"), max_epochs=2)
    made = fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=3, ckpt_path="last")
    assert (os.path.basename(made.ckpt_path), len(names())) == (f"epoch=1-step=8{suffix}", 3)


@pytest.mark.parametrize(("suffix", "filename"), [(".tar", None), (".ckpt", "{epoch}/model")])
def test_last_says_why_it_starts_afresh_beside_other_stock_files(suffix, filename):
    fit(type("Stock", (ModelCheckpoint,), {"FILE_EXTENSION": suffix})("ckpts", filename), max_epochs=2)
    with pytest.warns(UserWarning, match=f"Starting afresh beside .*{suffix}.*pass its path"):
        fit(IntervalCheckpoint("ckpts"), max_epochs=1, ckpt_path="last")


def test_a_stock_file_without_checksums_is_not_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        fit(ModelCheckpoint("ckpts"), max_epochs=1)
        assert fit(IntervalCheckpoint("ckpts"), max_epochs=2, ckpt_path="last").ckpt_path.endswith("step=4.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert main(["verify", "ckpts"]) == 0


@pytest.mark.parametrize(("release", "last"), [("1", 10), ("0.2.0", 6)])
@pytest.mark.parametrize("launch", ["debug", "light", "rollback", "guest"])
def test_the_rule_holds_for_the_folders_of_earlier_releases(release, last, launch):
    shutil.copytree(ROOT / "tests/formats" / release / "plain", "ckpts", copy_function=shutil.copy)
    best, newest = best_checkpoint("ckpts"), latest_checkpoint("ckpts")
    light = {"save_optimizer": launch != "light"}
    savers = (
        IntervalCheckpoint("ckpts", keep_last=1, **light),
        BestCheckpoint("ckpts", monitor="score", mode="max", **light),
    )
    if launch == "guest":
        job([1], folder="other")
        shutil.copy("other/last.ckpt", "ckpts/baseline.ckpt")
    model, options = Model([99 if launch == "debug" else 0] * 5), {"limit_val_batches": 2} if launch == "debug" else {}
    model.strict_loading = False
    fit(*savers, model=model, val=3, max_epochs=5, ckpt_path=best if launch == "rollback" else "last", **options)
    assert best_checkpoint("ckpts") == best
    assert os.path.exists(newest) == (launch in ("light", "rollback"))
    assert load(latest_checkpoint("ckpts"))["global_step"] == (last if launch == "light" else 20)


def test_the_files_of_earlier_releases_are_one_line_in_their_order(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lightning_ckpt_hooks.saving.folders.choose_line", lambda *_: None)
        patch.setattr("lightning_ckpt_hooks.formats.metadata.as_line", lambda line: line)
        fit(IntervalCheckpoint("ckpts"), max_epochs=4)
        fit(IntervalCheckpoint("ckpts"), max_epochs=2, ckpt_path="ckpts/epoch=0-step=4.ckpt")
    assert count_in(latest_checkpoint("ckpts")) == 8
    for epochs in 3, 5:
        with pytest.raises(Crash):
            fit(IntervalCheckpoint("ckpts", keep_last=1), crash_after(4 * epochs), max_epochs=9, ckpt_path="last")
        assert count_in(latest_checkpoint("ckpts")) == 4 * epochs
    assert [step for step, _ in found()] == [12, 16, 20]


def test_runs_that_start_from_one_file_are_different_runs():
    job([5], folder="base")
    for folder, scores in ("ckpts", [5, 4]), ("other", [5, 3, 2]):
        job(scores, folder=folder, ckpt_path="base/last.ckpt")
    shutil.copy(best_checkpoint("other"), "ckpts")
    assert [count_in(each("ckpts")) for each in (latest_checkpoint, best_checkpoint)] == [8, 8]


def test_a_score_that_a_hook_logs_and_a_limit_on_smaller_batches_are_ranked_apart():
    class Late(Model):
        def on_train_epoch_end(self):
            self.log("late", -self.count.item())

    for epochs, limit in (1, 1.0), (2, 1):
        saver = BestCheckpoint("late", monitor="late", mode="min")
        fit(saver, model=Late(), val=2, max_epochs=epochs, limit_val_batches=limit, ckpt_path="last")
    job([5], val=batches(3, size=4), limit_val_batches=2)
    job([5, 4], val=batches(12), limit_val_batches=2)
    assert [[score for _, score in found(each) if score] for each in ("late", "ckpts")] == [[-4, -8], [5, 4]]


@pytest.mark.parametrize("release", ["1", "0.2.0"])
def test_a_limit_that_an_earlier_release_has_run_under_keeps_the_ranking(release):
    """The stored run has validated one batch."""
    shutil.copytree(ROOT / "tests/formats" / release / "plain", "ckpts", copy_function=shutil.copy)
    for epochs in 4, 5:
        savers = IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="score", mode="max")
        model = Model([0, 0, 0, 50, 60])
        model.strict_loading = False
        fit(*savers, model=model, val=3, limit_val_batches=1, max_epochs=epochs, ckpt_path="last")
    assert [score for _, score in found() if score] == [60]
