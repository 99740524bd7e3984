"""Weights that have turned non-finite push no good file out."""

import json
import math
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import MinMetric

from lightning_ckpt_hooks import (
    BestCheckpoint,
    EarlyStopper,
    IntervalCheckpoint,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.saving.divergence_check import DivergenceCheck
from tests.kit import Crash, Model, at, count_in, crash_after, fit, load, names, our_warnings
from tests.ranks import on_ranks
from tests.saving.test_delegation import OwnFormat


def spoil(step=6, value=math.nan):
    def action(trainer):
        trainer.lightning_module.count.data.fill_(value)
        trainer.lightning_module.part[0].bias.data.fill_(value)

    return at("on_train_batch_end", action, step)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("background", [True, False])
def test_the_newest_good_file_stays_and_is_the_latest(background, value):
    saver = IntervalCheckpoint("ckpts", keep_last=1, background=background)
    with our_warnings() as messages:
        fit(saver, spoil(value=value), max_epochs=4)
    assert names() == ["epoch=0-step=4.ckpt", "epoch=3-step=16.ckpt", "last.ckpt"]
    assert ["'count' is not finite at step 8" in each for each in messages] == [True]
    with our_warnings() as messages:
        assert [count_in(each) for each in (latest_checkpoint("ckpts"), "ckpts/last.ckpt", saver.best_model_path)] == [
            4
        ] * 3
        assert (
            fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=4, ckpt_path="last").lightning_module.count == 16
        )
    assert ["step=16.ckpt', which had diverged" in each for each in messages] == [True, True]
    assert (names(), count_in("ckpts/last.ckpt")) == (["epoch=3-step=16.ckpt", "last.ckpt"], 16)


def test_it_wins_no_ranking_on_two_ranks_with_lightnings_defaults():
    def work(rank):
        best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best")
        exports = SubmoduleSaver("ckpts", submodule="part", monitor="score", mode="max", keep_last=1)
        savers = best, exports, IntervalCheckpoint("ckpts", filename="now", keep_last=1)
        fit(*savers, spoil(), model=Model([1, 2, 3]), logger=True, enable_progress_bar=True)
        return count_in(best.best_model_path), best.best_model_score.item()

    assert on_ranks(work) == [(4, 1)] * 2
    assert [count_in(each) for each in (best_checkpoint("ckpts"), "ckpts/now.ckpt")] == [4, 4]
    assert [each for each in names() if each.startswith("now")] == ["now-v1.ckpt", "now.ckpt"]
    assert all(load(f"ckpts/part-{name}.pt")["0.bias"].isfinite().all() for name in ("best", "epoch=0"))


def test_the_commands_show_the_mark_without_the_manifest(capsys, tmp_path):
    fit(IntervalCheckpoint("ckpts"), spoil(), max_epochs=2)
    (tmp_path / "ckpts/.ckpt-hooks.jsonl").unlink()
    assert main(["ls", "ckpts", "--json"]) == 0
    assert [(row["latest"], row["diverged"]) for row in json.loads(capsys.readouterr().out)] == [(1, 0), (0, 1)]
    assert [main([command, "ckpts"]) for command in ("ls", "verify")] == [0, 0]
    output = capsys.readouterr().out
    assert (" diverged\n" in output, "step=8.ckpt: 'count' is not finite" in output) == (True, True)
    assert [main(["export", "ckpts", "out.pt"]), main(["average", "ckpts", "out.ckpt"])] == [0, 0]
    assert (load("out.pt")["count"], count_in("out.ckpt")) == (4, 4)


def test_files_of_a_stock_saver_and_of_a_plugin_are_marked_too():
    def run(folder, *callbacks, **options):
        savers = IntervalCheckpoint(folder, keep_last=1), ModelCheckpoint(f"{folder}-stock", save_last=True)
        return fit(*savers[: 1 if options else 2], *callbacks, max_epochs=3, ckpt_path="last", **options)

    for folder, options in ("a", {}), ("b", {"plugins": [OwnFormat()]}):
        run(folder, spoil(), **options)
        assert run(folder, **options).lightning_module.count == 12


