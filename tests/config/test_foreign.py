"""Configs in the shapes that ModelScope's and Towhee's repositories have."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from omegaconf import OmegaConf

from lightning_ckpt_hooks import build_callbacks, list_checkpoints, register_callback
from lightning_ckpt_hooks.config import build
from tests.config.test_build import kinds
from tests.kit import Model, count_in, fit, our_warnings
from tests.ranks import on_ranks

BEST = {"type": "BestCkptSaverHook", "metric_key": "score"}


def built(*configs):
    with our_warnings() as notes:
        callbacks = build_callbacks(*configs)
    return callbacks, notes


def saved_steps(folder="checkpoints"):
    return [each.step for each in list_checkpoints(folder)]


def test_the_usual_list_trains_and_gives_one_note():
    callbacks, (note,) = built(
        [
            {"type": "CheckpointHook", "interval": 1},
            {"type": "TextLoggerHook", "interval": 1, "by_epoch": False, "rounding_digits": 5},
            {"type": "IterTimerHook"},
            {"type": "EvaluationHook", "by_epoch": False, "interval": 50},
            {"type": "TorchAMPOptimizerHook", "cumulative_iters": 1, "grad_clip": {"max_norm": 1.0}},
            {"type": "TensorboardHook", "interval": 2, "out_dir": "tb"},
            {},
        ]
    )
    assert kinds(callbacks) == ["IntervalCheckpoint", "LogPrinter", "TensorBoardStats"]
    assert "val_check_interval=50" in note
    assert "precision=" in note
    fit(*callbacks, model=Model([1, 2]))
    assert saved_steps() == [4, 8]
    assert os.listdir("tb")


@pytest.mark.parametrize(
    ("hook", "steps"),
    [
        ({"type": "CheckpointHook", "interval": 1, "max_checkpoint_num": 2}, [12, 16]),
        ({"type": "CheckpointHook", "interval": 7, "save_strategy": "by_step", "hub_token": None}, [7, 14, 16]),
        ({"type": "CheckpointHook", "interval": 1, "save_strategy": "no"}, []),
        ({"type": "CheckpointHook", "interval": 1, "save_strategy": False}, []),
        ({**BEST, "interval": 100}, [8]),
        ({**BEST, "interval": 100, "by_epoch": False}, [8]),
        ({**BEST, "max_checkpoint_num": 2}, [8, 12]),
        ({**BEST, "save_best": False, "metric_key": None}, []),
    ],
)
def test_the_savers_arguments(hook, steps):
    fit(*build_callbacks([{**hook, "output_dir": "out"}]), model=Model([1, 9, 5, 2]))
    assert saved_steps("out") == steps


def test_restore_best_on_two_ranks_and_after_a_relaunch():
    def work(rank):
        config = [{**BEST, "restore_best": True}, {"type": "CheckpointHook"}]
        runs = (
            fit(*build_callbacks(config), model=Model([1, 9, 5, 0]), max_epochs=3, ckpt_path="last") for _ in range(2)
        )
        return [each.lightning_module.count.item() for each in runs]

    assert on_ranks(work) == [[8, 8]] * 2
    assert [count_in(each) for each in list_checkpoints("checkpoints")] == [8, 12]


def test_early_stop_and_load_hooks():
    torch.save({**Model().state_dict(), "count": torch.tensor(50.0), "extra": torch.ones(1)}, "epoch_1.pth")
    stop = {"type": "EarlyStopHook", "metric_key": "score", "patience": 2}
    callbacks, (note,) = built([stop, {"type": "LoadCheckpointHook", "checkpoint_file": "epoch_1.pth"}])
    assert "only the weights" in note
    assert fit(*callbacks, model=Model([5, 4, 3, 9, 9])).lightning_module.count == 62


def test_named_priorities():
    hooks = [
        {**BEST, "priority": "LOW"},
        {"type": "LogReducer", "priority": 60},
        {"type": "LogPrinter", "priority": "high"},
    ]
    assert kinds(build_callbacks(hooks)) == ["LogPrinter", "LogReducer", "BestCheckpoint"]


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_the_sections_of_a_whole_configuration(wrap):
    train = {
        "work_dir": "work",
        "optimizer": {"type": "SGD"},
        "lr_scheduler_hook": {"type": "PlateauLrSchedulerHook", "metric_key": "score"},
        "checkpoint": {"period": {"interval": 2}, "best": {"metric_key": "score"}},
        "logging": {"interval": 1},
        "hooks": [{"type": "CheckpointHook", "interval": 1, "save_last": False}, {"type": "IterTimerHook"}],
    }
    callbacks, (note,) = built(wrap({"task": "a", "train": train, "evaluation": {"period": {"interval": 3}}}))
    assert kinds(callbacks) == ["IntervalCheckpoint", "BestCheckpoint", "LogPrinter"]
    for words in "default_root_dir='work'", "check_val_every_n_epoch=3", "configure_optimizers":
        assert words in note
    fit(*callbacks, model=Model([9, 1, 1]))
    assert saved_steps() == [4, 8]


def test_a_hook_without_a_counterpart_can_be_registered_and_one_with_a_counterpart_cannot(monkeypatch):
    monkeypatch.setattr(build, "_types", dict(build._types))
    register_callback("SparsityHook")(type("Mine", (Callback,), {}))
    assert kinds(build_callbacks(["SparsityHook"])) == ["Mine"]
    with pytest.raises(ValueError, match="'TextLoggerHook' is already registered"):
        register_callback("TextLoggerHook")(type("Mine", (Callback,), {}))


TOWHEE = """
callback:
  early_stopping: {mode: max, monitor: score, patience: 1}
  model_checkpoint: {every_n_epoch: 1}
  tensorboard: {comment: '', log_dir: null}
