"""Damaged files, and all that users do to their folders."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_ckpt_hooks import (
    BestCheckpoint,
    ExactResume,
    IntervalCheckpoint,
    SubmoduleSaver,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.serialize import serialize
from tests.kit import (
    OWN_FILES,
    ROOT,
    Model,
    at,
    batches,
    contents,
    count_in,
    fit,
    flip_bit,
    load,
    names,
    our_warnings,
    trainer,
    truncate,
)
from tests.ranks import HANG_SECONDS, launch, on_ranks

RECORD = Path("ckpts/.ckpt-hooks.jsonl")
SCORES = [1, 9, 2, 3, 4, 5, 6]


def job(epochs, folder="ckpts", ckpt_path="last", keep_last=2, scores=SCORES, **best):
    """Returns the step at which training started, and the package's warnings."""
    starts = []
    savers = (
        IntervalCheckpoint(folder, keep_last=keep_last),
        BestCheckpoint(folder, monitor="score", mode="max", **best),
    )
    with our_warnings() as messages:
        start = at("on_train_start", lambda trainer: starts.append(trainer.lightning_module.count.item()))
        fit(*savers, start, model=Model(scores), max_epochs=epochs, ckpt_path=ckpt_path)
    return starts[0], messages


def steps(folder="ckpts"):
    return [each.step for each in list_checkpoints(folder)]


def test_last_starts_afresh_and_then_goes_on_without_a_warning():
    assert [job(1), job(3), job(4)] == [(0, []), (4, []), (12, [])]
    assert steps() == [8, 12, 16]


def test_the_newest_goes_by_the_record_and_not_by_modification_time():
    job(3)
    os.utime("ckpts/epoch=1-step=8.ckpt", (2**32, 2**32))
    assert latest_checkpoint("ckpts").endswith("epoch=2-step=12.ckpt")


def test_last_looks_at_all_savers_and_passes_over_what_cannot_be_resumed():
    def run(epochs):
        savers = (
            IntervalCheckpoint("a", every_n_epochs=0, every_n_train_steps=5, save_final=False),
            IntervalCheckpoint("c", save_optimizer=False),
        )
        return fit(
            *savers,
            BestCheckpoint("b", monitor="score", mode="max"),
            model=Model(SCORES),
            max_epochs=epochs,
            ckpt_path="last",
        )

    run(2)
    assert "b/best-epoch=1" in run(4).ckpt_path
    assert run(5).ckpt_path.endswith("a/epoch=3-step=15.ckpt")


def test_weights_alone_start_afresh_with_a_warning():
    fit(IntervalCheckpoint("ckpts", save_optimizer=False), max_epochs=1)
    start, messages = job(1)
    assert start == 0
    assert "has both the optimizer state and the training weights to resume from" in messages[0]


def test_every_flipped_bit_and_every_cut_is_found():
    stream = io.BytesIO()
    serialize(stream, "x.ckpt", {"w": torch.arange(5.0)}, {"format": 1})
    whole = stream.getvalue()
    assert zipfile.ZipFile(stream).testzip() is None
    flips = (whole[:n] + bytes([whole[n] ^ (1 << n % 8)]) + whole[n + 1 :] for n in range(len(whole)))
    for data in (*flips, *(whole[:n] for n in range(len(whole)))):
        Path("x.ckpt").write_bytes(data)
        with pytest.raises(Damaged):
            verify(LocalStore("."), FileMetadata("x.ckpt"))


def test_no_flipped_bit_in_a_stock_file_loads_other_weights():
    weights = torch.arange(1.0, 6.0)
    torch.save({"w": weights}, "x.ckpt")
    whole, passed = Path("x.ckpt").read_bytes(), 0
    for offset in range(len(whole)):
        for bit in 0, 4:
            Path("x.ckpt").write_bytes(whole)
            flip_bit("x.ckpt", offset, bit)
            try:
                verify(LocalStore("."), FileMetadata("x.ckpt"))
                loaded = load("x.ckpt")
            except (Damaged, RuntimeError, pickle.UnpicklingError):
                continue
            assert torch.equal(loaded["w"], weights)
            passed += 1
    assert 0 < passed < 2 * len(whole)


