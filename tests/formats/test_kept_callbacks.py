"""Files in which earlier releases pickled their callbacks, with private classes that have since moved."""

import importlib
import pickle
import re
import shutil
import sys
import zipfile

import pytest
import torch

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks.cli import main
from tests.formats.jobs import KeepsCallbacks, kept_callbacks
from tests.kit import LIGHTNING, ROOT, Model, batches, fit, load, names, trainer

pytestmark = pytest.mark.skipif(LIGHTNING < (2, 6), reason="the files hold an EarlyStopping of Lightning 2.6")


def modules_in(path):
    with zipfile.ZipFile(path) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {each.decode() for each in re.findall(rb"c(lightning_ckpt_hooks[\w.]*)\n", data)}


@pytest.fixture(params=["1", "0.2.0"], autouse=True)
def stored(request, monkeypatch):
    """Nothing can import the modules that the files name."""
    shutil.copytree(ROOT / "tests/formats" / request.param / "kept-callbacks", "ckpts", copy_function=shutil.copy)
    for name in "cli.converting", "formats.weights", "formats.serialize", "formats.state_dicts":
        importlib.import_module(f"lightning_ckpt_hooks.{name}")
    for name in hooks.__all__:
        monkeypatch.setitem(vars(hooks), name, getattr(hooks, name))
    private = modules_in("ckpts/last.ckpt")
    assert len(private) > 10
    for name in private:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError):
        torch.load("ckpts/last.ckpt", weights_only=False)


def test_last_goes_on():
    model = KeepsCallbacks(kept_callbacks())
    trainer(*model.hparams.callbacks, max_epochs=4).fit(
        model, batches(4), batches(1), ckpt_path="last", weights_only=False
    )
    assert model.count.item() == 16
    assert names() == ["best.ckpt", "epoch=3-step=16.ckpt", "last.ckpt", "part-final.safetensors"]
    assert modules_in("ckpts/last.ckpt") == {"lightning_ckpt_hooks"}


@pytest.mark.parametrize(("resume", "step"), [(False, 1), (True, 9)])
def test_checkpoint_loader(resume, step):
    model = Model()
    fit(hooks.CheckpointLoader("ckpts/last.ckpt", resume=resume, weights_only=False), model=model, max_steps=step)
    assert model.count.item() == 9


def test_the_commands():
    assert main(["verify", "ckpts"]) == main(["ls", "ckpts"]) == main(["export", "ckpts", "best.pt"]) == 0
    assert load("best.pt")["count"].item() == 8
    assert main(["average", "ckpts", "mean.ckpt", "--unsafe-unpickle"]) == 0
    assert modules_in("mean.ckpt") <= {"lightning_ckpt_hooks"}


def test_an_upgraded_file_gives_a_model_whose_callbacks_train_again(capsys):
    assert main(["upgrade", "ckpts/best.ckpt", "new.ckpt"]) == 1
    assert "--unsafe-unpickle" in capsys.readouterr().err
    assert main(["upgrade", "ckpts/best.ckpt", "./ckpts/best.ckpt", "--unsafe-unpickle", "--force"]) == 2
    assert main(["upgrade", "ckpts/best.ckpt", "new.ckpt", "--unsafe-unpickle"]) == 0
    assert modules_in("new.ckpt") == {"lightning_ckpt_hooks"}
    model = KeepsCallbacks.load_from_checkpoint("new.ckpt", weights_only=False)
    assert model.count.item() == 8
    for loaded, built in zip(model.hparams.callbacks[:-1], kept_callbacks()[:-1], strict=True):
        arguments = [{**each._arguments(), "dirpath": None} for each in (loaded, built)]
        assert (type(loaded), arguments[0]) == (type(built), arguments[1])
    others = pickle.loads(pickle.dumps(model.hparams.callbacks[3:]))  # The savers name the folder of their time.
    fit(*others, model=model, max_epochs=2)
    assert model.count.item() == 16
