"""Files of weights as people have them, through CheckpointLoader and the commands."""

import argparse
import functools
import json
import os
import shutil
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ckpt_hooks import CheckpointLoader, IntervalCheckpoint, latest_checkpoint
from lightning_ckpt_hooks.cli import main
from tests.directory.test_folder import Trap
from tests.kit import SAFE_FOR_LEGACY, Model, at, batches, fit, flip_bit, load, our_warnings, trainer, truncate
from tests.loading.test_checkpoint_loader import loaded, source
from tests.ranks import on_ranks

save_legacy = functools.partial(torch.save, _use_new_zipfile_serialization=False)
SAVERS = {"zip": torch.save, "legacy": save_legacy, "safetensors": safetensors.torch.save_file}


def exported(path, *options):
    assert main(["export", str(path), "out.pt", "--force", *options]) == 0
    return load("out.pt")


def is_taken(path, capsys, **options):
    assert loaded(path, **options).count == 54
    torch.testing.assert_close(exported(path), source())
    assert main(["verify", str(path)]) == 0
    return " 0 damaged" in capsys.readouterr().out


def hub_folder(suffix="safetensors", sharded=True):
    os.mkdir("hub")
    save, stem = (torch.save, "pytorch_model") if suffix == "bin" else (safetensors.torch.save_file, "model")
    places = {key: f"{stem}-{i % 2}.{suffix}" if sharded else f"{stem}.{suffix}" for i, key in enumerate(source())}
    for name in set(places.values()):
        save({key: value for key, value in source().items() if places[key] == name}, f"hub/{name}")
    if sharded:
        Path(f"hub/{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return "hub"


@pytest.mark.parametrize("name", ["0a1b2c", "w.bin", "w.ckpt", "w.safetensors"])
@pytest.mark.parametrize("kind", SAVERS)
def test_the_content_tells_the_format(kind, name, capsys):
    SAVERS[kind](source(), "plain")
    os.rename("plain", name)
    if needs_trust := kind == "legacy" and not SAFE_FOR_LEGACY:
        with pytest.raises(RuntimeError, match=r"not in the zipfile format.*pass `weights_only=False`"):
            loaded(name)
    assert is_taken(name, capsys, weights_only=not needs_trust)
    os.truncate(name, os.path.getsize(name) - 3)
    assert main(["verify", name]) == 1
    with pytest.raises(RuntimeError, match="is damaged"):
        loaded(name)


@pytest.mark.parametrize("start", [b"PK", b"\0\0"])
def test_a_safetensors_header_whose_length_looks_like_another_format(start, capsys):
    data = safetensors.torch.save(source())
    length, wanted = int.from_bytes(data[:8], "little"), int.from_bytes(start + b"\1", "little")
    Path("w").write_bytes(wanted.to_bytes(8, "little") + data[8 : 8 + length].ljust(wanted) + data[8 + length :])
    assert is_taken("w", capsys)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_hugging_face_folder(suffix, sharded, capsys):
    assert is_taken(hub_folder(suffix, sharded), capsys)


def test_an_index_and_the_cache(capsys):
    snapshot = Path("models--a--b/snapshots/abc")
    for folder in snapshot, "models--a--b/blobs", "models--a--b/refs":
        os.makedirs(folder)
    Path("models--a--b/refs/main").write_text("abc")
    for number, path in enumerate(list(Path(hub_folder()).iterdir())):
        path.rename(f"models--a--b/blobs/{number}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    for path in snapshot, snapshot / "model.safetensors.index.json", "models--a--b":
        assert is_taken(path, capsys)
    (snapshot / "model-1.safetensors").unlink()
    assert main(["verify", str(snapshot)]) == 2
    with pytest.raises(FileNotFoundError, match=r"not beside it: 'model-1\.safetensors'"):
        loaded(snapshot)


def test_a_hugging_face_folder_in_a_bucket(s3, capsys):
    import fsspec

    fsspec.filesystem("s3").put(hub_folder(), f"{s3}/hub", recursive=True)
    assert is_taken(f"{s3}/hub", capsys)


def test_a_hugging_face_folder_on_two_ranks():
    hub_folder()
    assert on_ranks(lambda rank: loaded("hub").count.item()) == [54, 54]


def test_checkpoints_come_before_a_model_that_was_exported_beside_them():
    fit(IntervalCheckpoint(hub_folder(sharded=False)), max_epochs=1)
    assert exported("hub")["count"] == 4


@pytest.mark.parametrize("by_data", [False, True])
def test_tied_weights_that_are_stored_once(by_data):
    def tied():
        model = Model()
        model.head = nn.Linear(2, 2, bias=False)
        model.head.weight = nn.Parameter(model.part[0].weight.data) if by_data else model.part[0].weight
        return model

    safetensors.torch.save_file(source(), "w.safetensors")
    assert loaded("w.safetensors", tied()).head.weight.equal(source()["part.0.weight"])
    untied = tied()
    untied.head = nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match=r"Missing keys: 'head\.weight'"):
        loaded("w.safetensors", untied)


@pytest.mark.data
@pytest.mark.parametrize("shard_size", ["1GB", "20kB"])
def test_a_fresh_save_pretrained_of_gpt2(shard_size):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64, n_positions=16)
    saved, model = GPT2LMHeadModel(config), Model()
    saved.save_pretrained("gpt2", max_shard_size=shard_size)
    model.net = GPT2LMHeadModel(config)
    with pytest.raises(ValueError, match="Did you mean `submodule='net'`"):
        loaded("gpt2", model)
    torch.testing.assert_close(loaded("gpt2", model, submodule="net").net.state_dict(), saved.state_dict())


