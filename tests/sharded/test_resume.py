"""Finding, verifying and resuming sharded folders."""

import os
import shutil
import signal
from pathlib import Path

import fsspec
import lightning.pytorch as L
import pytest
import torch

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointLoader,
    CheckpointMirror,
    ExactResume,
    IntervalCheckpoint,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats import shards
from tests.kit import OWN_FILES, at, fit, flip_bit, names, our_warnings, truncate
from tests.ranks import launch, on_ranks
from tests.sharded.kit import BOTH, Net, data, make_trainer, train, weights_in, whole


def kill_at(step):
    """Once the pending save is done."""

    def kill(trainer):
        trainer.checkpoint_callback.best_model_path  # noqa: B018
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    return at("on_train_batch_start", kill, step)


def exact(kind, folder, *others, model=None, saver=None, **options):
    L.seed_everything(0, verbose=False)
    model, interval = model or Net(), IntervalCheckpoint(folder, every_n_train_steps=3, **saver or {})
    with our_warnings() as messages:
        made = train(kind, ExactResume(), interval, *others, model=model, **{"ckpt_path": "last", **options})
    return whole(made), model.seen, messages


@pytest.mark.parametrize("kind", [*BOTH, "tp"])
def test_a_killed_run_goes_on_bit_for_bit(kind):
    straight = on_ranks(lambda rank: exact(kind, "straight"))
    launch(lambda rank: exact(kind, "ckpts", kill_at(7)))
    for (state, seen, messages), (expected, all_seen, _) in zip(
        on_ranks(lambda r: exact(kind, "ckpts")), straight, strict=True
    ):
        assert (state, seen, messages) == (expected, all_seen[6 * 3 :], [])


def test_a_folder_of_lightnings_own_saver_gives_each_rank_its_buffers():
    def work(rank):
        straight = exact("fsdp2", "straight", L.callbacks.ModelCheckpoint("stock", save_top_k=-1))
        return straight[0], exact("fsdp2", "ckpts", ckpt_path="stock/epoch=1-step=8.ckpt")[0]

    assert [resumed == straight for straight, resumed in on_ranks(work)] == [True, True]


def test_gradients_that_are_pending_are_kept():
    options = {"accumulate_grad_batches": 4, "val_check_interval": 2}

    def work(rank):
        best = BestCheckpoint("best", monitor="score", mode="max", filename="best")
        straight = exact("fsdp2", "straight", best, **options)
        return straight, exact("fsdp2", "ckpts", ckpt_path="best/best.ckpt", **options)

    for (expected, all_seen, _), resumed in on_ranks(work):
        assert resumed == (expected, all_seen[6 * 3 :], [])


@pytest.mark.parametrize("kind", BOTH)
def test_two_ranks_are_resumed_on_three(kind):
    def first(rank):
        state, seen, _ = exact(kind, "ckpts", samples=36, max_steps=3)
        return state, seen

    def second(rank):
        loaded = []
        return *exact(
            kind, "ckpts", at("on_train_start", lambda t: loaded.append(whole(t))), samples=36, max_epochs=1
        ), loaded

    before, after = on_ranks(first), on_ranks(second, size=3)
    assert after[0][3] == [before[0][0]]
    assert sorted(each for rank in (*before, *after) for each in rank[1]) == list(range(36))
    assert ["world size" in each for each in after[0][2]] == [True]


def make_folders(kind="fsdp2"):
    best = BestCheckpoint("ckpts", monitor="score", mode="max", save_top_k=2, filename="best-{epoch}")
    stock = L.callbacks.ModelCheckpoint("stock", save_top_k=-1)
    train(kind, IntervalCheckpoint("ckpts"), best, stock, model=Net([1, 2, 3]))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    on_ranks(lambda rank: os.chdir(folder) or make_folders())
    return folder


@pytest.fixture
def folders(made):
    """Copies, as `cp -r` makes them: no links, and new times."""
    for name in "ckpts", "stock":
        shutil.copytree(made / name, name, copy_function=shutil.copy)


