import functools
import http.server
import os
import threading

import lightning.pytorch as L
import pytest
import safetensors.torch
import torch
from lightning.pytorch import callbacks

from lightning_ckpt_hooks import CheckpointLoader, IntervalCheckpoint, SubmoduleSaver
from tests.directory.test_folder import Trap
from tests.kit import Model, batches, fit, flip_bit, names, our_warnings, trainer
from tests.ranks import launch, on_ranks


class WithMomentum(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.count], lr=1.0, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def source():
    torch.manual_seed(1)
    return {**Model().state_dict(), "count": torch.tensor(50.0)}


def prefixed(prefix, inner=""):
    return {prefix + key.replace("part.", f"part.{inner}"): value for key, value in source().items()}


def loaded(path, model=None, **options):
    model = model or Model()
    fit(CheckpointLoader(path, **options), model=model, max_epochs=1)
    return model


@pytest.mark.parametrize(
    "content",
    [
        source,
        lambda: {"state_dict": source()},
        lambda: {"model": prefixed("module."), "last_iter": 3},
        lambda: prefixed("_orig_mod.module.", "_orig_mod."),
    ],
)
def test_the_forms_that_files_have(content):
    torch.save(content(), "w.pth")
    assert loaded("w.pth").count == 54
    part = loaded("w.pth", submodule="part")
    assert (part.count, part.part[0].bias.tolist()) == (4, source()["part.0.bias"].tolist())


@pytest.mark.parametrize("form", ["pt", "safetensors"])
def test_an_export_into_a_compiled_submodule_on_two_ranks(form):
    trained = Model()
    fit(SubmoduleSaver("ckpts", submodule="part", format=form), model=trained, max_epochs=1)

    def work(rank):
        model = Model()
        model.part = torch.compile(model.part, backend="eager")
        return loaded(f"ckpts/part-final.{form}", model, submodule="part").part._orig_mod[0].bias.tolist()

    assert on_ranks(work) == [trained.part[0].bias.tolist()] * 2


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_by_http(name):
    (torch.save if name == "w.pt" else safetensors.torch.save_file)(source(), name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert loaded(f"http://127.0.0.1:{server.server_port}/{name}?download=1").count == 54
            with pytest.raises(FileNotFoundError, match=r"none\.pt"):
                loaded(f"http://127.0.0.1:{server.server_port}/none.pt")
        finally:
            server.shutdown()


def test_resume_goes_on_from_a_lightning_checkpoint():
    straight, resumed = WithMomentum(), WithMomentum()
    fit(IntervalCheckpoint("ckpts"), model=straight, max_epochs=3)
    made = fit(CheckpointLoader("ckpts/epoch=0-step=4.ckpt", resume=True), model=resumed, max_epochs=3)
    assert (made.global_step, resumed.count) == (12, straight.count)


def test_resume_restores_what_ckpt_path_does():
    class Data(L.LightningDataModule):
        state = None

        def train_dataloader(self):
            return batches(4)

        def state_dict(self):
            return {"read": 7}

        def load_state_dict(self, state):
            self.state = state

    class Renames(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["tally"] = checkpoint["state_dict"].pop("count")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["count"] = checkpoint["state_dict"].pop("tally")

    trainer(IntervalCheckpoint("ckpts"), max_epochs=1).fit(Renames(), Data())
    model, data = Renames(), Data()
    made = trainer(CheckpointLoader("ckpts/last.ckpt", resume=True), IntervalCheckpoint("next"), max_epochs=2)
    made.fit(model, data, ckpt_path="last")
    assert (model.count, data.state, names("next")) == (8, {"read": 7}, ["epoch=1-step=8.ckpt", "last.ckpt"])


def test_resume_with_keys_that_do_not_match():
    fit(IntervalCheckpoint("ckpts"), model=Model(ballast=2), max_epochs=1)
    with pytest.raises(ValueError, match="Other shapes"):
        fit(CheckpointLoader("ckpts/last.ckpt", resume=True), max_epochs=2)
    with our_warnings() as messages:
        made = fit(CheckpointLoader("ckpts/last.ckpt", resume=True, strict=False), max_epochs=2)
    assert (made.lightning_module.count, ["loaded in part" in each for each in messages]) == (8, [True])


def test_resume_takes_the_last_iter_of_a_di_engine_file():
    model = WithMomentum()
    optimizer = fit(model=model, max_epochs=1).optimizers[0]
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "last_iter": 100}, "iteration_100.pth.tar"
    )

    def work(rank):
        loader = CheckpointLoader("iteration_100.pth.tar", resume=True)
        made = fit(loader, IntervalCheckpoint("ckpts", every_n_train_steps=50), model=WithMomentum(), max_steps=101)
        return made.optimizers[0].state_dict()["state"][0]["momentum_buffer"].item()

    assert on_ranks(work) == [-1.9375] * 2
    assert names() == ["epoch=0-step=101.ckpt", "last.ckpt"]


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="not in this Lightning")
def test_weight_averaging_starts_from_the_loaded_weights():
    torch.save(source(), "w.pt")
    late, model = callbacks.WeightAveraging(), Model()
    late.should_update = lambda **when: False
    fit(CheckpointLoader("w.pt"), late, model=model, max_epochs=1)
    assert model.count == 50


def test_it_stands_aside_when_the_trainer_resumes():
    torch.save(source(), "w.pt")
    for epochs in 1, 2:
        model = Model()
        fit(CheckpointLoader("w.pt"), IntervalCheckpoint("ckpts"), model=model, max_epochs=epochs, ckpt_path="last")
        torch.save({}, "w.pt")
    assert model.count == 58


def test_a_mismatch_lists_the_keys_on_every_rank():
    torch.save(
        {"count": torch.tensor(50.0), "ballast": torch.ones(3), "part.0.bias": torch.ones(2), "extra": torch.ones(1)},
        "w.pt",
    )
    words = "Missing keys: 'part.0.weight'. Unexpected keys: 'extra'. Other shapes: 'ballast: [3] for [0]'."
    assert [words in str(each.error) for each in launch(lambda rank: loaded("w.pt"))] == [True, True]
    with our_warnings() as messages:
        assert loaded("w.pt", strict=False).count == 54
    assert [words in each for each in messages] == [True]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ({"model": {"other": torch.ones(1)}}, {"strict": False}, "does not fit"),
        ({"state_dict": {}, "trap": Trap()}, {}, "weights_only=True"),
        ([1], {}, "Expected a state dict"),
        ({"count": torch.ones(())}, {"resume": True}, "no step count"),
        ({"state_dict": {}, "global_step": 1}, {"resume": True}, "0 optimizers"),
        ({"count": torch.ones(9999)}, {"damage": True}, "damaged"),
    ],
)
def test_bad_files(content, options, words):
    torch.save(content, "w.pt")
    if options.pop("damage", False):
        flip_bit("w.pt")
    with pytest.raises((ValueError, RuntimeError), match=words):
        loaded("w.pt", **options)
    assert not os.path.exists("sprung")