def adam_state(*parameters):
    optimizer = torch.optim.Adam(parameters, lr=0.125)
    sum(each.sum() for each in parameters).backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"epoch": 1, "model_state_dict": weights, "loss": torch.tensor(0.5)},
        lambda weights: {"net": weights, "opt": adam_state(torch.ones(3, requires_grad=True)), "mean": torch.ones(3)},
        lambda weights: {"net": weights, "scores": {"a": torch.tensor(1.0)}, "rng": {"cpu": torch.get_rng_state()}},
        lambda weights: {"model": {"name": "resnet", "depth": 3}, "state_dict": {}, "net": weights},
        lambda weights: {"models": [weights], "mAP@0.5": torch.ones(2), "val.loss": torch.ones(1)},
        lambda weights: {"state": {"model": weights, "step": 3}},
        lambda weights: {"model": {"state_dict": weights, "name": "a"}, "args": argparse.Namespace()},
    ],
)
def test_wrappers(wrap, capsys):
    torch.save(wrap(source()), "w.tar")
    assert is_taken("w.tar", capsys)


def test_several_entries_that_could_be_the_weights(capsys):
    other = {**source(), "count": torch.tensor(7.0)}
    torch.save({"model_state_dict": source(), "ema": other}, "w.pt")
    with pytest.raises(ValueError, match="could be the weights: 'model_state_dict', 'ema'"):
        loaded("w.pt")
    assert main(["export", "w.pt", "out.pt"]) == main(["export", "w.pt", "out.pt", "--entry", "emma"]) == 2
    assert exported("w.pt", "--entry", "ema")["count"] == 7
    torch.save({"model": source(), "ema": other}, "w.pt")
    assert exported("w.pt")["count"] == 50
    assert "the entry 'model' of w.pt (which also has 'ema')" in capsys.readouterr().out


