"""One small project under each strategy that shards, on CPU ranks."""

import os
import tempfile

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch import strategies
from torch import nn
from torch.utils.data import DataLoader

FSDP1 = pytest.param("fsdp", marks=pytest.mark.sharded)
BOTH = "fsdp2", FSDP1


class CpuFSDP(strategies.FSDPStrategy):
    """Lightning asks for a GPU of its own class only."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(each, FullyShardedDataParallel) for each in model.modules()):
            return model
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **self.kwargs)


def strategy_for(kind, as_folder=True):
    size = int(os.environ.get("RANKS", 1))
    if kind == "fsdp":
        return CpuFSDP(state_dict_type="sharded" if as_folder else "full")
    tensors = 2 if kind == "tp" else 1
    return strategies.ModelParallelStrategy(size // tensors, tensors, save_distributed_checkpoint=as_folder)


class Net(L.LightningModule):
    """Its sizes leave uneven shards, and its BatchNorm has other statistics on each rank."""

    def __init__(self, scores=(1, 3, 2, 0), frozen=False, seed=0, width=6):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 5)).requires_grad_(not frozen)
        self.head = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 1))
        self.scores, self.seen, self.is_sharded = scores, [], False

    def configure_model(self):
        if self.is_sharded or self.device_mesh is None:
            return
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        self.is_sharded = True
        if (tensors := self.device_mesh["tensor_parallel"]).size() > 1:
            parallel.parallelize_module(
                self.body, tensors, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            )
        for part in self.body, self.head:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        return self.head(self.body(torch.stack([batch.sin(), batch.cos(), batch / 50], 1)))

    def training_step(self, batch, batch_idx):
        self.seen += batch.tolist()
        loss = (self(batch)[:, 0] - batch.sin()).square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("output", self(batch).mean(), sync_dist=True)
        self.log("score", float(self.scores[self.current_epoch]), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("output", self(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def data(samples=24):
    return DataLoader(torch.arange(float(samples)), 3, shuffle=True)


def make_trainer(kind, *callbacks, as_folder=True, **options):
    """With Lightning's progress bar, logger and sanity check."""
    if not any(isinstance(each, L.callbacks.Checkpoint) for each in callbacks):
        options["enable_checkpointing"] = False
    strategy = strategy_for(kind, as_folder) if isinstance(kind, str) else kind
    devices, options = int(os.environ.get("RANKS", 1)), {"max_epochs": 3, **options}
    return L.Trainer(accelerator="cpu", devices=devices, strategy=strategy, callbacks=list(callbacks), **options)


def train(kind, *callbacks, model=None, ckpt_path=None, samples=24, **options):
    """On two ranks, an epoch has four steps."""
    model, made = model or Net(), make_trainer(kind, *callbacks, **options)
    made.fit(model, data(samples), DataLoader(torch.arange(12.0), 3), ckpt_path=ckpt_path)
    return made


def whole(trainer, optimizer=True):
    """The gathered weights and optimizer state, as lists. All ranks call this."""
    from torch.distributed.checkpoint import state_dict

    options, model = state_dict.StateDictOptions(full_state_dict=True), trainer.strategy.model
    state = {"weights": state_dict.get_model_state_dict(model, options=options)}
    if optimizer:
        state["optimizer"] = state_dict.get_optimizer_state_dict(model, trainer.optimizers, options=options)
    return as_lists(state)


def as_lists(node):
    if isinstance(node, dict):
        return {key: as_lists(each) for key, each in node.items()}
    if isinstance(node, list | tuple):
        return list(map(as_lists, node))
    return node.tolist() if torch.is_tensor(node) else node


def stored(folder):
    """What torch's own converter finds in a sharded folder."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile(suffix=".pt") as target:
        dcp_to_torch_save(folder, target.name)
        return torch.load(target.name, weights_only=False)


def weights_in(folder):
    content = stored(folder)
    return as_lists(content.get("state_dict") or content["model"])
