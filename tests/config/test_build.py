import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from omegaconf import OmegaConf

from lightning_ckpt_hooks import build_callbacks, describe_callbacks, list_checkpoints, register_callback
from tests.kit import Model, count_in, fit, names, trainer
from tests.ranks import on_ranks

ENTRIES = [
    {"type": "IntervalCheckpoint", "dirpath": "ckpts", "every_n_train_steps": 1000, "save_final": False},
    {"type": "EarlyStopper", "monitor": "val/écart", "mode": "max", "min_delta": 0.001, "priority": 5},
]
CLEAN = yaml.safe_dump(ENTRIES, allow_unicode=True)


def kinds(callbacks):
    return [type(each).__name__ for each in callbacks]


def settings(callbacks):
    return [(type(each), {key: value for key, value in vars(each).items() if key != "_template"}) for each in callbacks]


def steps(folder="checkpoints"):
    return [each.step for each in list_checkpoints(folder)]


@pytest.mark.parametrize(
    "config",
    [
        {"callbacks": ENTRIES},
        {"saver": ENTRIES[0], "stopper": ENTRIES[1]},
        {"framework": "pytorch", "train": {"max_epochs": 1, "hooks": ENTRIES}},
        OmegaConf.create({"n": 1000, "all": [{**ENTRIES[0], "every_n_train_steps": "${n}"}, ENTRIES[1]]}).all,
        [[ENTRIES[0]], None, {"hooks": [ENTRIES[1]]}],
    ],
)
def test_every_container_gives_the_same(config):
    assert kinds(build_callbacks(ENTRIES)) == ["EarlyStopper", "IntervalCheckpoint"]
    assert settings(build_callbacks(config)) == settings(build_callbacks(ENTRIES))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *[("c.yaml", CLEAN.encode(code)) for code in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")],
        *[("c.JSON", json.dumps(ENTRIES, indent="\t").encode(code)) for code in ("utf-8-sig", "utf-16")],
        ("c.yml", CLEAN.replace("\n", "\r\n").encode()),
        *[
            ("c.yaml", CLEAN.replace(*change).encode())
            for change in [
                ("max", "MAX"),
                ("0.001", "1e-3"),
                ("0.001", "'1e-3'"),
                ("1000", '"1000"'),
                ("1000", "1e3"),
                ("1000", "01000"),
                ("1000", "1_000"),
                ("false", "'False'"),
                ("priority: 5", "priority: '5'"),
                ("- dirpath", "-\n- dirpath"),
            ]
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(name, data):
    Path(name).write_bytes(data)
    assert (
        settings(build_callbacks(name)) == settings(build_callbacks([Path(name)])) == settings(build_callbacks(ENTRIES))
    )


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("c.yaml", CLEAN.encode("cp1252"), "Save the file as UTF-8"),
        ("c.yaml", b"# nothing\n", "empty"),
        ("c.yaml", b"- type: [", "line 1"),
        ("c.yaml", b"- type: LogReducer\n  type: LogPrinter", "'type' is given twice"),
        ("c.yaml", b"- !!python/object/apply:os.mkdir [sprung]", "python/object"),
        ("c.yaml", b"- type: os.mkdir\n  path: sprung", "Unknown type 'os.mkdir'"),
        ("c.yaml", b"- type: EarlyStopper\n  monitor: x\n  mode: max\n  min_delta: 0,001", "min_delta.*'0,001'"),
        ("c.yaml", b"- type: LogPrinter\n  every_n_train_steps:", "is empty"),
        ("c.yaml", b"#" * 200_000, "128 KiB"),
        ("c.yaml", b"[" * 50_000, "recursion depth"),
        ("c.yaml", b"&a [*a]", "deeper than 32"),
        ("c.json", b"[" * 50_000, "recursion depth"),
        ("c.json", b"[" * 40 + b"]" * 40, "deeper than 32"),
        ("c.json", b'[{"type": "LogReducer"},]', "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_file_and_the_cause(name, data, words):
    Path(name).write_bytes(data)
    with pytest.raises(ValueError, match=f"(?s){name}.*{words}"):
        build_callbacks(name)
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            ["LogReducer", {"type": "BestCheckpont"}],
            r"config\[1\]: Unknown type 'BestCheckpont'. Did you mean 'BestCheckpoint'",
        ),
        ({"hooks": [{"type": "CheckpointHook", "intervall": 1}]}, r"config.hooks\[0\]: .*Did you mean 'interval'"),
        ({"save_ckpt_after_itr": 5}, "Did you mean 'save_ckpt_after_iter'"),
        ({"save_ckpt_after_iter": True}, "config.save_ckpt_after_iter: .*whole number"),
        ({"save_ckpt_after_run": 5}, "true or false"),
        ([{"type": "BestCheckpoint", "monitor": "x"}], "needs the argument 'mode'"),
        ([{"type": "LogReducer", "priority": -1}], "priority"),
        ([{"type": "log_show", "position": "before_run"}], "position"),
        ([{"type": "EvalCallBack", "eval_function": "os.getcwd", "eval_param_dict": {}}], "callable"),
        ([5], "expected an entry"),
    ],
)
def test_errors_give_the_place_and_the_nearest_name(config, words):
    with pytest.raises(ValueError, match=words):
        build_callbacks(config)


def test_priority_is_stable_and_users_classes_register():
    @register_callback("Named")
    class Named(Callback):
        def __init__(self, name, rate: float = 0.0):
            self.name, self.rate = name, rate

    entries = [
        {"type": "Named", "name": name, "priority": p, "rate": "1e-3"}
        for name, p in zip("abcde", [101, None, 0, 100, 0], strict=True)
    ]
    assert [(each.name, each.rate) for each in build_callbacks(entries)] == [(name, 0.001) for name in "cebda"]
    with pytest.raises(ValueError, match="already registered"):
        register_callback("LogReducer")(Named)
    with pytest.raises(TypeError, match="Callback"):
        register_callback("Other")(dict)