@pytest.mark.parametrize("protocol", [2, 4])
def test_last_goes_on_from_a_legacy_file(protocol):
    fit(ModelCheckpoint("stock", save_last=True), max_epochs=2)
    os.mkdir("ckpts")
    save_legacy(load("stock/last.ckpt"), "ckpts/last.ckpt", pickle_protocol=protocol)
    assert main(["verify", "ckpts"]) == 0
    assert latest_checkpoint("ckpts") == os.path.abspath("ckpts/last.ckpt")
    if protocol == 2:  # `weights_only=True` knows no other.
        steps = []
        watch = at("on_train_start", lambda trainer: steps.append(trainer.global_step))
        model, trust = Model(), {} if SAFE_FOR_LEGACY else {"weights_only": False}
        trainer(IntervalCheckpoint("ckpts"), watch, max_epochs=3).fit(model, batches(4), ckpt_path="last", **trust)
        assert (model.count, steps) == (12, [8])


def test_last_finds_a_stock_file_with_another_suffix():
    stock = type("Stock", (ModelCheckpoint,), {"FILE_EXTENSION": ".pth"})
    fit(stock("stock", save_last=True), max_epochs=2)
    made = fit(IntervalCheckpoint("ckpts"), stock("stock", save_last=True), max_epochs=3, ckpt_path="last")
    assert made.ckpt_path == os.path.abspath("stock/last.pth")


@pytest.mark.parametrize("name", ["last.ckpt", "last.pt", "last-v1.ckpt"])
def test_last_says_so_when_it_starts_afresh_beside_a_last_file(name):
    os.mkdir("ckpts")
    torch.save({"state_dict": source()}, f"ckpts/{name}")
    with our_warnings() as messages:
        fit(IntervalCheckpoint("ckpts"), max_epochs=1, ckpt_path="last")
    assert any(name in each and "Starting afresh" in each for each in messages)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b'{"a": 1}', "neither"),
    ],
)
def test_a_file_of_another_format_is_not_called_damaged(data, words, capsys):
    os.mkdir("ckpts")
    Path("ckpts/w.ckpt").write_bytes(data)
    with pytest.raises(RuntimeError, match=f"cannot be loaded: .*{words}"):
        loaded("ckpts/w.ckpt")
    assert (main(["ls", "ckpts"]), main(["verify", "ckpts"]), main(["export", "ckpts/w.ckpt", "o.pt"])) == (0, 1, 1)
    assert "damaged" not in "".join(capsys.readouterr()).lower().replace("0 damaged", "")


class TwoOptimizers(Model):
    def __init__(self, width=3):
        super().__init__()
        self.automatic_optimization = False
        self.q, self.policy = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(width))

    def training_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam([self.policy], lr=1), torch.optim.Adam([self.q], lr=1)


@pytest.mark.parametrize(("width", "rates", "left"), [(3, [0.125, 0.125], 1), (2, [1, 1], 3)])
def test_named_optimizers_are_restored_by_their_shapes_or_warned_of(width, rates, left):
    saved = TwoOptimizers(width)
    parameters = {"q": saved.q, "policy": saved.policy, "alpha": torch.ones(1, requires_grad=True)}
    states = {f"optimizer_{name}": adam_state(each) for name, each in parameters.items()}
    torch.save({"model": saved.state_dict(), "last_iter": 5, **states}, "w.pth.tar")
    with our_warnings() as messages:
        made = fit(CheckpointLoader("w.pth.tar", resume=True), model=TwoOptimizers(width), max_epochs=1)
    assert [each.param_groups[0]["lr"] for each in made.optimizers] == rates
    assert [each.count("'optimizer_") for each in messages] == [left]
    if width == 3:
        assert [each.state_dict()["state"][0]["exp_avg"].shape for each in made.optimizers] == [(3,), (2,)]


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_export_needs_none_of_the_classes_that_hyperparameters_name(kind, monkeypatch):
    gone = types.ModuleType("gone")
    exec("import enum\nclass Size(enum.Enum): BIG = 1\nclass Config(dict): pass\nclass Net: pass", vars(gone))
    weights = {**source(), "half": nn.Parameter(torch.ones(2).bfloat16()), "view": torch.arange(9)[2::3]}
    weights["count"].note = "a tensor with an attribute"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", gone)
        hparams = gone.Config(size=gone.Size.BIG, kind=gone.Net, net=gone.Net(), loss=nn.MSELoss(), trap=Trap())
        SAVERS[kind]({"state_dict": weights, "hyper_parameters": hparams}, "m.ckpt")
    torch.testing.assert_close(exported("m.ckpt"), weights)
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    "content",
    [
        lambda: nn.Linear(2, 2),
        lambda: {"model": nn.Linear(2, 2)},
        lambda: {**source(), "x": Trap()},
        lambda: {"net": nn.Sequential(nn.Linear(2, 2)), "ema": source()},
    ],
)
def test_export_writes_no_stand_in_for_a_weight(content, capsys):
    torch.save(content(), "m.pt")
    assert main(["export", "m.pt", "out.pt"]) == 1
    assert "--unsafe-unpickle" in capsys.readouterr().err
    assert os.listdir() == ["m.pt"]


