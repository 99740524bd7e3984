"""Each rank writes its own shards in the background, into the folder that the strategy would write."""

import errno
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, latest_checkpoint, list_checkpoints
from lightning_ckpt_hooks.filesystems import durable
from tests.kit import OWN_FILES, at, names, our_warnings, send
from tests.ranks import HANG_SECONDS, launch, on_ranks
from tests.sharded.kit import BOTH, Net, as_lists, data, make_trainer, stored, train, weights_in, whole

PARTS = [".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"]


def savers(**options):
    return IntervalCheckpoint("ckpts", keep_last=1, **options), BestCheckpoint("ckpts", monitor="score", mode="max")


def without_statistics(state):
    """Of a buffer that differs between the ranks, torch saves any rank's, and we save rank 0's."""
    return {name: {key: each for key, each in part.items() if "running" not in key} for name, part in state.items()}


def before_writes(action):
    """In this rank's process, call `action(path)` before each write to a disk."""
    write = durable.FullWriter.write
    durable.FullWriter.write = lambda stream, data: action(stream._stream.name) or write(stream, data)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("kind", [*BOTH, "tp"])
def test_the_folder_is_the_strategys_own_and_stock_lightning_resumes_from_it(kind, background):
    def work(rank):
        stock = L.callbacks.ModelCheckpoint("stock", save_top_k=-1)
        with our_warnings() as messages:
            train(kind, *savers(background=background), stock, max_epochs=2)
        ends = [whole(train(kind, ckpt_path=f"{each}/epoch=1-step={step}.ckpt")) for each in ("stock", "ckpts")]
        return without_statistics(ends[0]) == without_statistics(ends[1]), messages

    step = 16 if kind == "tp" else 8
    assert on_ranks(work) == [(True, [])] * 2
    name = f"epoch=1-step={step}.ckpt"
    assert names() == [f"best-epoch=1-step={step}-score=3.0000.ckpt", name, "last.ckpt"]
    assert sorted(os.listdir(f"ckpts/{name}")) == sorted(os.listdir(f"stock/{name}")) == PARTS
    ours, theirs = as_lists(stored(f"ckpts/{name}")), as_lists(stored(f"stock/{name}"))
    assert without_statistics(ours) == without_statistics(theirs)
    heads = [torch.load(f"{each}/{name}/meta.pt", weights_only=True) for each in ("ckpts", "stock")]
    assert heads[0].keys() == heads[1].keys()
    assert sorted(os.listdir("ckpts"))[:-3] == OWN_FILES


