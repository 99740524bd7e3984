"""`CheckpointLoader` takes what `load_state_dict(strict=True)` takes, and a file that does not fit changes nothing."""

import copy
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver, quantize_dynamic
from torch.nn.utils import parametrizations

from lightning_ckpt_hooks import BestCheckpoint, CheckpointLoader, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.cli import main
from tests.kit import Model, fit, load, names, our_warnings
from tests.loading.test_checkpoint_loader import loaded
from tests.ranks import on_ranks


def with_part(part):
    model = Model()
    model.part = part
    return model


def observed():
    (observer := PerChannelMinMaxObserver())(torch.rand(3, 2))
    return observer


def quantized():
    return quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


def without(key, module):
    weights = dict(module.state_dict())
    del weights[key]
    return weights


class Filters(nn.Linear):
    def load_state_dict(self, weights, strict=True):
        super().load_state_dict({key.removeprefix("old."): each for key, each in weights.items()}, strict)


CASES = {
    "weight_norm": (
        lambda: nn.utils.weight_norm(nn.Conv1d(2, 3, 2)).state_dict(),
        lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 2)),
    ),
    "weight_norm alone": (
        lambda: nn.utils.weight_norm(nn.Conv1d(2, 3, 2, bias=False)).state_dict(),
        lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 2, bias=False)),
    ),
    "an observer": (lambda: observed().state_dict(), PerChannelMinMaxObserver),
    "an old BatchNorm": (lambda: without("num_batches_tracked", nn.BatchNorm1d(2)), lambda: nn.BatchNorm1d(2)),
    "a quantized layer": (lambda: quantized().state_dict(), quantized),
    "a lazy layer": (lambda: nn.Linear(3, 2).state_dict(), lambda: nn.LazyLinear(2)),
    "its own method": (lambda: nn.Linear(2, 2).state_dict(prefix="old."), lambda: Filters(2, 2)),
}


def text_of(module):
    return repr(dict(module.state_dict()))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", ["the part", "the whole", "compiled"])
def test_what_torch_takes(case, form):
    weights, expected, part = CASES[case][0](), CASES[case][1](), CASES[case][1]()
    expected.load_state_dict(copy.copy(weights), strict=True)
    if form == "the whole" and case != "its own method":
        whole = Model().state_dict()
        whole._metadata = {f"part.{path}".rstrip("."): each for path, each in getattr(weights, "_metadata", {}).items()}
        del whole["part.0.weight"], whole["part.0.bias"]
        whole.update({f"part.{key}": each for key, each in weights.items()})
        weights = whole
    torch.save(weights, "w.pt")
    is_compiled = form == "compiled" and case not in ("its own method", "a lazy layer")
    with our_warnings() as messages:
        loaded("w.pt", with_part(torch.compile(part, backend="eager") if is_compiled else part), submodule="part")
    assert (text_of(part), messages) == (text_of(expected), [])


@pytest.mark.parametrize("case", CASES)
def test_a_true_mismatch_names_only_what_is_wrong_and_changes_nothing(case):
    def build(part):
        return nn.ModuleDict({"inner": part, "head": nn.Linear(2, 2)})

    weights = CASES[case][0]()
    content = nn.ModuleDict({"head": nn.Linear(3, 2)}).state_dict()
    content.update({f"inner.{key}".replace("old.", ""): each for key, each in weights.items()})
    content._metadata |= {f"inner.{path}".rstrip("."): each for path, each in getattr(weights, "_metadata", {}).items()}
    torch.save(content, "w.pt")
    model = with_part(build(CASES[case][1]()))
    before, weight = text_of(model), model.part.head.weight
    with pytest.raises(ValueError, match=r"does not fit part\. Other shapes: 'head.weight: \[2, 3\] for \[2, 2\]'\.$"):
        loaded("w.pt", model, submodule="part")
    assert (text_of(model), model.part.head.weight is weight) == (before, True)
    with our_warnings() as messages:
        loaded("w.pt", model, submodule="part", strict=False)
    (expected := CASES[case][1]()).load_state_dict(weights)
    assert (text_of(model.part.inner), len(messages)) == (text_of(expected), 1)