@pytest.mark.parametrize("kind", [*SAVERS, "index"])
def test_no_command_ends_in_a_traceback(kind):
    if kind == "index":
        path = f"{hub_folder()}/model.safetensors.index.json"
    else:
        os.mkdir("hub")
        content = source() if kind == "safetensors" else {"global_step": 1, "state_dict": source()}
        SAVERS[kind](content, path := "hub/m.ckpt")
    shutil.copy(path, "whole")
    commands = (
        ["ls", "hub"],
        ["verify", path],
        ["export", path, "o.pt", "--force"],
        ["average", "hub", "o.ckpt", "--force"],
    )
    size, codes = os.path.getsize(path), set()
    for offset in range(0, size, size // 30):
        shutil.copy("whole", path)
        flip_bit(path, offset, offset % 8)
        codes |= {main(each) for each in commands}
    truncate(path)
    assert main(["verify", path]) == 1
    assert {0, 1} <= codes <= {0, 1, 2}


def test_a_wrapper_without_weights_is_refused():
    torch.save({"params": [torch.ones(3)], "loss": torch.ones(1), "epoch": 2}, "w.pt")
    assert main(["export", "w.pt", "out.pt"]) == 2


def test_a_pickled_loss_is_no_rival_of_the_weights():
    torch.save({"net": source(), "loss": nn.MSELoss()}, "w.pt")
    for options in [], ["--unsafe-unpickle"]:
        torch.testing.assert_close(exported("w.pt", *options), source())


def test_a_variant_in_a_cache_without_refs(capsys):
    os.makedirs(snapshot := "models--a--b/snapshots/abc")
    Path(snapshot, "config.json").write_text("{}")
    safetensors.torch.save_file(source(), f"{snapshot}/model.fp16.safetensors")
    assert is_taken("models--a--b", capsys)


def test_shards_that_lack_what_their_index_lists():
    shutil.copy(f"{hub_folder()}/model-0.safetensors", "hub/model-1.safetensors")
    with pytest.raises(ValueError, match="that its shards lack"):
        loaded("hub", strict=False)


def test_spare_buffers_and_a_tie_that_the_file_lacks():
    model = Model()
    model.register_buffer("mask", torch.ones(2), persistent=False)
    model.twin = model.part[0].bias
    torch.save({**source(), "mask": torch.zeros(2), "twin": torch.ones(2)}, "w.pt")
    with our_warnings() as messages:
        assert loaded("w.pt", model).mask.tolist() == [1, 1]
    assert ["different tensors for 'twin', 'part.0.bias'" in each for each in messages] == [True]


@pytest.mark.data
def test_a_peft_adapter():
    from peft import LoraConfig, get_peft_model

    def adapted():
        return get_peft_model(nn.Sequential(nn.Linear(2, 2)), LoraConfig(r=2, target_modules=["0"]))

    saved, model = adapted(), Model()
    saved.save_pretrained("adapter")
    model.net = adapted()
    key = "base_model.model.0.lora_A.default.weight"
    assert loaded("adapter", model, submodule="net", strict=False).net.state_dict()[key].equal(saved.state_dict()[key])