@pytest.mark.parametrize("kind", BOTH)
def test_training_goes_on_under_the_write_and_the_folder_holds_its_own_step(kind):
    def work(rank):
        trained, seen, threads = threading.Event(), {}, []
        before_writes(lambda path: path.endswith(".distcp") and not trained.wait(HANG_SECONDS))

        def noted(name, call, *args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                threads.append(name != "send" or args[2] is dist.group.WORLD)
            return call(*args, **kwargs)

        for name in "all_reduce", "all_gather_object", "gather_object", "broadcast_object_list", "barrier", "send":
            setattr(dist, name, partial(noted, name, getattr(dist, name)))
        hooks = [
            at("on_train_batch_start", lambda t: seen.update(whole(t, optimizer=False)), step=4),
            at("on_train_batch_start", lambda t: seen.update(names=names()) or dist.barrier() or trained.set(), step=7),
        ]
        train(kind, IntervalCheckpoint("ckpts"), *hooks, max_epochs=2)
        return seen, set(threads)

    (seen, on_training_group), _ = on_ranks(work)
    assert (seen["names"], on_training_group) == ([], {False})
    assert weights_in("ckpts/epoch=0-step=4.ckpt") == seen["weights"]


def test_the_plan_is_worked_out_again_only_when_the_state_has_changed_its_shape():
    def work(rank):
        from lightning_ckpt_hooks.formats.dcp_write import GlobalPlan

        model, made, make = Net([0] * 4), [], GlobalPlan.__init__
        GlobalPlan.__init__ = lambda *args: made.append(1) or make(*args)
        model.register_buffer("bank", torch.arange(2))
        grow = at("on_train_batch_start", lambda _: setattr(model, "bank", torch.arange(5)), step=8)
        stock = L.callbacks.ModelCheckpoint("stock", save_top_k=-1)
        train("fsdp2", IntervalCheckpoint("ckpts", keep_last=4), stock, grow, model=model, max_epochs=4)
        return len(made)

    assert on_ranks(work) == [2, 0]
    for name, size in zip(names("stock"), [2, 2, 5, 5], strict=True):
        ours, theirs = as_lists(stored(f"ckpts/{name}")), as_lists(stored(f"stock/{name}"))
        assert ours["state_dict"]["bank"] == list(range(size))
        assert without_statistics(ours) == without_statistics(theirs)


def test_best_and_interval_on_one_step_are_one_write_and_files_of_their_own():
    def work(rank):
        written = set()
        before_writes(written.add)
        train("fsdp2", *savers(), model=Net([1, 2, 3]))
        return len([each for each in written if each.endswith(".distcp")])

    assert on_ranks(work) == [3, 3]
    best, interval, last = (Path("ckpts", name) for name in names())
    for part in PARTS:
        assert len({(each / part).read_bytes() for each in (best, interval, last)}) == 1
        assert len({(each / part).stat().st_ino for each in (best, interval, last)}) == 3
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [(12, 3), (12, None)]
    assert list_checkpoints("ckpts")[0].size == sum((best / part).stat().st_size for part in PARTS)


@pytest.mark.parametrize("renames", [True, False])
def test_a_fixed_name_is_replaced_in_place(renames):
    def work(rank):
        if not renames:
            replace = os.replace
            os.replace = lambda a, b: replace(a, b) if os.path.isfile(a) or os.path.islink(a) else fail(errno.EXDEV)
        train("fsdp2", BestCheckpoint("ckpts", monitor="score", mode="max", filename="best"))

    on_ranks(work)
    assert sorted(os.listdir("ckpts")) == [*OWN_FILES, "best.ckpt"]
    assert [each.step for each in list_checkpoints("ckpts")] == [8]


def fail(number):
    raise OSError(number, os.strerror(number))


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("fault", [fail, die])
@pytest.mark.parametrize(
    ("size", "culprit", "part"), [(2, 0, ".distcp"), (3, 1, ".distcp"), (2, 0, ".metadata"), (2, 0, "meta.pt")]
)
def test_a_fault_on_one_rank_ends_all_and_leaves_the_earlier_checkpoint(fault, size, culprit, part):
    def work(rank):
        if rank == culprit:
            before_writes(lambda path: part in path and os.path.exists("ckpts/last.ckpt") and fault(errno.ENOSPC))
        train("fsdp2", IntervalCheckpoint("ckpts", keep_last=1), samples=12 * size)

    outcomes = launch(work, size)
    assert all(each.exit_code for each in outcomes)
    if fault is fail:
        for each in outcomes:
            assert each.error.errno == errno.ENOSPC
            assert "Could not save" in str(each.error) and "epoch=1-step=8.ckpt" in str(each.error)
    assert names() == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert latest_checkpoint("ckpts").endswith("epoch=0-step=4.ckpt")
    on_ranks(lambda rank: train("fsdp2", IntervalCheckpoint("ckpts", keep_last=1), ckpt_path="last") and None)
    assert sorted(os.listdir("ckpts")) == [*OWN_FILES, "epoch=2-step=12.ckpt", "last.ckpt"]


def test_a_transient_error_on_one_rank_is_tried_again():
    def work(rank):
        faults = [errno.ESTALE] * rank
        before_writes(lambda path: path.endswith(".distcp") and faults and fail(faults.pop()))
        return whole(train("fsdp2", IntervalCheckpoint("ckpts"), max_epochs=1))["weights"]

    assert on_ranks(work)[0] == weights_in(latest_checkpoint("ckpts"))


def test_a_rank_without_memory_for_its_snapshot_ends_all():
    def work(rank):
        if rank:
            from lightning_ckpt_hooks.staging import blocks

            blocks.map_memory = lambda size: (_ for _ in ()).throw(MemoryError("no room"))
        train("fsdp2", IntervalCheckpoint("ckpts"))

    assert ["Could not save step 4: MemoryError: no room" in str(each.error) for each in launch(work)] == [True] * 2


def test_a_rank_that_raises_in_training_first_finishes_its_shards():
    def work(rank):
        before_writes(lambda path: path.endswith(".distcp") and time.sleep(0.5))
        train("fsdp2", IntervalCheckpoint("ckpts"), at("on_train_batch_start", lambda t: 1 / 0, step=4, rank=1))

    assert isinstance(launch(work)[1].error, ZeroDivisionError)
    assert latest_checkpoint("ckpts").endswith("step=4.ckpt")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_start"])
@pytest.mark.parametrize("kind", BOTH)
def test_a_signal_to_one_rank_saves_one_step_on_all(kind, hook):
    def work(rank):
        train(kind, IntervalCheckpoint("ckpts", every_n_epochs=9), at(hook, send(), 4 if "val" in hook else 5, rank=1))

    assert [each.exit_code for each in launch(work)] == [143, 143]
    assert [each.step for each in list_checkpoints("ckpts")] == [4 if "val" in hook else 7]
    assert latest_checkpoint("ckpts")


def test_stop_after_saves_and_exits():
    def work(rank):
        slow = at("on_train_batch_end", lambda t: time.sleep(0.2))
        train(
            "fsdp2",
            IntervalCheckpoint("ckpts", every_n_epochs=99, stop_after=1),
            slow,
            model=Net([0] * 99),
            max_epochs=99,
        )

    assert [each.exit_code for each in launch(work)] == [75, 75]
    assert len(list_checkpoints("ckpts")) == 1 and latest_checkpoint("ckpts")


def own_part(weight):
    return weight.to_local() if hasattr(weight, "to_local") else weight.data


@pytest.mark.parametrize("kind", BOTH)
def test_a_shard_that_diverges_on_one_rank_marks_the_folder(kind):
    def spoil(trainer):
        with torch.no_grad():
            own_part(trainer.optimizers[0].param_groups[0]["params"][0]).view(-1)[-1:] = torch.inf

    def work(rank):
        model = Net([1, 2, 3])
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        model.floor = torch.nn.Linear(1, 2, bias=False).requires_grad_(False)
        model.floor.weight[1] = -torch.inf  # On purpose, and in the last rank's shard.
        with our_warnings() as messages:
            train(kind, *savers(), at("on_train_epoch_end", spoil, step=8, rank=1), model=model, max_epochs=2)
        return messages

    messages, others = on_ranks(work)
    assert (["'body.0.weight' is not finite at step 8" in each for each in messages], others) == ([True], [])
    assert [(each.step, each.resumable) for each in list_checkpoints("ckpts")] == [(4, True), (4, True), (8, False)]


@pytest.mark.parametrize("kind", BOTH)
def test_a_best_folder_without_the_optimizer_is_tested_and_not_resumed(kind):
    def work(rank):
        best = BestCheckpoint("ckpts", monitor="score", mode="max", save_optimizer=False, filename="best")
        made = train(kind, best, IntervalCheckpoint("ckpts"))
        if kind == "fsdp":  # Lightning cannot wrap a model for FSDP twice.
            made = make_trainer(kind, best)
        made.test(made.lightning_module or Net(), data(), ckpt_path="best")
        tested = whole(made, optimizer=False)["weights"]
        with pytest.raises(ValueError, match="no optimizer state"):
            train(kind, IntervalCheckpoint("other"), ckpt_path="ckpts/best.ckpt")
        return tested

    assert on_ranks(work)[0] == weights_in("ckpts/best.ckpt") == weights_in("ckpts/epoch=1-step=8.ckpt")
    assert len(stored("ckpts/best.ckpt")) == len(stored("ckpts/last.ckpt")) - 1 == 1


def test_a_swap_for_validation_is_named():
    def negate(trainer):
        with torch.no_grad():
            for each in trainer.optimizers[0].param_groups[0]["params"]:
                each.neg_()

    def work(rank):
        with our_warnings() as messages:
            train("fsdp2", *savers(), at("on_validation_start", negate), at("on_validation_end", negate))
        return ["swapped other weights in" in each for each in messages]

    assert on_ranks(work) == [[True], []]


def test_a_folder_with_a_users_file_in_it_is_not_pruned():
    def note(trainer):
        trainer.checkpoint_callback.best_model_path  # noqa: B018  It waits for the write.
        Path("ckpts/epoch=0-step=4.ckpt/notes.txt").write_text("keep")

    on_ranks(lambda rank: train("fsdp2", savers()[0], at("on_train_batch_start", note, 5, 0)) and None)
    assert names() == ["epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]


def test_saving_over_one_name_leaves_the_others_alone():
    def work(rank):
        made = train("fsdp2", *savers(), max_epochs=2)
        for name in "last.ckpt", "epoch=1-step=8.ckpt":
            made.save_checkpoint(f"ckpts/{name}", weights_only=True)

    on_ranks(work)
    assert "best-epoch=1" in latest_checkpoint("ckpts")


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_url_is_refused_with_a_pointer_to_the_mirror(as_folder):
    for each in launch(lambda rank: train("fsdp2", IntervalCheckpoint("memory://run"), as_folder=as_folder)):
        assert "CheckpointMirror('memory://run')" in str(each.error)
    assert not os.path.exists("memory:")


def test_a_folder_that_the_ranks_do_not_share_is_refused():
    for each in launch(lambda rank: train("fsdp2", IntervalCheckpoint(f"node-{rank}"))):
        assert "a folder that all ranks share" in str(each.error)
    shutil.rmtree("node-0")
    assert os.listdir("node-1") == []
