import os

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn

from lightning_ckpt_hooks import IntervalCheckpoint, SubmoduleSaver
from tests.kit import Model, fit, flip_bit, load, names, trainer
from tests.ranks import on_ranks


def encoder():
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    layers[2].weight = layers[0].weight
    return layers.requires_grad_(False)


class Vision(Model):
    def __init__(self, scores=()):
        super().__init__(scores)
        self.vision_module = nn.ModuleDict({"encoder": encoder()})

    def on_train_batch_end(self, *args):
        dict(self.named_parameters())[self.bias_name()].data.fill_(self.global_step)

    def bias_name(self):
        return next(name for name, _ in self.named_parameters() if "encoder" in name and name.endswith("bias"))


def exported_step(path):
    plain = encoder()
    plain.load_state_dict(safetensors.torch.load_file(path) if path.endswith("tensors") else load(path), strict=True)
    return plain[0].bias[0].item()


@pytest.mark.parametrize("form", ["pt", "safetensors"])
def test_epoch_final_and_best_files_on_two_ranks(form):
    def work(rank):
        saver = SubmoduleSaver(
            "ckpts", submodule="vision_module.encoder", keep_last=2, monitor="score", mode="max", format=form
        )
        fit(saver, model=Vision([[9, 5, 0], [0, 5, 1]][rank]))

    on_ranks(work)
    found = {name.split("-")[1].removesuffix(f".{form}"): exported_step(f"ckpts/{name}") for name in names()}
    assert found == {"best": 8, "epoch=1": 8, "epoch=2": 12, "final": 12}
    assert all(name.startswith("vision_module.encoder-") for name in names())


def test_no_wrapper_prefix_at_any_depth():
    model = Vision()
    inner = model.vision_module["encoder"]
    inner[0], inner[1] = torch.compile(inner[0], backend="eager"), nn.DataParallel(inner[1])
    model.vision_module["encoder"] = torch.compile(inner, backend="eager")
    model.vision_module = torch.compile(model.vision_module, backend="eager")
    fit(
        SubmoduleSaver("ckpts", submodule=["vision_module.encoder", "part"], every_n_epochs=0),
        model=model,
        max_epochs=1,
    )
    assert names() == ["part-final.pt", "vision_module.encoder-final.pt"]
    assert exported_step("ckpts/vision_module.encoder-final.pt") == 4


def test_a_child_that_is_named_module_keeps_its_name():
    model = Model()
    model.outer = nn.ModuleDict({"module": nn.Linear(1, 1)})
    fit(SubmoduleSaver("ckpts", submodule="outer"), model=model, max_epochs=1)
    assert list(load("ckpts/outer-final.pt")) == ["module.weight", "module.bias"]


def test_a_part_that_the_module_leaves_out_of_its_checkpoints():
    class Slim(Vision):
        def state_dict(self, *args, **kwargs):
            return {"count": self.count.detach()}

    fit(SubmoduleSaver("ckpts", submodule="vision_module.encoder"), model=Slim(), max_epochs=1)
    assert exported_step("ckpts/vision_module.encoder-final.pt") == 4


def test_a_wrong_path_fails_before_training_and_lists_the_children():
    made = trainer(SubmoduleSaver("ckpts", submodule="vision_module.encodr"), max_epochs=1)
    with pytest.raises(ValueError, match=r"'vision_module' has no child 'encodr'. Its children: 'encoder'"):
        made.fit(Vision(), [0])
    assert made.global_step == 0
    assert not os.path.exists("ckpts")


def test_layer_versions_are_kept():
    model = Vision()
    model.vision_module["encoder"] = torch.compile(encoder(), backend="eager")
    fit(SubmoduleSaver("ckpts", submodule="vision_module.encoder"), model=model, max_epochs=1)
    assert load("ckpts/vision_module.encoder-final.pt")._metadata == encoder().state_dict()._metadata


def test_a_damaged_best_export_is_named_and_two_savers_keep_their_files():
    def run(epochs):
        savers = [
            SubmoduleSaver("ckpts", submodule="vision_module.encoder", every_n_epochs=0, monitor="score", mode="max"),
            SubmoduleSaver("ckpts", submodule="part", keep_last=epochs),
        ]
        fit(*savers, IntervalCheckpoint("other"), model=Vision([9, 1]), max_epochs=epochs, ckpt_path="last")

    run(1)
    flip_bit("ckpts/vision_module.encoder-best.pt")
    with pytest.warns(UserWarning, match=r"encoder-best\.pt is damaged"):
        run(2)
    assert [name for name in names() if "-v1" in name] == ["vision_module.encoder-best-v1.pt"]


def test_the_trainer_still_writes_its_default_checkpoint():
    made = fit(SubmoduleSaver("ckpts", submodule="part"), max_epochs=1, enable_checkpointing=True)
    assert type(made.checkpoint_callback) is ModelCheckpoint
    assert names("checkpoints") == ["epoch=0-step=4.ckpt"]


def test_the_best_export_carries_over_a_resume():
    def run(epochs, **options):
        saver = SubmoduleSaver(
            "ckpts",
            submodule="vision_module.encoder",
            every_n_epochs=0,
            monitor="score",
            mode="max",
            format="safetensors",
        )
        fit(saver, ModelCheckpoint("stock", filename="m"), model=Vision([1, 5, 2, 3]), max_epochs=epochs, **options)

    run(2)
    run(4, ckpt_path="stock/m.ckpt")
    assert {name: exported_step(f"ckpts/{name}") for name in names()} == {
        "vision_module.encoder-best.safetensors": 8,
        "vision_module.encoder-final.safetensors": 16,
    }


def test_the_final_export_has_the_weights_that_averaging_swaps_in():
    model = Model()
    model.on_train_epoch_start = lambda: model.part[0].bias.data.fill_(model.current_epoch)
    fit(SubmoduleSaver("ckpts", submodule="part"), StochasticWeightAveraging(1.0, 1), model=model, max_epochs=4)
    assert model.part[0].bias[0] != 3
    assert torch.equal(load("ckpts/part-final.pt")["0.bias"], model.part[0].bias)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"monitor": "x"}, "mode"),
        ({"mode": "max"}, "monitor"),
        ({"format": "onnx"}, "format"),
        ({"submodule": []}, "submodule"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        SubmoduleSaver(**{"submodule": "a", **options})