@pytest.mark.parametrize("damage", [flip_bit, truncate, os.remove])
@pytest.mark.parametrize("part", ["__0_0.distcp", "__1_0.distcp", ".metadata", "meta.pt"])
def test_damage_to_any_file_is_found_in_one_process(folders, damage, part, capsys):
    assert main(["verify", "ckpts"]) == 0
    for name in "epoch=2-step=12", "best-epoch=2", "last":
        damage(f"ckpts/{name}.ckpt/{part}")
    with our_warnings() as messages:
        assert latest_checkpoint("ckpts").endswith("epoch=1-step=8.ckpt")
    assert any("epoch=2-step=12.ckpt" in each for each in messages)
    assert main(["verify", "ckpts"]) == main(["verify", "ckpts/last.ckpt"]) == 1
    assert "3 intact, 3 damaged" in capsys.readouterr().out


def test_a_flipped_bit_in_any_tensor_of_a_stock_folder_is_found(folders):
    assert main(["verify", "stock"]) == 0
    weight = torch.tensor(weights_in("stock/epoch=2-step=12.ckpt")["body.2.weight"])[-1].numpy().tobytes()
    path = Path("stock/epoch=2-step=12.ckpt/__1_0.distcp")
    flip_bit(path, path.read_bytes().index(weight))
    os.remove("stock/epoch=1-step=8.ckpt/__0_0.distcp")
    with our_warnings() as messages:
        assert latest_checkpoint("stock").endswith("step=4.ckpt")
    assert ["__1_0.distcp" in messages[0], "__0_0.distcp is missing" in messages[1]] == [True, True]


def test_last_and_best_pass_over_damage_and_the_ranks_share_the_checks(folders):
    for name in "epoch=2-step=12", "best-epoch=2", "last":
        flip_bit(f"ckpts/{name}.ckpt/__1_0.distcp")

    def work(rank):
        checked, check = [], shards.check_part
        shards.check_part = lambda folder, part: (
            checked.append((Path(folder.url).name, part.name)) or check(folder, part)
        )
        paths, best = [], BestCheckpoint("ckpts", monitor="score", mode="max")
        with our_warnings() as messages:
            for alias in "last", "best":
                tester = make_trainer("fsdp2", IntervalCheckpoint("ckpts"), best)
                tester.test(Net(), data(), ckpt_path=alias)
                paths.append(Path(tester.ckpt_path).name)
            with pytest.raises(RuntimeError, match="ckpt is damaged: in its file __1_0"):
                train("fsdp2", IntervalCheckpoint("other"), ckpt_path="ckpts/last.ckpt")
        return paths, [part for name, part in checked if name == paths[0]], len(messages)

    first, second = on_ranks(work)
    assert first[0] == second[0] == ["epoch=1-step=8.ckpt", "best-epoch=1.ckpt"]
    assert (first[1], second[1]) == (["__0_0.distcp", ".metadata"], ["__1_0.distcp"])
    assert first[2] and not second[2]


def test_a_strategy_that_does_not_shard_says_what_to_do(folders):
    with pytest.raises(IsADirectoryError, match="load its weights with CheckpointLoader"):
        fit(IntervalCheckpoint("ckpts"), ckpt_path="last", max_epochs=4)