class Renames(Model):
    seen = None

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]
        checkpoint["state_dict"]["count"] = checkpoint["state_dict"].pop("tally", None)


def test_on_load_checkpoint_runs_where_it_makes_the_weights_fit():
    weights = without("count", Model()) | {"tally": torch.tensor(50.0)}
    torch.save({"state_dict": weights, "seen": 7}, "w.ckpt")
    assert on_ranks(lambda _: loaded("w.ckpt", Renames()).count.item()) == [54, 54]
    torch.save({"state_dict": Model().state_dict(), "seen": 7}, "fits.ckpt")
    assert loaded("fits.ckpt", Renames()).seen is None
    torch.save({"state_dict": weights | {"extra": torch.ones(1)}, "seen": 7}, "more.ckpt")
    with pytest.raises(ValueError, match=r"Renames. Unexpected keys: 'extra'\.$"):
        loaded("more.ckpt", model := Renames())
    assert (model.count, model.seen) == (0, None)
    torch.save({"state_dict": weights}, "foreign.ckpt")
    with pytest.raises(ValueError, match="Missing keys: 'count'"):
        loaded("foreign.ckpt", Renames())


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_arrays_that_either_numpy_has_pickled(module):
    torch.save({"state_dict": Model().state_dict(), "mean": np.ones(3), "best": np.float64(1)}, "own.pt")
    with zipfile.ZipFile("own.pt") as own, zipfile.ZipFile("w.pt", "w") as other:
        for name in (each for each in own.namelist() if not each.endswith(".format_version")):
            other.writestr(name, own.read(name).replace(b"numpy._core.", module).replace(b"numpy.core.", module))
    assert loaded("w.pt").count == 4


def test_a_lazy_layer_that_has_not_run():
    def lazy():
        return with_part(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()))

    with our_warnings() as messages:
        for epochs in 1, 2:
            savers = IntervalCheckpoint("ckpts"), SubmoduleSaver("ckpts", submodule="part", dtype="float16")
            made = fit(*savers, model=lazy(), max_epochs=epochs, ckpt_path="last")
        assert loaded("ckpts/last.ckpt", lazy()).count == 12
        resumed = fit(CheckpointLoader("ckpts/last.ckpt", resume=True), model=lazy(), max_epochs=3)
    assert (made.lightning_module.count, resumed.lightning_module.count, messages) == (8, 12, [])
    assert main(["export", "ckpts", "out.pt", "--latest"]) == 0


@pytest.mark.parametrize("options", [[], ["--submodule", "part"]])
def test_an_export_of_a_quantized_model_loads_again(options):
    trained, fresh = with_part(quantized()), with_part(quantized())
    fit(IntervalCheckpoint("ckpts"), model=trained, max_epochs=1)
    assert main(["export", "ckpts", "out.pt", "--latest", *options]) == 0
    (fresh.part if options else fresh).load_state_dict(load("out.pt"))
    assert torch.equal(fresh.part(torch.ones(1, 2)), trained.part(torch.ones(1, 2)))


@pytest.mark.data
def test_wav2vec2_with_the_old_weight_norm():
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    first, second = (Wav2Vec2Model(Wav2Vec2Config(**sizes, conv_dim=(4,) * 7)) for _ in range(2))
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = first.state_dict()
    for new, name in old.items():
        weights[f"encoder.pos_conv_embed.conv.{name}"] = weights.pop(f"encoder.pos_conv_embed.conv.{new}")
    torch.save(weights, "pytorch_model.bin")
    loaded("pytorch_model.bin", with_part(second), submodule="part")
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


class Halves(Model):
    seen = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["count"] = checkpoint["state_dict"]["count"] / 2

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["count"].mul_(2)
        self.seen = checkpoint["global_step"]
        torch.manual_seed(1)


