"""DeepSpeed keeps its own writer. It runs on CPU ranks here."""

import importlib
import os
import shutil
from pathlib import Path

import lightning.pytorch as L
import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointMirror,
    ExactResume,
    IntervalCheckpoint,
    SubmoduleSaver,
    latest_checkpoint,
)
from lightning_ckpt_hooks.cli import main
from tests.kit import at, flip_bit, names, our_warnings
from tests.ranks import launch, on_ranks
from tests.sharded.kit import train

pytestmark = pytest.mark.sharded


class CpuDeepSpeed(DeepSpeedStrategy):
    def __init__(self, stage):
        super().__init__(stage=stage, process_group_backend="gloo", logging_batch_size_per_gpu=3, overlap_comm=False)
        self.config["zero_optimization"].update(reduce_bucket_size=1000, allgather_bucket_size=1000)

    def setup_environment(self):
        """Without the check for a GPU."""
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        options = {"config": self.config, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        return deepspeed.initialize(model=model, dist_init_required=False, **options)[:2]


@pytest.fixture(autouse=True)
def on_the_cpu(own_directory):
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It would compile an extension.


def job(stage, folder, *others, **options):
    """The loss at each step, and our warnings."""
    L.seed_everything(0, verbose=False)
    losses = {}
    note = at(
        "on_train_batch_end",
        lambda t: losses.update({(t.current_epoch, t.fit_loop.batch_idx): t.callback_metrics["loss"].item()}),
    )
    savers = IntervalCheckpoint(folder, keep_last=2), BestCheckpoint(folder, monitor="score", mode="max")
    with our_warnings() as messages:
        train(CpuDeepSpeed(stage), ExactResume(), *savers, note, *others, ckpt_path="last", **options)
    return losses, messages


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_run_goes_on_bit_for_bit(stage):
    straight = on_ranks(lambda rank: job(stage, "straight"))
    on_ranks(lambda rank: job(stage, "ckpts", max_steps=6))
    for (losses, messages), (expected, _) in zip(on_ranks(lambda rank: job(stage, "ckpts")), straight, strict=True):
        assert (losses, messages) == (dict(list(expected.items())[6:]), [])
    assert names() == names("straight")


@pytest.mark.parametrize(("epochs", "is_exact"), [(1, False), (3, True)])
def test_an_accumulation_that_runs_on_past_the_epoch_is_named(epochs, is_exact):
    def work(folder, epochs):
        return on_ranks(lambda rank: job(2, folder, accumulate_grad_batches=3, max_epochs=epochs))[0]

    expected, _ = work("straight", 4)
    work("ckpts", epochs)
    losses, messages = work("ckpts", 4)
    assert (losses.items() <= expected.items()) == is_exact
    assert ["DeepSpeed's gradient accumulations" in each for each in messages] == [True] * (not is_exact)


def test_a_flipped_bit_in_any_ranks_file_is_found_and_the_mirror_stands_in(s3, capsys):
    on_ranks(lambda rank: job(3, "ckpts", CheckpointMirror(s3), max_epochs=2))
    assert main(["verify", "ckpts"]) == main(["verify", s3]) == 0
    for name in names()[0], "epoch=1-step=8.ckpt", "last.ckpt":
        path = f"ckpts/{name}/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"
        with open(path, "rb") as stream:
            flip_bit(path, stream.read().index(b"optimizer_state_dict"))
    with our_warnings():
        assert latest_checkpoint("ckpts").endswith("step=4.ckpt")
    assert main(["export", "ckpts/epoch=0-step=4.ckpt", "out.pt"]) != 0
    assert "zero_to_fp32.py" in capsys.readouterr().err
    shutil.rmtree("ckpts")
    losses, messages = on_ranks(lambda rank: job(3, "ckpts", CheckpointMirror(s3)))[0]
    assert (min(losses), messages) == ((2, 0), [])


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        (SubmoduleSaver("ckpts", submodule="body"), "SubmoduleSaver does not work under CpuDeepSpeed"),
        (IntervalCheckpoint("memory://run"), "CheckpointMirror('memory://run')"),
    ],
)
def test_what_cannot_work_is_refused(callback, words):
    for outcome in launch(lambda rank: train(CpuDeepSpeed(2), callback)):
        assert words in str(outcome.error)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_folder_that_lacks_a_file_is_passed_over(stage):
    on_ranks(lambda rank: train(CpuDeepSpeed(stage), IntervalCheckpoint("ckpts"), max_epochs=2) and None)
    files = [path for path in Path("ckpts/epoch=1-step=8.ckpt").rglob("*") if path.name.endswith((".pt", "latest"))]
    assert len(files) == stage + 2
    for path in files:
        path.rename("aside")
        assert main(["verify", "ckpts"]) == 1
        assert latest_checkpoint("ckpts").endswith("last.ckpt")  # It has the same step, in files of its own.
        os.rename("aside", path)
    assert main(["verify", "ckpts"]) == 0