device: {n_gpu: -1}
learning: {optimizer: {name_: AdamW}}
logging: {print_steps: 2}
metrics: {metric: Accuracy}
train: {epoch_num: 2, output_dir: ./out}
"""


def test_a_whole_towhee_file():
    Path("t.yaml").write_text(TOWHEE)
    callbacks = build_callbacks("t.yaml")
    assert kinds(callbacks) == ["LogPrinter", "EarlyStopper", "IntervalCheckpoint", "TensorBoardStats"]
    fit(*callbacks, model=Model([2, 1, 9]), logger=True)
    assert saved_steps("out") == [4, 8]
    off = {"callback": {"early_stopping": "no", "tensorboard": None}}
    assert kinds(build_callbacks("t.yaml", off)) == ["LogPrinter", "IntervalCheckpoint"]


def test_towhees_epoch_count_and_older_layout():
    callbacks, (note,) = built(
        [{"type": each, "total_epoch_num": 3} for each in ("PrintCallBack", "ProgressBarCallBack")]
    )
    assert (kinds(callbacks), note.count("max_epochs=3")) == (["LogPrinter"], 1)
    callbacks, (note,) = built({"train": {"args": {}}, "callback": {"args": {"call_back_list": "None"}}})
    assert (callbacks, "older layout" in note) == ([], True)


SAVER, HUGE = "- type: IntervalCheckpoint\n  ", "9" * 400


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- type: SparsityHook", "has no counterpart"),
        ("- {type: CheckpointHook, push_to_hub: true}", "has no counterpart"),
        ("- {type: LogPrinter, priority: URGENT}", "VERY_HIGH"),
        ("train: {checkpoint: {periodic: {}}}", "'period' and 'best'"),
        ("train: {checkpoint: {period: 3}}", "must be a dict"),
        ("train: {checkpoint: {best: {rule: max}}}", r"train\.checkpoint\.best: .*metric_key"),
        ("callback: {early_stoping: {}}", "Did you mean 'early_stopping'"),
        ("callback: {tensorboard: 3}", "expected a dict"),
        *[
            (f"{SAVER}keep_last: !!{tag} x", "Cannot read")
            for tag in ("bool", "timestamp", "map", "set", "int", "omap")
        ],
        (f"{SAVER}keep_last: !!int [1]", "Cannot read"),
        *[(f"{SAVER}stop_after: {time}", "finite") for time in (HUGE, f"'{HUGE}'", f"{HUGE}h", f"1:1:{HUGE}")],
        (f"{SAVER}priority: {HUGE}", "finite"),
        (f"{SAVER}priority: {HUGE * 250}x", "priority"),
        (SAVER + "filename: '{step:0999999999d}'", "wider"),
        (SAVER + "filename: '{loss:.999999999f}'", "wider"),
        (SAVER + "filename: '{loss:x}'", "not a valid template"),
        (SAVER + 'dirpath: "a\\0"', "null character"),
    ],
    ids=lambda each: each[:60],
)
def test_a_bad_config_is_a_value_error(text, words):
    Path("c.yaml").write_text(text)
    with pytest.raises(ValueError, match=words):
        build_callbacks("c.yaml")


def test_a_missing_omegaconf_value():
    with pytest.raises(ValueError, match="dirpath"):
        build_callbacks(OmegaConf.create([{"type": "IntervalCheckpoint", "dirpath": "???"}]))


@pytest.mark.parametrize("name", ["WandbLoggingHook", "EMAHook", "ProfilerHook", "Visualizer"])
def test_no_hint_is_given_from_afar(name):
    with pytest.raises(ValueError, match="Unknown type") as caught:
        build_callbacks([name])
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize("rest", [{"train": {"work_dir": "a"}}, {"train": {"epoch_num": 2}, "callback": None}])
def test_our_own_entries_may_stand_in_a_foreign_file(rest):
    assert kinds(built({**rest, "callbacks": ["LogReducer"]})[0]) == ["LogReducer"]


@pytest.mark.parametrize(
    "entry",
    [
        {"callback": {"early_stopping": {"monitor": "val_loss", "patience": 2}}},
        [{"type": "EarlyStoppingCallback", "monitor": "val_loss", "patience": 2}],
        [{"type": "EarlyStopHook", "metric_key": "val_loss", "patience": 2}],
    ],
)
def test_a_falling_loss_is_not_stopped_where_the_config_names_no_direction(entry):
    assert fit(*build_callbacks(entry), model=Model([6, 5, 4, 3, 2, 1], "val_loss")).current_epoch == 6


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("acc", "max"),
        ("eval_epoch_metric", "max"),
        ("glossary_hits", "max"),
        ("valLoss", "min"),
        ("dev/WER", "min"),
        ("val_L1", "min"),
    ],
)
def test_the_direction_that_a_name_gives(name, mode):
    hooks = [
        {"type": "BestCkptSaverHook", "metric_key": name},
        {"type": "EvalCallBack", "eval_function": len, "eval_param_dict": {}, "metrics_name": name},
    ]
    assert [each.mode for each in build_callbacks(hooks) if hasattr(each, "mode")] == [mode] * 2


def test_a_name_that_points_both_ways_needs_a_direction():
    with pytest.raises(ValueError, match=r"'neg_loss' does not tell.*`rule`"):
        build_callbacks([{"type": "BestCkptSaverHook", "metric_key": "neg_loss"}])
    assert build_callbacks([{"type": "BestCkptSaverHook", "metric_key": "loss", "rule": "max"}])[0].mode == "max"