def test_merging_adds_entries_and_replaces_keys():
    base, own = (
        {"log_show_after_iter": 5, "log_reduce_after_iter": True},
        {"log_show_after_iter": False, "ExactResume": None},
    )
    assert kinds(build_callbacks(base, own, ["SamplerEpochSetter"])) == [
        "LogReducer",
        "ExactResume",
        "SamplerEpochSetter",
    ]
    assert kinds(build_callbacks([base, own])) == ["LogReducer", "ExactResume"]


def test_items_of_a_list_never_replace_each_other():
    Path("c.yaml").write_text("- a: {type: LogPrinter}\n- a: {type: LogPrinter}")
    assert kinds(build_callbacks("c.yaml")) == kinds(build_callbacks([{"LogPrinter": {}}] * 2)) == ["LogPrinter"] * 2
    assert build_callbacks([{"type": "load_ckpt", "ext_args": {"load_path": None}}]) == []


def test_describe_follows_lightnings_order():
    hook = {"type": "FunctionHook", "fn": print, "position": "after_run"}
    callbacks = build_callbacks(["IntervalCheckpoint", hook, EarlyStopping("x"), "LogReducer"])
    lines = describe_callbacks(callbacks).splitlines()
    assert [line.split()[1] for line in lines] == kinds(trainer(*callbacks).callbacks)
    assert lines[0].endswith("after_run")
    assert "on_validation_end" in lines[1]


LONG = {"name": "s", "type": "save_ckpt", "position": "after_iter", "priority": 20, "ext_args": {"freq": 5}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"save_ckpt_after_iter": 5, "save_ckpt_after_run": True, "load_ckpt_before_run": ""}, [5, 10, 12]),
        ({"save_ckpt_after_iter": 6, "save_ckpt_after_run": True}, [6, 12]),
        ({"save_ckpt_after_iter": 5, "save_ckpt_after_run": False}, [5, 10]),
        ({"save_ckpt_after_run": True}, [12]),
        ({"a": LONG, "b": {**LONG, "position": "after_run", "ext_args": {}}}, [5, 10, 12]),
        ([{"type": "CheckpointHook", "interval": 5, "by_epoch": False}], [5, 10, 12]),
        ([{"type": "CheckpointHook"}], [12]),
        ([{"type": "CheckpointHook", "interval": 2, "save_last": False}], [8]),
        ([{"type": "ModelCheckpoint", "prefix": "net", "keep_checkpoint_max": 2}], [8, 12]),
        ([{"type": "ModelCheckpointCallback", "filepath": "checkpoints", "every_n_iteration": 5}], [5, 10]),
        ([{"type": "ModelCheckpointCallback", "filepath": "checkpoints"}], []),
        ([{"type": "BestCkptSaverHook", "metric_key": "score"}], [8]),
        ([{"type": "BestCkptSaverHook", "metric_key": "score", "rule": "min", "by_epoch": False}], [12]),
    ],
)
def test_foreign_savers(config, expected):
    fit(*build_callbacks(config), model=Model([2, 3, 1]), max_steps=12)
    assert steps() == expected


def test_mindspore_evaluation_replaces_on_a_tie():
    entry = {
        "type": "EvalCallBack",
        "eval_function": next,
        "eval_param_dict": iter([0.5, 0.5, 0.1]),
        "eval_start_epoch": 2,
    }
    fit(*pickle.loads(pickle.dumps(build_callbacks([entry]))), max_epochs=4)
    assert (names("."), count_in("best.ckpt")) == (["best.ckpt"], 12)


@pytest.mark.parametrize(("content", "step"), [({"last_iter": 7}, 11), ({}, 4)])
def test_di_engine_on_two_ranks(content, step, capfd):
    torch.save({"model": Model().state_dict(), **content}, "start.pth.tar")
    config = {"load_ckpt_before_run": "start.pth.tar", "log_show_after_iter": 4, "log_reduce_after_iter": True}
    assert kinds(build_callbacks(config)) == ["LogReducer", "CheckpointLoader", "LogPrinter"]
    assert on_ranks(lambda rank: fit(*build_callbacks(config), max_epochs=1).global_step) == [step] * 2
    assert capfd.readouterr().out.count("s/step") == 1


def test_egg_towhee_and_mindspore_monitors(capsys):
    class Game(Model):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"acc": [0.5, 0.25][self.current_epoch], "loss": 2.0})

    model = Game()
    model.vision_module = torch.nn.ModuleDict({"encoder": torch.nn.Linear(1, 1)})
    config = [
        "BestStatsTracker",
        "VisionModelSaver",
        "DistributedSamplerEpochSetter",
        "ProgressBarCallBack",
        "TimeMonitor",
    ]
    config += [
        {"type": "EarlyStoppingCallback", "monitor": "acc"},
        {"type": "TensorBoardCallBack", "log_dir": "tb", "comment": "x"},
    ]
    assert fit(*build_callbacks([*config, "LossMonitor"]), model=model, val=1, max_epochs=9).global_step == 8
    out = capsys.readouterr().out
    assert json.loads(out.splitlines()[-1])["best"] == {"epoch": 0, "step": 4, "acc": 0.5, "loss": 2}
    assert (out.count("end of epoch"), out.count("s/step")) == (2, 8)
    assert "vision_module.encoder-final.pt" in names("checkpoints")
    assert len(names("tb")) == 1
    fit(*build_callbacks(["PrintCallBack"]), train=33, max_epochs=1)
    assert capsys.readouterr().out.count("s/step") == 2
