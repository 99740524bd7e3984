import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, latest_checkpoint
from lightning_ckpt_hooks.cli import main
from tests.directory.test_folder import Trap
from tests.kit import Model, at, count_in, fit, flip_bit, load, truncate
from tests.ranks import HANG_SECONDS


@pytest.fixture
def ckpts():
    fit(
        IntervalCheckpoint("ckpts"),
        BestCheckpoint("ckpts", monitor="score", mode="max", save_top_k=2),
        model=Model([5, 1, 9, 2]),
    )


def test_ls(ckpts, capsys):
    capsys.readouterr()
    assert main(["ls", "ckpts"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["FILE", "EPOCH", "STEP", "SCORE", "SIZE", "AGE"]
    assert [line.split()[:4] for line in lines if line.endswith(("best", "latest"))] == [
        ["best-epoch=2-step=12-score=9.0000.ckpt", "2", "12", "9"],
        ["epoch=3-step=16.ckpt", "3", "16", "-"],
    ]
    assert main(["ls", "ckpts", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["epoch"], row["step"]) for row in rows] == [(0, 4), (0, 4), (1, 8), (2, 12), (2, 12), (3, 16)]
    assert all(row["size"] == os.path.getsize(row["path"]) and 0 <= row["age_seconds"] < 600 for row in rows)


def test_ls_and_verify_do_not_import_torch(ckpts):
    code = "import sys; sys.modules['torch'] = None; from lightning_ckpt_hooks.cli import main; "
    code += "sys.exit(main(['ls', 'ckpts']) + main(['verify', 'ckpts']))"
    assert "7 intact, 0 damaged" in subprocess.check_output(
        [sys.executable, "-c", code], text=True, timeout=HANG_SECONDS
    )


@pytest.mark.parametrize("saver", [IntervalCheckpoint, lambda folder: ModelCheckpoint(folder, save_top_k=-1)])
def test_verify_names_each_damaged_file(saver, capsys):
    fit(saver("ckpts"), model=Model(ballast=50_000), max_epochs=3)
    assert main(["verify", "ckpts"]) == 0
    flip_bit("ckpts/epoch=0-step=4.ckpt")
    truncate("ckpts/epoch=1-step=8.ckpt")
    capsys.readouterr()
    assert main(["verify", "ckpts"]) == 1
    out, bar = capsys.readouterr()
    assert sorted(os.path.basename(line.split(":")[0]) for line in out.splitlines()[:-1]) == [
        "epoch=0-step=4.ckpt",
        "epoch=1-step=8.ckpt",
    ]
    assert "%|" in bar
    assert [main(["verify", f"ckpts/epoch={n}-step={4 * n + 4}.ckpt"]) for n in range(3)] == [1, 1, 0]


def test_export(ckpts):
    for arguments, step in (["ckpts"], 12), (["ckpts", "--latest"], 16), (["ckpts/epoch=1-step=8.ckpt"], 8):
        assert main(["export", *arguments, "out.pt", "--force"]) == 0
        assert load("out.pt")["count"] == step
    assert main(["export", "ckpts", "out.safetensors", "--submodule", "part"]) == 0
    assert sorted(safetensors.torch.load_file("out.safetensors")) == ["0.bias", "0.weight"]


@pytest.mark.parametrize(("which", "mean"), [([], 10), (["--top", "2"], 8), (["--last", "3"], 12)])
def test_average(ckpts, which, mean):
    for _ in range(2):
        assert main(["average", "ckpts", "ckpts/mean.ckpt", *which, "--force"]) == 0
        assert Model.load_from_checkpoint("ckpts/mean.ckpt").count == mean
    assert count_in(latest_checkpoint("ckpts")) == 16


def test_average_sums_widely_takes_integers_from_the_newest_and_holds_one_input(monkeypatch):
    model = Model()
    model.register_buffer("half_precision", torch.tensor(60000.0, dtype=torch.float16))
    model.register_buffer("seen", torch.tensor(0))
    fit(
        ModelCheckpoint("ckpts", save_top_k=-1),
        at("on_train_batch_end", lambda t: model.seen.add_(1)),
        model=model,
        max_epochs=3,
    )
    inputs, original = [], torch.load

    def one_at_a_time(*args, **kwargs):
        assert [each() for each in inputs] == [None] * len(inputs)
        content = original(*args, **kwargs)
        inputs.append(weakref.ref(content["state_dict"]["count"]))
        return content

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", one_at_a_time)
        assert main(["average", "ckpts", "mean.ckpt"]) == 0
    weights = load("mean.ckpt")["state_dict"]
    assert (len(inputs), weights["half_precision"], weights["half_precision"].dtype, weights["seen"]) == (
        3,
        60000,
        torch.float16,
        12,
    )


@pytest.mark.parametrize("command", [["export", "ckpts", "out.pt"], ["average", "ckpts", "out.ckpt"]])
def test_nothing_is_unpickled_or_overwritten_without_a_flag(command, capsys):
    os.mkdir("ckpts")
    torch.save({"global_step": 1, "epoch": 0, "state_dict": {"w": torch.ones(1), "trap": Trap()}}, "ckpts/m.ckpt")
    assert main(command) == 1
    assert "--unsafe-unpickle" in capsys.readouterr().err
    Path(command[2]).write_text("mine")
    assert main([*command, "--unsafe-unpickle"]) == 2
    assert (Path(command[2]).read_text(), os.path.exists("sprung")) == ("mine", False)
    assert main([*command, "--unsafe-unpickle", "--force"]) == 0
    assert os.path.exists("sprung")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["ls", "nowhere"], "no file or folder nowhere"),
        (["ls", "ckpts/last.ckpt"], "takes a folder"),
        (["verify", "nowhere.ckpt"], "nowhere.ckpt"),
        (["export", "ckpts", "out.bin"], ".safetensors"),
        (["export", "ckpts", "out.pt", "--submodule", "prat"], "Did you mean 'part'"),
        (["export", "ckpts", "out.pt", "--monitor", "scor"], "Did you mean 'score'"),
        (["average", "ckpts", "out.ckpt", "--top", "3"], "3 of the 2 scored"),
        (["average", "ckpts", "out.ckpt", "--last", "0"], "0 of the 4"),
    ],
)
def test_bad_input_exits_with_2(ckpts, command, words, capsys):
    assert main(command) == 2
    assert words in capsys.readouterr().err
    assert os.listdir() == ["ckpts"]


@pytest.mark.parametrize("command", [[], ["ls"], ["verify"], ["export"], ["average"]])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert "Exit codes" in capsys.readouterr().out
