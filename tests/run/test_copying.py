"""A copy or a pickle of a callback is its arguments."""

import copy
import doctest
import pickle
import re

import lightning.pytorch as L
import pytest
import torch

import lightning_ckpt_hooks as hooks
from tests.formats.jobs import KeepsCallbacks, kept_callbacks
from tests.kit import Model, at, batches, fit, names, our_warnings
from tests.ranks import on_ranks

CALLBACKS = [name for name in hooks.__all__ if name[0].isupper()]


def every_kind():
    torch.save(Model().state_dict(), "start.pt")
    others = hooks.CheckpointLoader("start.pt"), hooks.CheckpointMirror("mirror"), hooks.TensorBoardStats(log_dir="tb")
    return [*kept_callbacks(), *others, hooks.ExactValidation()]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_from_mid_run_name_public_classes_alone_and_work_in_another_trainer(duplicate, size):
    callbacks = every_kind()
    assert {type(each).__name__ for each in callbacks} == {*CALLBACKS, "EarlyStopping"}

    def work(rank):
        copies = []
        look = at("on_train_batch_end", lambda _: copies.extend([duplicate(callbacks), pickle.dumps(callbacks, 2)]), 6)
        fit(*callbacks, look, model=Model([1, 3]))
        modules = set(re.findall(rb"c(lightning_ckpt_hooks[\w.]*)\n", copies[1]))
        return modules, fit(*copies[0], model=Model([1, 3, 4]), ckpt_path="last").global_step

    assert on_ranks(work, size) == [({b"lightning_ckpt_hooks"}, 12)] * size
    assert names() == ["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt", "part-final.safetensors"]


def test_a_copy_knows_nothing_of_the_run_and_keeps_what_a_subclass_adds():
    class Tagged(hooks.BestCheckpoint):
        def __init__(self, tag):
            super().__init__("ckpts", monitor="score", mode="max")
            self.tag = tag

    saver = Tagged("mine")
    saver.save_top_k = 2
    fit(saver, model=Model([1, 3]))
    made = copy.deepcopy(saver)
    assert (type(made), made.tag, made.save_top_k, made.best_model_score) == (Tagged, "mine", 2, None)


def test_a_model_from_a_file_trains_on_with_the_callbacks_in_its_hyperparameters():
    model = KeepsCallbacks(kept_callbacks())
    with our_warnings():  # Of the functions and the stock callback, which `weights_only=True` refuses.
        fit(*model.hparams.callbacks, model=model, max_epochs=2)
    stored = torch.load("ckpts/last.ckpt", weights_only=False)["hyper_parameters"]
    loaded = KeepsCallbacks(**stored)
    L.Trainer(max_epochs=3, accelerator="cpu", callbacks=loaded.hparams.callbacks).fit(loaded, batches(4), batches(1))
    assert loaded.count.item() == 12
    assert "epoch=2-step=12.ckpt" in names()


def test_our_savers_among_the_hyperparameters_resume_under_weights_only():
    def run(epochs):
        model = KeepsCallbacks(kept_callbacks()[:2])
        with our_warnings() as messages:
            fit(*model.hparams.callbacks, model=model, max_epochs=epochs, ckpt_path="last")
        return model.count.item(), messages

    assert [run(1), run(3)] == [(4, []), (12, [])]


@pytest.mark.parametrize("name", CALLBACKS)
def test_the_example_in_the_docstring(name):
    """pytest passes over a class whose `__module__` is not where it is defined."""
    kind = getattr(hooks, name)
    test = doctest.DocTestParser().get_doctest(kind.__doc__, {name: kind}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(test)
    assert (failed, tried > 0) == (0, True)
