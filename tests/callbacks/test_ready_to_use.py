"""What comes out needs no further work: `restore_best`, `dtype`, and folders for `from_pretrained`."""

import json
import os
import pickle
import signal
from pathlib import Path

import fsspec
import lightning.pytorch as L
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, SubmoduleSaver
from lightning_ckpt_hooks.cli import main
from tests.kit import Model, at, count_in, fit, flip_bit, load, names, our_warnings
from tests.loading.test_checkpoint_loader import loaded
from tests.loading.test_modules_decide import with_part
from tests.ranks import launch, on_ranks
from tests.saving.test_delegation import OwnFormat
from tests.sharded import kit as sharded

DEFAULTS = {"logger": True, "enable_progress_bar": True, "enable_model_summary": True}
SCORE = {"monitor": "score", "mode": "max"}


def restoring(**options):
    return IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", **SCORE, restore_best=True, **options)


def test_restore_best_on_all_ranks_and_when_a_finished_job_is_launched_again():
    def work(rank):
        runs = (
            fit(*restoring(), model=Model([1, 9, 5, 0]), max_epochs=3, ckpt_path="last", **DEFAULTS) for _ in range(2)
        )
        return [each.lightning_module.count.item() for each in runs]

    assert (on_ranks(work), count_in("ckpts/last.ckpt")) == ([[8, 8]] * 2, 12)


def test_a_longer_run_goes_on_from_the_last_weights_and_not_from_the_restored_ones():
    fit(*restoring(), model=Model([1, 9, 5])).save_checkpoint("ckpts/mine.ckpt")
    fit(*restoring(), model=Model([1, 9, 5, 0]), ckpt_path="last")
    assert (count_in("ckpts/mine.ckpt"), count_in("ckpts/last.ckpt")) == (8, 16)


