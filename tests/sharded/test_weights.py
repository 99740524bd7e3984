"""Whole tensors out of a sharded model or folder, and into a sharded model."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as L
import pytest
import safetensors.torch
import torch

from lightning_ckpt_hooks import BestCheckpoint, CheckpointLoader, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.saving.sharded import exports
from tests.kit import ROOT, SAFE_FOR_LEGACY, at, load, names, trainer
from tests.ranks import HANG_SECONDS, launch, on_ranks
from tests.sharded.kit import BOTH, FSDP1, Net, as_lists, data, train, weights_in, whole


def under(weights, prefix):
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


@pytest.mark.parametrize(
    ("kind", "as_folder"),
    [("fsdp2", True), ("fsdp2", False), ("tp", True), pytest.param("fsdp", True, marks=FSDP1.marks)],
)
def test_exports_hold_whole_tensors_and_gather_no_others(kind, as_folder):
    def work(rank):
        sizes, gather, by_epoch = [], exports.gathered, []
        exports.gathered = lambda value: sizes.append(list(value.shape)) or gather(value)
        savers = [
            SubmoduleSaver("ckpts", submodule="body", every_n_epochs=0, monitor="score", mode="max"),
            SubmoduleSaver("ckpts", submodule="body.2", every_n_epochs=0, format="safetensors"),
            IntervalCheckpoint("whole", every_n_epochs=2),
        ]
        note = at("on_train_epoch_end", lambda t: by_epoch.append(whole(t, optimizer=False)["weights"]))
        train(kind, *savers, note, as_folder=as_folder)
        return by_epoch, sizes

    by_epoch, sizes = on_ranks(work)[0]
    assert names() == ["body-best.pt", "body-final.pt", "body.2-final.safetensors"]
    Net().body.load_state_dict(load("ckpts/body-best.pt"))
    assert as_lists(load("ckpts/body-best.pt")) == under(by_epoch[1], "body.")
    assert as_lists(load("ckpts/body-final.pt")) == under(by_epoch[2], "body.")
    assert as_lists(safetensors.torch.load_file("ckpts/body.2-final.safetensors")) == under(by_epoch[2], "body.2.")
    assert set(map(tuple, sizes)) == {(6, 3), (6,), (5, 6), (5,)}


def test_a_slim_export_loads_into_the_model_as_it_is_built():
    def model():
        made = Net()
        made.body[0].requires_grad_(False)
        return made

    def work(rank):
        end = whole(train("fsdp2", SubmoduleSaver("ckpts", submodule="body", save_frozen=False), model=model()))
        start = loaded("fsdp2", CheckpointLoader("ckpts/body-final.pt", submodule="body"), model())
        return under(start, "body.") == under(end["weights"], "body.")

    assert on_ranks(work) == [True, True]
    assert list(load("ckpts/body-final.pt")) == ["2.weight", "2.bias"]


def loaded(kind, loader, model=None):
    found = []
    note = at("on_train_start", lambda t: found.append(whole(t, optimizer=False)["weights"]))
    train(kind, loader, note, model=model, max_steps=1)
    return found[0]


@pytest.mark.parametrize("kind", [*BOTH, "tp"])
def test_the_loader_fills_shards_from_each_kind_of_source(kind):
    other, own = Net(seed=5).state_dict(), as_lists(Net().state_dict())
    torch.save({"state_dict": other}, "whole.ckpt")
    torch.save(other, "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(under(other, "body."), "body.safetensors")
    torch.save(Net(seed=5, width=8).state_dict(), "wider.pt")
    on_ranks(lambda rank: train("fsdp2", IntervalCheckpoint("ckpts"), max_epochs=1) and None, size=3)
    other, trained = as_lists(other), weights_in("ckpts/last.ckpt")

    def work(rank):
        old = CheckpointLoader("old.pt", weights_only=SAFE_FOR_LEGACY)
        assert loaded(kind, CheckpointLoader("whole.ckpt")) == loaded(kind, old) == other
        part = loaded(kind, CheckpointLoader("body.safetensors", submodule="body"))
        assert part == {key: (other if "body" in key else own)[key] for key in own}
        assert loaded(kind, CheckpointLoader("ckpts/last.ckpt")) == trained
        part = loaded(kind, CheckpointLoader("ckpts/last.ckpt", submodule="head"))
        assert part == {key: (trained if "head" in key else own)[key] for key in own}
        with pytest.raises(ValueError, match=r"Other shapes: 'body.0.weight: \[8, 3\] for \[6, 3\]"):
            loaded(kind, CheckpointLoader("wider.pt"))

    on_ranks(work)


@pytest.fixture(scope="module", params=BOTH)
def made(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")

    def work(rank):
        os.chdir(folder)
        best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best")
        train(request.param, IntervalCheckpoint("ckpts"), best, L.callbacks.ModelCheckpoint("stock", save_top_k=-1))

    on_ranks(work)
    return folder


@pytest.fixture
def folders(made):
    for name in "ckpts", "stock":
        shutil.copytree(made / name, name, symlinks=True)


def test_one_process_lists_exports_averages_and_loads_sharded_folders(folders, capsys):
    for folder in "ckpts", "stock":
        capsys.readouterr()
        assert main(["ls", folder, "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)
        assert {each["step"] for each in rows} == {4, 8, 12}
        assert rows[0]["size"] == sum(each.stat().st_size for each in Path(rows[0]["path"]).iterdir())
        assert main(["export", f"{folder}/epoch=0-step=4.ckpt", f"{folder}.pt"]) == 0
        assert as_lists(load(f"{folder}.pt")) == weights_in(f"{folder}/epoch=0-step=4.ckpt")
        assert main(["average", folder, f"{folder}.ckpt", "--last", "2"]) == 0
        pair = [
            torch.tensor(weights_in(f"{folder}/{name}.ckpt")["body.0.bias"])
            for name in ("epoch=1-step=8", "epoch=2-step=12")
        ]
        assert torch.allclose(Net.load_from_checkpoint(f"{folder}.ckpt").body[0].bias, sum(pair) / 2)
    assert main(["export", "ckpts", "head.safetensors", "--submodule", "head"]) == 0
    assert as_lists(safetensors.torch.load_file("head.safetensors")) == under(weights_in("ckpts/best.ckpt"), "head.")
    model, found = Net(seed=3), []
    note = at("on_train_start", lambda t: found.append(as_lists(model.state_dict())))
    trainer(CheckpointLoader("ckpts/best.ckpt"), note, max_steps=1).fit(model, data())
    assert found == [weights_in("ckpts/best.ckpt")]


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_an_index_runs(folders):
    path = Path("stock/epoch=2-step=12.ckpt/.metadata")
    index = pickle.loads(path.read_bytes())
    index.storage_meta = Runs()
    path.write_bytes(pickle.dumps(index))
    assert main(["verify", "stock"]) == main(["export", "stock", "out.pt"]) == 0
    assert not os.path.exists("ran")


def test_ls_and_verify_import_no_torch(folders):
    code = """if True:
        import sys
        from lightning_ckpt_hooks.cli import main
        assert not main(["ls", "stock"]) + main(["verify", "ckpts"]) + main(["verify", "stock"])
        assert "torch" not in sys.modules
    """
    subprocess.run(
        [sys.executable, "-c", code], check=True, timeout=HANG_SECONDS, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )


@pytest.mark.parametrize(
    ("callback", "as_folder", "words"),
    [
        (IntervalCheckpoint("ckpts", save_optimizer=False), False, "(save_optimizer=False) needs sharded checkpoints"),
        (IntervalCheckpoint("ckpts", save_frozen=False), False, "`save_frozen=False` needs sharded checkpoints"),
        (IntervalCheckpoint("ckpts", save_on_exception=True), True, "does not work under ModelParallelStrategy"),
        (CheckpointLoader("a.pt", submodule="body", resume=True), True, "both `submodule` and `resume=True`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(callback, as_folder, words):
    for outcome in launch(lambda rank: train("fsdp2", callback, as_folder=as_folder)):
        assert words in str(outcome.error)