@pytest.mark.parametrize("stage", range(1, 7))
def test_a_kill_while_a_folder_is_replaced_loses_nothing(stage):
    def savers():
        best = BestCheckpoint("ckpts", monitor="score", mode="max", filename="best")
        return IntervalCheckpoint("ckpts", keep_last=1, filename="now"), best

    def work(rank):
        renames, rename = [], LocalStore.rename

        def counted(store, name, new_name):
            if store.url.endswith("ckpts") and os.path.isdir(store.path(name)) and (renames or name == "best.ckpt"):
                renames.append(name)
                if len(renames) == stage:
                    os.kill(os.getpid(), signal.SIGKILL)
            rename(store, name, new_name)

        LocalStore.rename = counted
        train("fsdp2", *savers(), max_epochs=2)

    assert launch(work)[0].exit_code == -9
    assert latest_checkpoint("ckpts")
    on_ranks(lambda rank: train("fsdp2", *savers(), max_epochs=2, ckpt_path="last") and None)
    assert sorted(os.listdir("ckpts")) == [*OWN_FILES, "best.ckpt", "last.ckpt", "now.ckpt"]
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [(8, 3), (8, None)]
    assert main(["verify", "ckpts"]) == 0


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_new_machine_goes_on_from_the_mirror(s3, as_folder):
    def job(folder, url, **options):
        best = BestCheckpoint(folder, monitor="score", mode="max", filename="best")
        return exact(
            "fsdp2", folder, best, CheckpointMirror(url), saver={"keep_last": 1}, as_folder=as_folder, **options
        )

    straight = on_ranks(lambda rank: job("straight", "near"))
    on_ranks(lambda rank: job("ckpts", s3, max_steps=9))
    shutil.rmtree("ckpts")
    for (state, seen, messages), expected in zip(on_ranks(lambda rank: job("ckpts", s3)), straight, strict=True):
        assert (state, seen, messages) == (expected[0], expected[1][9 * 3 :], [])
    assert sorted(os.listdir("ckpts")) == [*OWN_FILES, *names("straight")]
    assert [each.step for each in list_checkpoints(s3)] == [each.step for each in list_checkpoints("near")] == [8, 12]
    assert main(["verify", s3]) == main(["verify", f"{s3}/last.ckpt"]) == 0
    assert len(fsspec.filesystem("s3").ls(s3, refresh=True)) == len(names("near")) + 1 == 4

    def best_on_another_machine(rank):
        best = BestCheckpoint("new", monitor="score", mode="max")
        (tester := make_trainer("fsdp2", best, CheckpointMirror(s3))).test(Net(), data(), ckpt_path="best")
        return whole(tester, optimizer=False)["weights"]

    if as_folder:
        assert on_ranks(best_on_another_machine)[0] == weights_in("straight/best.ckpt")
        assert os.listdir("new") == []


@pytest.mark.parametrize("kind", BOTH)
def test_a_folder_without_frozen_weights_resumes_into_the_same_model_only(kind):
    def job(folder, *others, seed=0, **options):
        return exact(kind, folder, *others, model=Net(frozen=True, seed=seed), saver={"save_frozen": False}, **options)

    def work(rank):
        straight = job("straight")
        job("ckpts", max_steps=6)
        with pytest.raises(ValueError, match=r"frozen weights are not those that it left out: 'body.0.weight'"):
            job("ckpts", seed=1)
        resumed = job("ckpts")
        return resumed[0] == straight[0], resumed[2]

    assert on_ranks(work) == [(True, [])] * 2
    assert {key.partition(".")[0] for key in weights_in("ckpts/last.ckpt")} == {"head"}
    on_three = on_ranks(lambda rank: job("ckpts", max_epochs=4)[0]["weights"]["body.0.weight"], size=3)
    assert on_three[0] == Net().body[0].weight.tolist()


def test_a_frozen_weight_is_saved_once_any_rank_has_changed_its_shard():
    torch.save(Net(seed=5).body.state_dict(), "body.pt")

    def nudge(trainer):
        trainer.lightning_module.state_dict()["body.0.bias"].to_local().add_(trainer.global_rank)

    def work(rank):
        def job(folder, **options):
            others = CheckpointLoader("body.pt", submodule="body"), at("on_train_batch_start", nudge, 1)
            return exact("fsdp2", folder, *others, model=Net(frozen=True), saver={"save_frozen": False}, **options)[0]

        job("ckpts", max_steps=6)
        return job("ckpts") == job("straight")

    assert on_ranks(work) == [True, True]
    assert [key for key in weights_in("ckpts/last.ckpt") if "body" in key] == ["body.0.bias"]
