"""One rank, in this process, so that the same test runs on a GPU."""

import os

import lightning.pytorch as L
import pytest
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, SubmoduleSaver
from tests.kit import at, load
from tests.ranks import free_port
from tests.sharded.kit import Net, as_lists, data, weights_in, whole


@pytest.fixture(autouse=True)
def own_group(own_directory):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device", "kind"),
    [("cpu", "fsdp2"), *(pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("fsdp2", "fsdp"))],
)
def test_a_sharded_save_holds_its_own_step_and_resumes_exactly(device, kind):
    def job(folder, **options):
        L.seed_everything(0, verbose=False)
        strategy = ModelParallelStrategy(1, 1) if kind == "fsdp2" else FSDPStrategy(state_dict_type="sharded")
        callbacks = [
            ExactResume(),
            IntervalCheckpoint(folder, every_n_train_steps=3),
            SubmoduleSaver(folder, submodule="body"),
        ]
        note = at("on_train_batch_start", lambda t: seen.update(whole(t, optimizer=False)), 3)
        made = L.Trainer(
            accelerator=device,
            devices=1,
            strategy=strategy,
            callbacks=[*callbacks, note, at("on_train_end", lambda t: ends.append(whole(t)))],
            **options,
        )
        made.fit(Net(), data(), ckpt_path="last")

    seen, ends = {}, []
    job("straight", max_steps=12)
    assert weights_in("straight/epoch=0-step=3.ckpt") == seen["weights"]
    job("ckpts", max_steps=6)
    job("ckpts", max_steps=12)
    assert ends[2] == ends[0]
    assert as_lists(load("ckpts/body-final.pt"))["0.weight"] == ends[0]["weights"]["body.0.weight"]