@pytest.mark.parametrize("damage", [flip_bit, truncate, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("record", ["kept", "lost"])
def test_a_damaged_file_is_skipped_named_and_kept(damage, record):
    job(4)
    damage("ckpts/epoch=3-step=16.ckpt")
    with pytest.warns(UserWarning, match="damaged"):
        assert latest_checkpoint("ckpts").endswith("last.ckpt")
    damage("ckpts/last.ckpt")
    damaged = Path("ckpts/epoch=3-step=16.ckpt").read_bytes()
    if record == "lost":
        RECORD.unlink()
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert latest_checkpoint("ckpts").endswith("step=12.ckpt")
    assert any("epoch=3-step=16.ckpt" in str(each.message) for each in caught)
    start, messages = job(5)
    assert start == 12
    assert any("epoch=3-step=16.ckpt" in each for each in messages)
    job(7)
    assert Path("ckpts/epoch=3-step=16.ckpt").read_bytes() == damaged
    assert count_in("ckpts/last.ckpt") == 28


@pytest.mark.parametrize("damage", [flip_bit, truncate])
def test_all_damaged_is_an_error(damage):
    job(1)
    for name in names():
        damage(f"ckpts/{name}")
    before = contents()
    for attempt in lambda: job(2), lambda: latest_checkpoint("ckpts"), lambda: best_checkpoint("ckpts"):
        with pytest.raises(RuntimeError, match=r"(?s)is damaged:.*step=4"):
            attempt()
    with pytest.raises(RuntimeError, match=r"last\.ckpt is damaged"):
        job(2, ckpt_path="ckpts/last.ckpt")
    assert contents() == before


@pytest.mark.parametrize("damage", [flip_bit, truncate])
def test_a_damaged_best_is_never_loaded_silently_and_stops_being_the_bar(damage):
    job(4, save_top_k=2)
    damage(best_checkpoint("ckpts"))
    with pytest.warns(UserWarning, match="damaged checkpoint .*best-epoch=1"):
        made = trainer(BestCheckpoint("ckpts", monitor="score", mode="max"))
        assert made.test(Model(), batches(1), ckpt_path="best", verbose=False) == [{"count": 16}]
    job(6, save_top_k=2)
    assert [each.score for each in list_checkpoints("ckpts") if each.score] == [9, 4, 5]


def test_ranks_that_see_different_files_get_an_error():
    job(1, "0")
    job(2, "1")
    for folders, words in ("01", "would load different checkpoints"), ("x0", "rank 0 found nothing"):
        for outcome in launch(lambda rank, folders=folders: job(3, folders[rank])):
            assert words in str(outcome.error)
    flip_bit("0/epoch=0-step=4.ckpt")
    assert [start for start, _ in on_ranks(lambda rank: job(3, "10"[rank]))] == [8, 8]  # Rank 0's is intact and newer.


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_reading_a_folder_runs_no_pickle():
    os.mkdir("ckpts")
    torch.save(
        {"epoch": 2, "global_step": 7, "optimizer_states": [], "trap": Trap(), "w": torch.ones(2)}, "ckpts/m.ckpt"
    )
    assert steps() == [7]
    assert latest_checkpoint("ckpts").endswith("m.ckpt")
    assert not os.path.exists("sprung")


def test_a_zip_that_is_no_checkpoint_is_never_chosen():
    job(1)
    with zipfile.ZipFile("ckpts/other.ckpt", "w") as archive:
        archive.writestr("notes.txt", "mine")
    with pytest.warns(UserWarning, match="other.ckpt"):
        assert latest_checkpoint("ckpts").endswith("epoch=0-step=4.ckpt")


def test_weights_in_torchs_old_format_do_not_block_a_start():
    os.mkdir("ckpts")
    torch.save({"w": torch.ones(1)}, "ckpts/pretrained.ckpt", _use_new_zipfile_serialization=False)
    os.symlink("loop", "ckpts/loop")
    start, messages = job(1)
    assert (start, ["Starting afresh beside" in each and "pretrained.ckpt" in each for each in messages]) == (0, [True])


def test_the_users_save_onto_a_linked_name_leaves_the_other_names_whole():
    class InPlace(TorchCheckpointIO):  # As Lightning's own save is, from a temporary folder on another disk.
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, path)

    made = fit(IntervalCheckpoint("ckpts", save_last="link"), max_epochs=1)
    made.strategy.checkpoint_io = InPlace()
    made.lightning_module.count.data.fill_(99)
    made.save_checkpoint("ckpts/last.ckpt")
    assert [count_in(f"ckpts/{name}") for name in names()] == [4, 99]


def test_a_fresh_fit_warns_once_and_leaves_the_earlier_run_alone():
    job(3, filename="best")
    Path("ckpts/notes.txt").write_text("mine")
    before = {name: data for name, data in contents().items() if name not in ("last.ckpt", *OWN_FILES)}
    start, messages = job(2, ckpt_path=None, keep_last=1, scores=[0.5, 0.2], filename="best")
    assert (start, ["holds files of an earlier run" in each for each in messages]) == (0, [True])
    assert before.items() <= contents().items()
    assert set(names()) - before.keys() == {"best-v1.ckpt", "epoch=1-step=8-v1.ckpt", "last.ckpt"}
    assert best_checkpoint("ckpts").endswith("best-v1.ckpt")
    assert job(3)[0] == 8


def test_a_fresh_fit_leaves_exports_and_foreign_files_alone():
    os.mkdir("ckpts")
    Path("ckpts/part-final.pt").write_text("mine")
    for _ in range(2):
        fit(SubmoduleSaver("ckpts", submodule="part", keep_last=1), max_epochs=1)
    assert names() == ["part-epoch=0-v1.pt", "part-epoch=0.pt", "part-final-v1.pt", "part-final-v2.pt", "part-final.pt"]
    assert Path("ckpts/part-final.pt").read_text() == "mine"


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_a_last_file_that_is_the_only_copy_gives_way_only_to_a_descendant(ckpt_path):
    job(2)
    for name in names()[:-1]:
        os.remove(f"ckpts/{name}")
    assert job(3, ckpt_path=ckpt_path)[0] == (8 if ckpt_path else 0)
    expected = [12] if ckpt_path else [8, 12]
    assert [count_in(f"ckpts/{name}") for name in names() if name.startswith("last")] == expected


def test_a_project_switches_from_stock_lightning_in_mid_run():
    fit(ModelCheckpoint("ckpts", save_top_k=-1, save_last=True), max_epochs=3)
    os.utime("ckpts/epoch=0-step=4.ckpt", (2**32, 2**32))
    before = [data for data, _ in contents().values()]
    start, messages = job(5, keep_last=1)
    assert (start, ["as in stock Lightning" in each for each in messages]) == (12, [True])
    assert job(6, keep_last=1) == (20, [])
    assert set(before) <= {data for data, _ in contents().values()}
    assert count_in("ckpts/last.ckpt") == 24


@pytest.mark.parametrize(
    "move", [shutil.move, shutil.copytree, lambda a, b: shutil.copytree(a, b, copy_function=shutil.copy)]
)
def test_a_moved_or_copied_folder_is_the_same_run(move):
    job(3)
    move("ckpts", "moved")
    left = contents() if os.path.exists("ckpts") else None
    assert job(5, "moved") == (12, [])
    assert names("moved") == [
        "best-epoch=1-step=8-score=9.0000.ckpt",
        "epoch=3-step=16.ckpt",
        "epoch=4-step=20.ckpt",
        "last.ckpt",
    ]
    assert left is None or contents() == left


@pytest.mark.parametrize(
    "harm",
    [os.remove, truncate, flip_bit, lambda path: path.write_bytes(b"\xff[]\n\0"), lambda path: path.write_text("[]")],
)
def test_a_lost_or_broken_record_is_rebuilt(harm):
    job(3)
    before = list_checkpoints("ckpts")
    harm(RECORD)
    assert list_checkpoints("ckpts") == before
    assert job(5) == (12, [])
    assert steps() == [8, 16, 20]


def test_files_that_are_deleted_renamed_or_overwritten_by_hand():
    job(4, keep_last=4)
    os.remove(best_checkpoint("ckpts"))
    os.remove("ckpts/last.ckpt")
    os.rename("ckpts/epoch=0-step=4.ckpt", "ckpts/keep.ckpt")
    torch.save({"mine": 1}, "ckpts/epoch=2-step=12.ckpt")
    job(6, keep_last=1)
    assert names() == [
        "best-epoch=5-step=24-score=5.0000.ckpt",
        "epoch=2-step=12.ckpt",
        "epoch=5-step=24.ckpt",
        "keep.ckpt",
        "last.ckpt",
    ]


def test_changed_arguments():
    job(4, keep_last=None, save_top_k=3)
    savers = (
        IntervalCheckpoint("ckpts", every_n_train_steps=3, keep_last=1, filename="m{step}"),
        BestCheckpoint("ckpts", monitor="score", mode="min"),
    )
    fit(*savers, model=Model(SCORES), max_epochs=5, ckpt_path="last")
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [
        (8, 9),
        (12, 2),
        (16, 3),
        (20, 4),
        (20, None),
    ]


@pytest.mark.parametrize("where", ["record", "file"])
def test_a_newer_format_is_refused_and_not_rewritten(where):
    job(1)
    if where == "record":
        RECORD.write_text(RECORD.read_text().replace('{"format": 1', '{"format": 2', 1))
    else:
        with open("ckpts/new.ckpt", "wb") as stream:
            serialize(stream, "new.ckpt", {}, {"format": 2})
    before = contents()
    for attempt in lambda: job(2), lambda: job(2, ckpt_path=None), lambda: list_checkpoints("ckpts"):
        with pytest.raises(RuntimeError, match="format version 2, newer"):
            attempt()
    assert contents() == before


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_a_folder_of_format_1_opens_whole(record):
    shutil.copytree(ROOT / "tests/formats/1/plain", "ckpts", copy_function=shutil.copy)
    if record == "lost":
        RECORD.unlink()
    assert [(each.step, each.score) for each in list_checkpoints("ckpts")] == [(8, 9), (9, None), (10, None)]
    model = Model(SCORES)
    savers = IntervalCheckpoint("ckpts", keep_last=1), BestCheckpoint("ckpts", monitor="score", mode="max")
    with our_warnings() as messages:
        export = SubmoduleSaver("ckpts", submodule="part", keep_last=1, format="safetensors")
        fit(*savers, export, ExactResume(), model=model, max_epochs=4, ckpt_path="last")
    assert (model.count, messages) == (16, [])
    assert names() == [
        "best-epoch=1-step=8-score=9.0000.ckpt",
        "epoch=3-step=16.ckpt",
        "last.ckpt",
        "part-epoch=3.safetensors",
        "part-final.safetensors",
    ]


@pytest.mark.slow
def test_a_checkpoint_opens_without_this_package():
    job(1)
    code = (
        "import sys, torch; sys.modules['lightning_ckpt_hooks'] = None; "
        "print(torch.load('ckpts/last.ckpt', weights_only=True, mmap=True)['state_dict']['count'].item())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=HANG_SECONDS) == "4.0\n"