def test_infinities_on_purpose_are_no_divergence_and_the_writer_looks(monkeypatch):
    model, threads, look = Model(), set(), DivergenceCheck.first_in
    model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
    model.register_buffer("later", torch.zeros(1))
    model.logits = nn.Parameter(torch.tensor([-math.inf, 0]))
    model.huge = nn.Parameter(torch.full((9,), 6e4, dtype=torch.float16))
    model.lowest = MinMetric()
    model.lowest.persistent(True)
    monkeypatch.setattr(
        DivergenceCheck, "first_in", lambda *a: threads.add(threading.current_thread().name) or look(*a)
    )
    masks = at("on_train_batch_end", lambda trainer: model.later.fill_(math.inf))
    with our_warnings() as messages:
        fit(IntervalCheckpoint("ckpts", keep_last=1), masks, model=model, max_epochs=3)
    assert (names(), messages, threads) == (["epoch=2-step=12.ckpt", "last.ckpt"], [], {"ckpt-hooks-writer"})


@pytest.mark.parametrize(("check_finite", "steps"), [(True, 8), (False, 16)])
def test_the_stopper_stops_at_a_value_that_is_not_finite(check_finite, steps):
    for _ in range(2):
        stopper = EarlyStopper(monitor="score", mode="max", check_finite=check_finite)
        made = fit(
            stopper,
            IntervalCheckpoint("ckpts"),
            model=Model([1, math.nan, 2, 3]),
            ckpt_path="last",
            num_sanity_val_steps=0,
        )
        assert made.global_step == steps


def test_a_stop_at_such_a_value_waits_for_min_epochs():
    stopper = EarlyStopper(monitor="score", mode="max", check_finite=True)
    assert fit(stopper, model=Model([1, math.inf, 3, 4]), min_epochs=3).global_step == 12


def test_a_run_from_a_diverged_file_still_keeps_the_good_one():
    fit(IntervalCheckpoint("ckpts", keep_last=1), spoil(value=math.inf), max_epochs=2)
    fit(IntervalCheckpoint("ckpts", keep_last=1), max_epochs=4, ckpt_path="ckpts/epoch=1-step=8.ckpt")
    assert names() == ["epoch=0-step=4.ckpt", "epoch=3-step=16.ckpt", "last.ckpt"]


@pytest.mark.parametrize("kind", ["buffer", "late buffer", "frozen parameter"])
def test_a_statistic_that_is_nan_is_no_divergence(kind):
    def run(epochs):
        model = Model([1, 2, 3])
        if kind == "frozen parameter":
            model.part.recall = nn.Parameter(torch.zeros(2), requires_grad=False)
        else:
            model.part.register_buffer("recall", None if kind == "late buffer" and epochs == 2 else torch.zeros(2))
        divide = at("on_train_batch_end", lambda _: model.part._buffers.update(recall=torch.zeros(2) / 0))
        if kind == "frozen parameter":
            divide = at("on_train_batch_end", lambda _: model.part.recall.data.div_(0))
        scored = {"monitor": "score", "mode": "max"}
        export = SubmoduleSaver("ckpts", submodule="part", every_n_epochs=0, save_final=False, **scored)
        savers = IntervalCheckpoint("ckpts", keep_last=1), BestCheckpoint("ckpts", filename="best", **scored), export
        return fit(*savers, divide, model=model, max_epochs=epochs, ckpt_path="last")

    with our_warnings() as messages:
        run(2)
        assert run(3).ckpt_path.endswith("step=8.ckpt")
    assert (names(), messages) == (["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt", "part-best.pt"], [])
    assert load("ckpts/part-best.pt")["recall"].isnan().all()


@pytest.mark.parametrize("where", ["momentum_buffer", "running_var"])
def test_nan_in_the_optimizers_state_or_a_norms_statistics_is_divergence(where):
    def action(trainer):
        state = {**trainer.optimizers[0].state[model.idle], "running_var": model.norm.running_var}
        state[where].fill_(math.nan)

    model = Model()
    model.norm, model.idle = nn.BatchNorm1d(2), nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([model.count, model.idle], lr=1.0)
    optimizer.state[model.idle]["momentum_buffer"] = torch.zeros(2)
    model.configure_optimizers = lambda: optimizer
    with pytest.warns(UserWarning, match=f"{where}' is not finite at step 8"):
        fit(IntervalCheckpoint("ckpts", keep_last=1), at("on_train_batch_end", action, 6), model=model, max_epochs=3)
    assert (names()[0], count_in("ckpts/last.ckpt")) == ("epoch=0-step=4.ckpt", 4)


def test_a_fresh_start_beside_diverged_files_deletes_none_that_has_come_further():
    with pytest.raises(Crash):
        fit(IntervalCheckpoint("ckpts", keep_last=1), spoil(step=1), crash_after(13), max_epochs=4)
    fit(IntervalCheckpoint("ckpts", keep_last=1), spoil(step=1), max_epochs=2, ckpt_path="last")
    assert names() == ["epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt"]
