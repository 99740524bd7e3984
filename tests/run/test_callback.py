"""Subclasses of our callbacks, strangers beside them, and the group that they share."""

import os

import lightning.pytorch as L
import pytest
import torch.distributed as dist

import lightning_ckpt_hooks as hooks
from tests.kit import Crash, Model, at, counted_collectives, crash_after, fit, names
from tests.ranks import join_group, launch, on_ranks

HOOKS = [name for name in vars(L.Callback) if name.startswith(("on_", "setup", "teardown"))]


def nothing(*args, **kwargs):
    pass


@pytest.mark.parametrize("through", ["subclass", "mixin"])
def test_savers_that_override_every_hook_without_super_save_prune_and_resume(through):
    def deaf(kind):
        methods = dict.fromkeys(HOOKS, nothing)
        if through == "mixin":
            return type("Deaf", (type("Mixin", (), methods), kind), {})
        return type("Deaf", (kind,), methods)

    def run(*others):
        savers = (
            deaf(hooks.IntervalCheckpoint)("ckpts", keep_last=1),
            deaf(hooks.BestCheckpoint)("ckpts", monitor="score", mode="max", filename="best"),
            deaf(hooks.SubmoduleSaver)("ckpts", submodule="part", every_n_epochs=0),
        )
        return fit(*others, *savers, model=Model([1, 9, 2]), ckpt_path="last")

    with pytest.raises(Crash):
        run(crash_after(9))
    assert run().ckpt_path.endswith("epoch=1-step=8.ckpt")
    assert names() == ["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt", "part-final.pt"]
    assert not os.path.exists("ckpts/.ckpt-hooks.lock")


def test_a_subclass_may_choose_its_folder_in_setup():
    class Chooses(hooks.IntervalCheckpoint):
        def setup(self, trainer, pl_module, stage):
            self.dirpath = "chosen"
            super().setup(trainer, pl_module, stage)

    fit(Chooses("ckpts"), max_epochs=1)
    assert (os.listdir(), names("chosen")) == (["chosen"], ["epoch=0-step=4.ckpt", "last.ckpt"])


def test_a_setup_that_was_replaced_on_the_instance_is_named():
    saver = hooks.IntervalCheckpoint("ckpts")
    saver.setup = nothing
    with pytest.raises(RuntimeError, match=r"IntervalCheckpoint\.setup"):
        fit(saver, max_epochs=1)


def test_a_saver_that_is_not_in_the_trainers_list_is_refused():
    saver = hooks.IntervalCheckpoint("ckpts")
    with pytest.raises(ValueError, match="IntervalCheckpoint must itself stand in the Trainer's list"):
        fit(L.callbacks.LambdaCallback(setup=saver.setup), max_epochs=1)


def test_a_strangers_private_names_mean_nothing_to_us():
    ours = {name for kind in hooks.IntervalCheckpoint.__mro__ for name in vars(kind) if name.startswith("_")}
    taken = {name for name in {"_join", *ours} if not name.startswith("__") and not hasattr(L.Callback, name)}
    stranger = type("Stranger", (L.Callback,), dict.fromkeys(taken, lambda *_: 1 / 0))()
    fit(stranger, hooks.IntervalCheckpoint("ckpts"), max_epochs=1, ckpt_path="last")
    assert names() == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert hooks.describe_callbacks([stranger]) == "1. Stranger  no hooks"


def test_a_group_that_cannot_connect_names_the_variable():
    def work(rank):
        join_group()
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)

    for outcome in launch(work):
        assert "Set GLOO_SOCKET_IFNAME" in str(outcome.error)
        assert "It is no-such-card" in str(outcome.error)


def test_callbacks_that_need_no_group_make_none():
    def work(rank):
        dist.new_group = None
        return fit(
            hooks.FunctionHook(nothing, position="after_iter"), hooks.SamplerEpochSetter(), max_epochs=1
        ).global_step

    assert on_ranks(work) == [4, 4]


def test_the_collectives_of_a_quiet_step_and_of_a_save():
    def work(rank):
        marks = []
        with counted_collectives() as calls:
            mark = at("on_train_batch_start", lambda _: marks.append(len(calls)))
            fit(mark, hooks.IntervalCheckpoint("ckpts", every_n_train_steps=3), train=9, max_steps=5)
        return calls[marks[1] : marks[2]], calls[marks[2] : marks[3]]

    assert on_ranks(work) == [(["all_reduce"], ["broadcast_object_list"] * 3 + ["all_reduce"])] * 2
