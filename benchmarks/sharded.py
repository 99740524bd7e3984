"""What training loses to a save under FSDP2, on each rank: two on the CPU, or one for each GPU."""

import os
import shutil
import tempfile
import threading
from statistics import median

import psutil
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint import async_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from benchmarks.peers import PEERS, TorchAsyncSave
from benchmarks.report import Figure, ms
from benchmarks.saves import ours
from benchmarks.workload import Clock, Transformer, tensors_of
from tests.kit import at, trainer
from tests.ranks import on_ranks

SIZES = ("454 MB", 12, 16, 10), ("4.5 GB", 120, 40, 3)
"""With the layers, the steps in which a write ends, and the number of saves."""


class Sharded(Transformer):
    def configure_model(self):
        for layer in self.layers:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def backward(self, loss):
        if self.gradients:
            dist.barrier()  # A real pass ends in a collective. Without one the ranks drift, and a save pays for it.
        super().backward(loss)


class ShardedAsyncSave(TorchAsyncSave):
    """As torch's tutorial has it, with a CPU group for its thread."""

    def on_train_start(self, *args):
        self.group = dist.new_group(backend="gloo")

    def save(self, trainer, path):
        if trainer.is_global_zero:
            shutil.rmtree(f"{self.folder}/{trainer.global_step - 2 * self.every}", ignore_errors=True)
        model, optimizer = get_state_dict(trainer.lightning_module, trainer.optimizers)
        state = {"model": model, "optimizer": optimizer}
        self.future = async_save(state, checkpoint_id=path, process_group=self.group)


class Memory:
    """The highest resident memory from the first step on, over that at the time."""

    def __init__(self):
        self.sizes, self.done = [], threading.Event()

    def start(self, trainer):
        self.shards = sum(getattr(each, "_local_tensor", each).nbytes for each in tensors_of(trainer))
        self.sizes.append(psutil.Process().memory_info().rss)
        threading.Thread(target=self.watch).start()

    def watch(self):
        while not self.done.wait(0.02):
            self.sizes.append(psutil.Process().memory_info().rss)


def run(saver, device, layers, every, saves):
    """For each rank: the time lost to each save, and its extra memory in units of its shards."""

    def work(rank):
        torch.set_num_threads(1)
        clock, memory = Clock(every), Memory()
        strategy = ModelParallelStrategy(size, 1)
        callbacks = at("on_train_batch_end", memory.start, 1), clock, *saver(folder, every)[0]
        try:
            made = trainer(*callbacks, strategy=strategy, accelerator=device, max_steps=every * saves + 1)
            made.fit(Sharded(layers), range(10**6))
        finally:
            memory.done.set()
        return clock.lost, (max(memory.sizes) - memory.sizes[0]) / memory.shards

    os.sync()
    size = 2 if device == "cpu" else torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(work, size, timeout=1200)


def stall(by_rank):
    """Training waits for its slowest rank."""
    return median(map(max, zip(*(lost[1:] for lost, _ in by_rank), strict=True)))


def figures(device):
    peers = {
        "Lightning default": (PEERS["Lightning default"], 0.25),
        "dcp.async_save": (lambda folder, every: ([ShardedAsyncSave(folder, every)], None), 0.2),
    }
    for size, *shape in SIZES[: 2 if device == "cpu" else 1]:
        own = run(ours(), device, *shape)
        for name, (saver, most) in peers.items():
            theirs = stall(run(saver, device, *shape))
            yield Figure(
                f"FSDP2, {size}: lost to a save / {name}", stall(own) / theirs, f"{ms(stall(own))} / {ms(theirs)}", most
            )
        for rank, (_, memory) in enumerate(own):
            yield Figure(f"FSDP2, {size}: extra peak memory / shards, rank {rank}", memory, "", 1.15)