@pytest.mark.parametrize("way", ["slim", "plugin", "renamed"])
def test_restore_best_from_other_kinds_of_file(way):
    class Renames(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["tally"] = checkpoint["state_dict"].pop("count")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["count"] = checkpoint["state_dict"].pop("tally")

    model = (Renames if way == "renamed" else Model)([1, 9, 5])
    options = {"save_frozen": False, "save_optimizer": False} if way == "slim" else {}
    fit(*restoring(**options), model=model, plugins=[OwnFormat()] if way == "plugin" else None)
    assert model.count == 8


@pytest.mark.parametrize("kind", sharded.BOTH)
def test_restore_best_of_a_sharded_model(kind):
    def work(rank):
        seen = []
        notes = at("on_validation_end", lambda trainer: seen.append(sharded.whole(trainer, optimizer=False)))
        made = sharded.train(kind, *restoring(), notes)
        return [each == sharded.whole(made, optimizer=False) for each in seen]

    assert on_ranks(work)[0] == [False, True, False]


@pytest.mark.parametrize("scores", [[9, 1, 5], [1, 9, 5]])
def test_the_best_file_has_the_masks_that_were_validated(scores):
    model, seen = Model(scores), []
    model.part = nn.Linear(8, 8)
    note = at("on_validation_end", lambda _: seen.append(model.part.weight.clone()))
    with our_warnings() as messages:
        fit(*restoring(), L.callbacks.ModelPruning("l1_unstructured", amount=0.3), note, model=model)
    assert (model.part.weight.equal(seen[scores.index(9)]), messages) == (True, [])


def test_restore_best_says_when_it_runs_if_the_layers_have_changed():
    merge = at("on_train_end", lambda trainer: delattr(trainer.lightning_module, "part"))
    with pytest.raises(ValueError, match=r"done and saved.*Unexpected keys: 'part.0.weight'.*belongs in `on_fit_end`"):
        fit(*restoring(), merge, model=Model([1, 9, 5]))
    assert count_in("ckpts/last.ckpt") == 12


def test_restore_best_needs_a_file():
    with pytest.raises(ValueError, match="save_top_k=0"):
        restoring(save_top_k=0)
    with our_warnings() as messages:
        assert fit(*restoring(), model=Model([float("nan")])).lightning_module.count == 4
    assert "leaves the last weights" in messages[-1]
    assert pickle.loads(pickle.dumps(restoring()[1]))._restores_best


def mixed():
    part = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    part[1].weight = part[0].weight
    part.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return part


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_casts_take_floating_tensors_and_keep_ties(dtype):
    model, name = with_part(mixed()), str(dtype).removeprefix("torch.")
    fit(IntervalCheckpoint("ckpts"), SubmoduleSaver("ckpts", submodule="part", dtype=dtype), model=model, max_epochs=1)
    assert main(["export", "ckpts", "out.pt", "--latest", "--submodule", "part", "--dtype", name]) == 0
    assert model.part[0].weight.dtype == load("ckpts/last.ckpt")["state_dict"]["count"].dtype == torch.float32
    for found in load("out.pt"), load("ckpts/part-final.pt"):
        torch.testing.assert_close(found, model.part.to(getattr(torch, name)).state_dict(), rtol=0, atol=0)
        assert (found["0.weight"].data_ptr(), found._metadata["2"]) == (found["1.weight"].data_ptr(), {"version": 2})


def test_a_cast_that_overflows_is_an_error(capsys):
    grow = at("on_train_batch_start", lambda trainer: trainer.lightning_module.part[0].bias.fill_(1e6), 5)
    savers = IntervalCheckpoint("ckpts"), SubmoduleSaver("ckpts", submodule="part", dtype="float16")
    with pytest.raises(RuntimeError, match=r"part-epoch=1.pt.*'0.bias' holds 1e\+06, which is too large for float16"):
        fit(*savers, grow, model=(model := Model()), max_epochs=2)
    assert (names()[-1], count_in("ckpts/last.ckpt")) == ("part-epoch=0.pt", 8)
    assert main(["export", "ckpts", "out.pt", "--dtype", "float16"]) == 2
    assert ("too large for float16" in capsys.readouterr().err, os.path.exists("out.pt")) == (True, False)
    with pytest.raises(ValueError, match=r"'part.0.bias' holds"):
        fit(savers[1], model=model, max_epochs=1)
    with pytest.raises(ValueError, match=r"`dtype` must be .*'int8'"):
        SubmoduleSaver(submodule="part", dtype=torch.int8)


class Saveable(nn.Module):
    """It takes no `state_dict`, as the models of diffusers do not."""

    def __init__(self):
        super().__init__()
        self.count, self.config = nn.Parameter(torch.zeros(())), {}

    def save_pretrained(self, folder):
        assert not self.training
        self.config["dtype"] = str(self.count.dtype)
        Path(folder, "config.json").write_text(json.dumps(self.config))
        if self.count == float(os.environ.get("KILL_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        safetensors.torch.save_file(dict(self.named_parameters()), f"{folder}/model.safetensors")


class Holder(Model):
    def __init__(self, scores=(1, 2, 9, 3)):
        super().__init__(scores)
        self.net = nn.ModuleDict({"encoder": Saveable()})
        self.count = self.net.encoder.count


def exporting(folder="ckpts", **options):
    return SubmoduleSaver(folder, submodule="net.encoder", format="pretrained", keep_last=1, **SCORE, **options)


def counts(folder="ckpts"):
    fs, root = fsspec.core.url_to_fs(folder)
    fs.invalidate_cache()
    paths = (each for each in fs.find(root) if each.endswith("model.safetensors") and "/." not in each[len(root) :])
    return {each.split("/")[-2]: safetensors.torch.load(fs.cat(each))["count"].item() for each in paths}


EXPECTED = {"net.encoder-best": 12, "net.encoder-epoch=3": 16, "net.encoder-final": 16}


def test_folders_are_ranked_pruned_mirrored_verified_and_loaded():
    def work(rank):
        fit(exporting(dtype="bfloat16"), CheckpointMirror("mirror"), model=(model := Holder()), **DEFAULTS)
        return model.net.encoder.config

    assert on_ranks(work) == [{}, {}]
    assert (counts(), counts("mirror"), names()) == (EXPECTED, EXPECTED, sorted(EXPECTED))
    assert json.loads(Path("ckpts/net.encoder-best/config.json").read_text()) == {"dtype": "torch.bfloat16"}
    assert loaded("ckpts/net.encoder-best", Holder(()), submodule="net.encoder").count == 16
    assert main(["verify", "ckpts"]) == 0
    flip_bit(
        "ckpts/net.encoder-best/model.safetensors", os.path.getsize("ckpts/net.encoder-best/model.safetensors") - 1
    )
    assert main(["verify", "ckpts"]) == 1


def test_folders_in_a_bucket(s3):
    fit(exporting(s3), model=Holder())
    assert (counts(s3), main(["verify", s3])) == (EXPECTED, 0)


def test_a_kill_in_save_pretrained_leaves_the_earlier_folder_and_a_relaunch_makes_up_for_it():
    def job(kill_at):
        os.environ["KILL_AT"] = str(kill_at)
        fit(IntervalCheckpoint("ckpts"), exporting(), model=Holder(), ckpt_path="last")

    assert launch(lambda _: job(12), 1)[0].exit_code == -9
    assert counts() == {"net.encoder-best": 8, "net.encoder-epoch=1": 8}
    job(-1)
    assert (counts(), [name for name in os.listdir("ckpts") if "tmp" in name]) == (EXPECTED, [])


def test_a_folder_that_the_user_has_added_to_is_not_replaced():
    saver = IntervalCheckpoint("ckpts")
    add = at("on_train_batch_start", lambda _: saver.last_model_path and Path("ckpts/net.encoder-best/mine").touch(), 5)
    fit(saver, exporting(every_n_epochs=0, save_final=False), add, model=Holder((1, 2)))
    assert counts() == {"net.encoder-best": 4, "net.encoder-best-v1": 8}


def test_a_submodule_that_cannot_save_itself_is_refused_before_training():
    with pytest.raises(ValueError, match=r"'net' is a ModuleDict, which has none. Did you mean 'net.encoder'"):
        fit(SubmoduleSaver(submodule="net", format="pretrained"), model=Holder())
    with pytest.raises(ValueError, match="Remove `save_frozen=False`"):
        fit(exporting(save_frozen=False), model=Holder())


TOKENS = torch.arange(8).view(2, 4)


class Language(L.LightningModule):
    def __init__(self, with_peft):
        import peft
        import transformers

        super().__init__()
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10, bos_token_id=0, eos_token_id=0)
        self.lm, self.outputs = transformers.GPT2LMHeadModel(config), []
        if os.environ.get("LOCAL_RANK", "0") == "0":
            self.lm.save_pretrained("base")
        if with_peft:
            self.lm = peft.get_peft_model(self.lm, peft.LoraConfig(r=2, fan_in_fan_out=True))

    def configure_model(self):
        if self.device_mesh is not None:
            torch.distributed.fsdp.fully_shard(self.lm, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return self.lm(TOKENS, labels=TOKENS).loss

    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            self.outputs.append(self.lm(TOKENS).logits)
        self.log("score", [1.0, 2.0, 0.0][self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.1)


@pytest.mark.data
@pytest.mark.parametrize("with_peft", [False, True])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_from_pretrained_gives_the_validated_outputs(with_peft, strategy):
    import peft
    import transformers

    def work(rank):
        options = {"save_frozen": not (with_peft and strategy == "ddp"), **SCORE}
        saver, model = SubmoduleSaver("ckpts", submodule="lm", format="pretrained", **options), Language(with_peft)
        made = sharded.make_trainer(strategy if strategy == "fsdp2" else L.strategies.DDPStrategy(), saver)
        made.fit(model, DataLoader(range(4)), DataLoader(range(2)))
        return [each.tolist() for each in model.outputs]

    outputs = on_ranks(work)[0]
    assert outputs[1] != outputs[2]
    for name, expected in ("best", outputs[1]), ("final", outputs[2]):
        found = transformers.AutoModelForCausalLM.from_pretrained(
            "base" if with_peft else f"ckpts/lm-{name}", use_kernels=False
        )
        found = peft.PeftModel.from_pretrained(found, f"ckpts/lm-{name}") if with_peft else found
        assert found.eval()(TOKENS).logits.tolist() == expected


@pytest.mark.data
def test_a_cast_folder_names_its_dtype_and_holds_weights_that_were_swapped_in():
    import transformers

    model = Language(with_peft=False)
    swaps = [at(f"on_validation_{end}", lambda _: model.lm.lm_head.weight.data.neg_()) for end in ("start", "end")]
    saver = SubmoduleSaver("ckpts", submodule="lm", format="pretrained", dtype="bfloat16", **SCORE)
    fit(saver, *swaps, model=model, val=1, max_epochs=2)
    found = transformers.AutoModelForCausalLM.from_pretrained("ckpts/lm-best", use_kernels=False)
    assert (found.dtype, found.config.architectures) == (torch.bfloat16, ["GPT2LMHeadModel"])
    assert torch.equal(found.lm_head.weight, -model.lm.lm_head.weight.bfloat16())
    assert model.lm.config.dtype == "float32"
