"""A save does the same work, however many files the run has kept."""

import os

import fsspec
import pytest
import torch.distributed as dist

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, SubmoduleSaver, list_checkpoints
from lightning_ckpt_hooks.directory import scanning
from lightning_ckpt_hooks.filesystems.fsspec_store import FsspecStore
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from tests.kit import Rising, at, fit, names
from tests.ranks import on_ranks

EACH_STEP = {"every_n_train_steps": 1, "background": False}
RANKED = {"monitor": "score", "mode": "max", **EACH_STEP}
SAVERS = {
    "keep_last": lambda count: IntervalCheckpoint("ckpts", keep_last=count, **EACH_STEP),
    "milestones": lambda count: IntervalCheckpoint("ckpts", keep_last=1, keep_every_n_steps=1, **EACH_STEP),
    "one name": lambda count: IntervalCheckpoint("ckpts", filename="model", **EACH_STEP),
    "top k": lambda count: BestCheckpoint("ckpts", save_top_k=count, **RANKED),
    "top all": lambda count: BestCheckpoint("ckpts", save_top_k=-1, **RANKED),
}


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def files_touched_from(step, *callbacks, **options):
    """How many files are looked at, on disk or in memory, in that step and the next, whose save waits for the first."""
    touched, stat = set(), os.stat

    def read_field(entry, name):
        touched.add(object.__getattribute__(entry, "name"))
        return object.__getattribute__(entry, name)

    def watch(trainer):
        patch.setattr(FileMetadata, "__getattribute__", read_field)
        patch.setattr(os, "stat", lambda path, **k: touched.add(os.path.basename(path)) or stat(path, **k))
        patch.setattr(os, "listdir", None)

    with pytest.MonkeyPatch.context() as patch:
        start, stop = (
            at("on_train_batch_start", watch, step),
            at("on_train_batch_start", lambda _: patch.undo(), step + 2),
        )
        fit(*callbacks, start, stop, model=Rising(), max_steps=step + 3, **options)
    return len(touched)


@pytest.mark.parametrize("kind", [*SAVERS, "exports"])
def test_the_work_of_a_save_does_not_grow_with_the_files_kept(kind):
    def work(count):
        os.mkdir(str(count))
        os.chdir(str(count))
        if kind == "exports":
            saver = SubmoduleSaver("ckpts", submodule="part", keep_last=count)
            touched = files_touched_from(count + 2, saver, train=1)
        else:
            touched = files_touched_from(count + 2, SAVERS[kind](count), train=999)
        assert len(names()) >= count
        os.chdir("..")
        return touched

    assert 2 < work(200) < work(70) + 20  # A loop over the files would add 130.


def test_new_limits_reach_files_behind_many_milestones():
    fit(IntervalCheckpoint("ckpts", every_n_train_steps=1), train=999, max_steps=3)
    fit(IntervalCheckpoint("ckpts", every_n_train_steps=2), train=999, max_steps=140, ckpt_path="last")
    saver = IntervalCheckpoint("ckpts", every_n_train_steps=1, keep_last=1, keep_every_n_steps=2)
    fit(saver, train=999, max_steps=145, ckpt_path="last")
    assert [each.step for each in list_checkpoints("ckpts")] == [*range(2, 145, 2), 145]


def test_ranks_are_sent_the_changes_to_the_ranking_and_all_know_the_whole():
    def ranking(folder, top_k):
        sizes, original = [], dist.broadcast_object_list
        dist.broadcast_object_list = lambda box, *a, **k: sizes.append(len(repr(box))) or original(box, *a, **k)
        saver = BestCheckpoint(folder, monitor="score", mode="max", every_n_train_steps=1, save_top_k=top_k)
        fit(saver, model=Rising(), train=999, max_steps=30)
        dist.broadcast_object_list = original
        return {path: score.item() for path, score in saver.best_k_models.items()}, max(sizes), saver.best_model_path

    ((first, longest, path), (_, with_few, _)), ((second, _, _), _) = on_ranks(
        lambda rank: (ranking("many", 20), ranking("some", 2))
    )
    assert first == second == {each.path: each.score for each in list_checkpoints("many")}
    assert sorted(first.values()) == list(range(10, 30))
    assert longest < with_few + len(path)


def test_object_storage_does_not_get_the_whole_manifest_at_each_save(tmp_path, monkeypatch):
    url, written, behind, write = f"memory://{tmp_path.name}", [], [], FsspecStore.write

    def counted(place, name, fill):
        write(place, name, fill)
        if name.endswith(".jsonl"):
            written.append(fsspec.filesystem("memory").cat(place.path(name)).count(b"\n"))

    monkeypatch.setattr(FsspecStore, "write", counted)
    look = at("on_train_batch_start", lambda trainer: behind.extend(list_checkpoints(url)), 298)
    fit(IntervalCheckpoint(url, **EACH_STEP), look, train=999, max_steps=300)
    assert sum(written) < 300 * 2 * 66  # Two names a save. Whole, it would be 300 * 2 * 150.
    assert [each.step for each in behind] == list(range(1, 299))
    monkeypatch.setattr(scanning, "describe", None)  # After `fit`, the manifest spares a listing every file.
    assert len(list_checkpoints(url)) == 300
