"""Subclasses of our callbacks, strangers beside them, and the group that they share."""

import copy
import os

import lightning.pytorch as L
import pytest
import torch.distributed as dist

import lightning_ckpt_hooks as hooks
from tests.kit import Crash, Model, at, batches, count_in, counted_collectives, crash_after, fit, names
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

    for epochs in 1, 2:
        made = fit(hooks.LogReducer(), Chooses("ckpts", keep_last=1), max_epochs=epochs, ckpt_path="last")
    assert made.ckpt_path.endswith("chosen/epoch=0-step=4.ckpt")
    assert (os.listdir(), names("chosen")) == (["chosen"], ["epoch=1-step=8.ckpt", "last.ckpt"])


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


@pytest.mark.parametrize("val", [None, 1])
def test_the_collectives_of_a_quiet_step_and_of_a_save(val):
    def work(rank):
        marks = []
        with counted_collectives() as calls:
            mark = at("on_train_batch_start", lambda _: marks.append(len(calls)))
            fit(mark, hooks.IntervalCheckpoint("ckpts", every_n_train_steps=3), train=9, val=val, max_steps=5)
        return calls[marks[1] : marks[2]], calls[marks[2] : marks[3]]

    of_buffers = ["broadcast_object_list"] if val else []  # A validation may have parted the ranks' buffers.
    save = ["broadcast_object_list", "all_reduce", *of_buffers, "gather_object", "all_reduce"]
    assert on_ranks(work) == [(["all_reduce"], save)] * 2


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end", "on_fit_end"])
def test_a_hook_may_test_in_the_middle_of_a_fit(hook, size):
    def work(rank):
        results = []

        def test(made):
            state, hook_name, step = copy.copy(made.state), made.lightning_module._current_fx_name, made.global_step
            if step == 12:
                results.extend(made.test(dataloaders=batches(1), ckpt_path="best", verbose=False))
                made.lightning_module.count.data.fill_(step)
                if hook == "on_train_epoch_end":  # Lightning leaves it to the hook to put the Trainer back.
                    made.state, made.lightning_module._current_fx_name = state, hook_name

        ours = [
            hooks.IntervalCheckpoint("ckpts", keep_last=1),
            hooks.BestCheckpoint("ckpts", monitor="score", mode="max", filename="best"),
            hooks.LogReducer(),
            hooks.SamplerEpochSetter(),
            hooks.ExactResume(),
        ]
        made = fit(at(hook, test), *ours, model=Model([1, 9, 2]))
        return results + made.test(dataloaders=batches(1), ckpt_path="best", verbose=False)

    assert on_ranks(work, size) == [[{"count": 8}] * 2] * size
    assert (names(), count_in("ckpts/last.ckpt")) == (["best.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"], 12)
    assert not os.path.exists("ckpts/.ckpt-hooks.lock")


def test_a_saver_that_never_heard_of_the_exception_can_be_used_again():
    saver = hooks.IntervalCheckpoint("ckpts", keep_last=1)
    with pytest.raises(ZeroDivisionError):
        fit(at("on_exception", lambda _: 1 / 0), crash_after(5), saver, max_epochs=2)
    assert fit(saver, max_epochs=2, ckpt_path="last").ckpt_path.endswith("step=4.ckpt")
    assert names() == ["epoch=1-step=8.ckpt", "last.ckpt"]