def test_on_load_checkpoint_may_change_values_alone():
    torch.manual_seed(0)
    fit(BestCheckpoint("ckpts", monitor="score", mode="max", restore_best=True), model=(best := Halves([1, 9, 5])))
    warm = loaded(f"ckpts/{names()[0]}", Halves())
    assert (best.count, best.seen, warm.count, warm.seen, torch.initial_seed()) == (8, 8, 12, None, 0)


def test_a_hook_that_fails_after_an_edit_in_place_leaves_the_files_weights():
    torch.save({"state_dict": {**Model().state_dict(), "count": torch.tensor(50.0)}}, "w.ckpt")
    assert loaded("w.ckpt", Halves()).count == 54


def test_a_layer_that_the_hook_makes_too_late_to_be_trained_is_refused():
    class Resizes(Model):
        def on_load_checkpoint(self, checkpoint):
            self.part = nn.Sequential(nn.Linear(2, 5))

    torch.save({"state_dict": with_part(nn.Sequential(nn.Linear(2, 5))).state_dict()}, "w.ckpt")
    with pytest.raises(ValueError, match=r"new parameters: 'part.0.weight', 'part.0.bias'. They would not be trained"):
        loaded("w.ckpt", model := Resizes())
    assert model.part[0].out_features == 2


class Converts(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)
        self.loads = []
        self.register_buffer("grid", torch.ones(1).expand(3), persistent=False)

    def _load_from_state_dict(self, weights, prefix, *args):
        self.loads.append(prefix)
        weights[f"{prefix}weight"] = weights.pop(f"{prefix}old").mul_(2)
        super()._load_from_state_dict(weights, prefix, *args)


def test_a_trial_leaves_no_trace_in_the_module_or_the_weights():
    torch.save({"old": torch.ones(2, 2)}, "w.pt")
    part = loaded("w.pt", with_part(Converts()), submodule="part").part
    assert (part.weight.tolist(), part.loads) == ([[2, 2], [2, 2]], [""])


class Picky(nn.Linear):
    def get_extra_state(self):
        return "mine"

    def set_extra_state(self, state):
        if state != "mine":
            raise RuntimeError("not mine")


@pytest.mark.parametrize(
    ("kind", "key", "words"), [(Picky, "_extra_state", "not mine"), (nn.Linear, "bias", "NoneType")]
)
def test_a_refusal_of_a_value_changes_nothing(kind, key, words):
    torch.save({**kind(2, 2).state_dict(), key: None}, "w.pt")
    before = text_of(model := with_part(kind(2, 2)))
    with pytest.raises(RuntimeError, match=words):
        loaded("w.pt", model, submodule="part")
    assert text_of(model) == before


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has dropped it.")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_torchscript_child_is_saved_resumed_exported_and_loaded(is_traced):
    def convert(part):
        return torch.jit.trace(part, torch.rand(3, 2)) if is_traced else torch.jit.script(part)

    class Scripted(Model):
        def __init__(self):
            super().__init__([1, 9, 5])
            self.part = convert(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False))

        def training_step(self, batch, batch_idx):
            return self.part(torch.rand(3, 2) + self.global_rank).sum() * 0 - self.count

        def on_validation_start(self):
            self.part(torch.ones(3, 2))

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["state_dict"]

    def work(rank):
        for epochs in 1, 3:
            best = BestCheckpoint("ckpts", monitor="score", mode="max", restore_best=True, save_frozen=False)
            savers = IntervalCheckpoint("ckpts"), best, SubmoduleSaver("ckpts", submodule="part.0")
            torch.manual_seed(0)
            fit(*savers, model=(model := Scripted()), max_epochs=epochs, ckpt_path="last", logger=True)
        part = loaded("ckpts/part.0-final.pt", Scripted(), submodule="part.0").part
        is_same = part.state_dict()["0.weight"].equal(model.part.state_dict()["0.weight"])
        return model.count.item(), is_same, loaded("ckpts/last.ckpt", Scripted()).count.item()

    assert on_ranks(work) == [(8, True, 16)] * 2
