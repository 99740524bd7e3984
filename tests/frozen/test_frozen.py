"""`save_frozen=False`."""

import copy
import errno
import hashlib
import os

import lightning.pytorch as L
import numpy as np
import pytest
import safetensors.torch
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from lightning_ckpt_hooks import BestCheckpoint, CheckpointLoader, ExactResume, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.staging import copies
from lightning_ckpt_hooks.torch_state.digests import digests
from tests.kit import Crash, at, batches, crash_after, fit, load, names, our_warnings, trainer
from tests.ranks import launch, on_ranks

TRAINED = ["net.head.bias", "net.head.weight"]
BASE = ["net.base.bias", "net.base.weight"]


class Tuned(L.LightningModule):
    """A pretrained base that depends on `seed`, and a head that starts anywhere."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            base = nn.Linear(200, 200).requires_grad_(False)
        self.net = nn.ModuleDict({"base": base, "head": nn.Linear(200, 1)})

    def forward(self):
        return self.net.head(
            nn.functional.dropout(self.net.base(torch.ones(200, dtype=self.dtype)), 0.5, self.training)
        )

    def training_step(self, batch, batch_idx):
        return self().square().sum()

    def validation_step(self, batch, batch_idx):
        self.log("score", -abs(self.current_epoch - 1.0), batch_size=1)
        self.log("output", self().float().sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def slim(folder="ckpts", **options):
    return IntervalCheckpoint(folder, save_frozen=False, **options)


def slim_best(**options):
    return BestCheckpoint("ckpts", monitor="score", mode="max", save_frozen=False, **options)


def keys_in(path="ckpts/last.ckpt"):
    return sorted(load(path)["state_dict"])


def same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("background", [True, False])
def test_the_file_follows_the_trainable_part_and_stock_lightning_opens_it(background):
    model = Tuned()
    inexact = ExactResume(enabled=False)  # Its random states would outweigh so small a model.
    fit(slim(background=background), IntervalCheckpoint("whole"), inexact, model=model, max_epochs=1)
    assert (keys_in(), keys_in("whole/last.ckpt")) == (TRAINED, BASE + TRAINED)
    assert os.path.getsize("ckpts/last.ckpt") < os.path.getsize("whole/last.ckpt") / 10
    assert sorted(load("ckpts/last.ckpt")["lightning_ckpt_hooks"]["frozen"]) == BASE
    same(Tuned.load_from_checkpoint("ckpts/last.ckpt", strict=False), model)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "64-true"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_exact_resume_and_best_with_lightnings_defaults(ranks, precision):

    def run(folder, seed, *others):
        torch.manual_seed(seed)
        model, best = Tuned(), BestCheckpoint(folder, monitor="score", mode="max", save_frozen=False)
        callbacks = slim(folder, every_n_train_steps=3), best, ExactResume(), *others
        options = {"logger": True, "enable_progress_bar": True, "precision": precision}
        made = fit(*callbacks, model=model, val=1, max_epochs=3, ckpt_path="last", **options)
        final = copy.deepcopy(model.state_dict())
        return final, [made.validate(each, batches(1), ckpt_path="best", verbose=False) for each in (model, Tuned())]

    def work(rank):
        straight = run("straight", 1)
        with pytest.raises(Crash):
            run("ckpts", 1, crash_after(7))
        torch.testing.assert_close(run("ckpts", 2), straight, rtol=0, atol=0)
        assert straight[1][0] == straight[1][1]

    on_ranks(work, ranks)
    assert [keys_in(f"ckpts/{name}") for name in names()] == len(names()) * [TRAINED]


@pytest.mark.parametrize("way", ["resume", "best", "loader", "loader that resumes", "export"])
def test_other_frozen_weights_are_an_error_on_all_ranks_that_names_them(way):
    export = SubmoduleSaver("ckpts", submodule="net", save_frozen=False)
    on_ranks(lambda rank: fit(slim(), slim_best(), export, model=Tuned(), val=1, max_epochs=1) and None, 1)

    def work(rank):
        model = Tuned()
        model.net.base.weight.data[7, 7] += 1e-6
        if way == "resume":
            fit(IntervalCheckpoint("ckpts"), model=model, max_epochs=2, ckpt_path="last")
        elif way == "best":
            trainer(slim_best()).validate(model, batches(1), ckpt_path="best")
        elif way == "export":
            fit(CheckpointLoader("ckpts/net-final.pt", submodule="net"), model=model, max_epochs=2)
        else:
            fit(CheckpointLoader("ckpts/last.ckpt", resume=way != "loader"), model=model, max_epochs=2)

    for outcome in launch(work):
        assert isinstance(outcome.error, ValueError), outcome.trace
        assert "base.weight'. Load it" in str(outcome.error)
        assert "bias" not in str(outcome.error)


@pytest.mark.parametrize("source", ["last.ckpt", "net-final.pt", "net-final.safetensors", "out.pt", "out.safetensors"])
def test_the_loader_takes_checkpoints_and_exports(source):
    trained, fresh = Tuned(), Tuned()
    form = "safetensors" if source.endswith("safetensors") else "pt"
    fit(slim(), SubmoduleSaver("ckpts", submodule="net", format=form, save_frozen=False), model=trained, max_epochs=1)
    if source.startswith("out"):
        assert main(["export", "ckpts", f"ckpts/{source}", "--latest", "--submodule", "net"]) == 0
    if not source.endswith(".ckpt"):
        read = safetensors.torch.load_file if form == "safetensors" else load
        assert sorted(read(f"ckpts/{source}")) == ["head.bias", "head.weight"]
    with our_warnings() as messages:
        fit(CheckpointLoader(f"ckpts/{source}", submodule="net"), model=fresh, max_epochs=0)
    same(fresh, trained)
    assert messages == []
    with our_warnings() as messages:
        fit(CheckpointLoader(f"ckpts/{source}", submodule="net", strict=False), model=Tuned(1), max_epochs=0)
    assert "differ here: 'base." in messages[0]


def test_an_average_of_such_files_is_one_too():
    fit(slim(), model=Tuned(), max_epochs=2)
    assert main(["average", "ckpts", "mean.ckpt"]) == 0
    assert keys_in("mean.ckpt") == TRAINED
    fit(CheckpointLoader("mean.ckpt"), model=Tuned(), max_epochs=0)
    with pytest.raises(ValueError, match="frozen weights are not those"):
        fit(CheckpointLoader("mean.ckpt"), model=Tuned(1), max_epochs=0)


CHANGES = {
    "one value, through .data": lambda weight: weight.data[100, 100].add_(1e-6),
    "through NumPy": lambda weight: weight.numpy().__imul__(2),
    "the signs": lambda weight: weight.neg_(),
    "two signs": lambda weight: weight[:2, 1].neg_(),
    "two rows that trade places": lambda weight: weight.__setitem__([2, 5], weight[[5, 2]]),
    "the order of rows": lambda weight: weight.copy_(weight.flip(0)),
    "the order of columns": lambda weight: weight.copy_(weight.roll(2, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_that_has_changed_is_saved_from_then_on(change):
    model, fresh = Tuned(), Tuned()
    edit = at("on_train_batch_end", lambda trainer: CHANGES[change](model.net.base.weight), 6)
    fit(slim(), edit, model=model, max_epochs=2)
    assert (keys_in("ckpts/epoch=0-step=4.ckpt"), keys_in()) == (TRAINED, ["net.base.weight", *TRAINED])
    fit(slim(), model=fresh, max_epochs=2, ckpt_path="last")
    same(fresh, model)


def test_a_layer_that_was_trained_and_then_frozen_is_saved_over_resumes_and_fits():
    def switch(step, on):
        return at("on_train_batch_start", lambda t: t.lightning_module.net.base.bias.requires_grad_(on), step)

    fit(slim(), switch(1, True), switch(2, False), model=Tuned(), max_epochs=1)
    fit(slim(), model=Tuned(), max_epochs=2, ckpt_path="last")
    assert keys_in() == ["net.base.bias", *TRAINED]
    fit(slim(), model=Tuned.load_from_checkpoint("ckpts/last.ckpt", strict=False), max_epochs=3, ckpt_path="last")
    assert keys_in() == ["net.base.bias", *TRAINED]
    model = Tuned()
    fit(slim("first"), model=model, max_epochs=1)
    model.net.head.weight.requires_grad_(False)
    fit(slim("second"), model=model, max_epochs=1)
    assert keys_in("second/last.ckpt") == TRAINED


def test_weights_that_are_frozen_late_tied_or_compiled():
    class Late(Tuned):
        def __init__(self, compiled):
            super().__init__()
            self.twin = self.net.base.requires_grad_(True)
            if compiled:
                self.net.base = torch.compile(self.twin, backend="eager")

        def on_train_start(self):
            self.twin.requires_grad_(False)

    fit(slim(), model=Late(compiled=True), max_epochs=1)
    assert keys_in() == TRAINED
    assert fit(slim(), model=Late(compiled=False), max_epochs=2, ckpt_path="last").global_step == 8


def test_a_base_that_the_loader_brings_is_left_out_and_brought_again():
    torch.save(Tuned(5).net.base.state_dict(), "base.pt")

    def callbacks():
        return CheckpointLoader("base.pt", submodule="net.base"), slim(), slim_best()

    fit(*callbacks(), model=Tuned(1), val=1, max_epochs=1)
    resumed, tested = Tuned(2), Tuned(3)
    fit(*callbacks(), model=resumed, val=1, max_epochs=2, ckpt_path="last")
    trainer(*callbacks()).validate(tested, batches(1), ckpt_path="best", verbose=False)
    assert keys_in() == TRAINED
    same(resumed.net.base, Tuned(5).net.base)
    same(tested, resumed)


@pytest.mark.parametrize("way", ["a hook", "a hook beside a loader", "a file that a saver may replace"])
def test_a_base_that_a_relaunch_would_not_have_is_saved(way):
    fit(IntervalCheckpoint("whole"), model=Tuned(5), max_epochs=1)
    torch.save({"net.head.bias": torch.ones(1)}, "bias.pt")
    hook = at("on_fit_start", lambda t: t.lightning_module.load_state_dict(Tuned(5).state_dict()))
    callbacks = {"a hook": [hook], "a hook beside a loader": [hook, CheckpointLoader("bias.pt", strict=False)]}
    others = callbacks.get(way, [CheckpointLoader("whole/last.ckpt"), IntervalCheckpoint("whole")])
    fit(*others, slim(), model=Tuned(), max_epochs=1)
    assert keys_in() == BASE + TRAINED


def test_the_weights_of_a_score_are_kept_without_a_copy_of_the_frozen_ones(monkeypatch):
    model, copied, start = Tuned(), [], copies.Copies.start

    def counted(own, **options):
        copied.extend(source.numel() for _, source in own._pairs)
        return start(own, **options)

    monkeypatch.setattr(copies.Copies, "start", counted)
    spoil = at("on_train_epoch_end", lambda trainer: [each.data.zero_() for each in model.parameters()], 8)
    made = fit(slim_best(), spoil, model=model, val=1, max_epochs=2)
    output = made.callback_metrics["output"].item()
    assert max(copied) < 200 * 200
    assert trainer(slim_best()).validate(Tuned(), batches(1), ckpt_path="best", verbose=False)[0]["output"] == output


@pytest.mark.skipif(not hasattr(L.callbacks, "WeightAveraging"), reason="It is new in Lightning 2.6.")
def test_beside_weight_averaging():
    def run(folder, epochs):
        torch.manual_seed(0)
        model = Tuned()
        callbacks = slim(folder), L.callbacks.WeightAveraging(), ExactResume()
        fit(*callbacks, *[crash_after(4)] * (epochs == 1), model=model, max_epochs=2, ckpt_path="last")
        return model

    with pytest.raises(Crash):
        run("ckpts", 1)
    assert keys_in() == sorted(load("ckpts/last.ckpt")["current_model_state"]) == TRAINED
    same(run("ckpts", 2), run("straight", 2))


@pytest.mark.skipif(not hasattr(L.callbacks, "WeightAveraging"), reason="It is new in Lightning 2.6.")
def test_ranks_that_build_other_frozen_weights_get_those_of_rank_zero():
    def work(rank):
        for epochs in 1, 2:
            model = Tuned(rank)
            fit(slim(), L.callbacks.WeightAveraging(), model=model, max_epochs=epochs, ckpt_path="last")
        same(model.net.base, Tuned(0).net.base)

    on_ranks(work)


@pytest.mark.parametrize("folder", ["whole", "ckpts"])
def test_a_name_that_is_made_up_for_is_slim_only_for_a_slim_saver(monkeypatch, folder):
    replace = os.replace

    def failing(source, target):
        if target.endswith(f"{folder}/epoch=1-step=8.ckpt"):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patches, pytest.raises(OSError, match="No space"):
        patches.setattr(os, "replace", failing)
        fit(slim(), IntervalCheckpoint("whole"), model=Tuned(), max_epochs=2)
    fit(slim(), IntervalCheckpoint("whole"), model=Tuned(), max_epochs=4, ckpt_path="last")
    assert {tuple(keys_in(f"whole/{name}")) for name in names("whole")} == {(*BASE, *TRAINED)}
    assert [keys_in(f"ckpts/{name}") for name in names()] == 5 * [TRAINED]


def test_an_export_saver_alone_lets_the_trainer_load_such_a_file():
    fit(slim(), model=Tuned(), max_epochs=1)
    export = SubmoduleSaver("exports", submodule="net", save_frozen=False)
    assert fit(export, model=Tuned(), max_epochs=2, ckpt_path="ckpts/last.ckpt").global_step == 8


def test_a_plugin_writes_such_files_too():
    plugin = type("Mine", (TorchCheckpointIO,), {})
    fit(slim(), model=Tuned(), max_epochs=1, plugins=[plugin()])
    assert keys_in() == TRAINED
    assert fit(slim(), model=Tuned(), max_epochs=2, plugins=[plugin()], ckpt_path="last").global_step == 8


def test_a_slim_and_a_whole_saver_share_a_folder():
    fit(slim(filename="slim"), IntervalCheckpoint("ckpts", filename="whole"), model=Tuned(), max_epochs=1)
    assert (keys_in("ckpts/slim.ckpt"), keys_in("ckpts/whole.ckpt")) == (TRAINED, BASE + TRAINED)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_digest_is_the_one_that_the_format_describes(device):
    tensor = torch.arange(3 * 2042 + 6, dtype=torch.float32).view(2, -1)
    data = tensor.numpy().tobytes()
    table = np.frombuffer(data[:-24], "<i8").reshape(3, 1021)
    expected = (
        "float32:"
        + hashlib.sha256(b"[2, 3066]" + table.sum(1).tobytes() + table.sum(0).tobytes() + data[-24:]).hexdigest()[:32]
    )
    shifted = torch.cat([torch.zeros(1), tensor.view(-1)]).to(device)[1:].view(2, -1)
    forms = {"plain": tensor.to(device), "strided": tensor.t().contiguous().to(device).t(), "shifted": shifted}
    assert set(digests(forms).values()) == {expected}
    odd = {"empty": torch.ones(0, 2), "scalar": torch.tensor(1.0), "one": torch.ones(1), "flag": torch.tensor([True])}
    assert len(set(digests(odd).values())) == 4
