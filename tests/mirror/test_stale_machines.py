"""A job that comes back to a folder which is older than its mirror."""

import errno
import shutil
from contextlib import suppress

import pytest

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, best_checkpoint, list_checkpoints
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems.local import LocalStore
from tests.kit import Crash, Model, at, count_in, crash_after, fit, load, names, our_warnings
from tests.mirror.test_mirror import count_at, listing
from tests.ranks import on_ranks

SCORES = [5, 4, 3, 3, 1, 2, 2, 2, 2, 2, 2]


def job(url, *callbacks, folder="ckpts", scores=SCORES, **options):
    best = BestCheckpoint(folder, monitor="score", mode="min", filename="best")
    savers = best, IntervalCheckpoint(folder, keep_last=1), CheckpointMirror(url)
    with suppress(Crash):
        fit(
            *savers,
            *callbacks,
            model=Model([*scores, 9]),
            **{"max_epochs": len(scores), "ckpt_path": "last", **options},
        )
    return best


def fall_behind(url):
    """The folder has step 4, and the mirror step 36."""
    job(url, crash_after(5))
    job(url, crash_after(37), folder="other")


def test_a_mirror_that_is_down_at_the_launch_keeps_its_newest_and_its_best(s3, relay):
    fall_behind(s3)
    relay.down()
    with our_warnings() as messages:
        best = job(s3, at("on_train_batch_start", lambda _: relay.up(), 8), scores=[5, 4, 4.5])
    assert any("answers again, and has step 36" in each for each in messages)
    assert listing(s3) == names() == ["best.ckpt", "epoch=2-step=12.ckpt", "epoch=8-step=36.ckpt", "last.ckpt"]
    assert [count_at(f"{folder}/{name}.ckpt") for folder in (s3, "ckpts") for name in ("best", "last")] == [20, 36] * 2
    assert best.best_model_score == 1
    job(s3, crash_after(12))
    assert listing(s3) == names() == ["best.ckpt", "epoch=10-step=44.ckpt", "last.ckpt"]


def test_one_stale_handle_in_the_first_listing_is_tried_again(monkeypatch):
    fall_behind("far")
    faults, listed = [OSError(errno.ESTALE, "Stale file handle")], LocalStore.list

    def flaky(store):
        if store.url.endswith("far") and faults:
            raise faults.pop()
        return listed(store)

    monkeypatch.setattr(LocalStore, "list", flaky)
    job("far", crash_after(4))
    assert (faults, count_in("ckpts/last.ckpt")) == ([], 44)


def test_with_a_healthy_mirror_both_end_with_the_same_files_on_two_ranks_with_lightnings_defaults():
    on_ranks(lambda rank: job("far", crash_after(5)) and None)
    on_ranks(lambda rank: job("far", crash_after(37), folder="other") and None)
    paths = on_ranks(lambda rank: job("far", logger=True, enable_progress_bar=True).best_model_path)
    assert paths == [best_checkpoint("ckpts")] * 2
    assert names() == names("far") == ["best.ckpt", "epoch=10-step=44.ckpt", "last.ckpt"]
    assert (main(["export", "ckpts", "out.pt"]), load("out.pt")["count"]) == (0, 20)


def test_a_finished_job_on_a_new_machine_fetches_its_files_and_runs_no_hook():
    job("far", scores=[2, 1, 3])
    shutil.rmtree("ckpts")
    best = job("far", at("on_train_end", lambda _: 1 / 0), scores=[2, 1, 3])
    assert (names(), count_in(best.best_model_path), count_in("ckpts/last.ckpt")) == (names("far"), 8, 12)


@pytest.mark.parametrize("name", ["last.ckpt", "epoch=0-step=4.ckpt"])
def test_to_name_the_newest_file_of_a_stale_folder_moves_nothing_back(name):
    fall_behind("far")
    job("far", scores=[5, 4], ckpt_path=f"ckpts/{name}")
    assert (count_in("far/last.ckpt"), count_in("far/best.ckpt")) == (36, 20)


def test_a_rollback_moves_the_mirrors_last_back_and_leaves_the_later_file():
    job("far", scores=[1, 2, 3])
    job("far", scores=[1, 2], ckpt_path="best")
    assert (count_in("far/last.ckpt"), [each.step for each in list_checkpoints("far")]) == (8, [4, 12, 8])


def test_a_disk_without_room_gets_no_download_and_the_run_goes_on(monkeypatch):
    fall_behind("far")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1))
    with pytest.warns(UserWarning, match="Only the mirror .* has 'best.ckpt'"):
        job("far")
    assert (count_in("far/best.ckpt"), count_in("far/last.ckpt")) == (20, 44)


def test_milestones_of_several_optimizers_outlast_a_new_machine():
    class Two(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().step()
            self.optimizers().step()

    for epochs in 2, 3:
        saver = IntervalCheckpoint("ckpts", every_n_train_steps=1, keep_last=1, keep_every_n_steps=5)
        fit(saver, CheckpointMirror("far"), model=Two(), max_epochs=epochs, ckpt_path="last")
        assert names() == names("far")
        shutil.rmtree("ckpts")
    assert [each.step for each in list_checkpoints("far")] == [6, 10, 16, 20, 24]
