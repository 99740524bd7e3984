"""What a save costs inside a real `fit`."""

import gc
import os
import tempfile
import threading
import time
from itertools import pairwise
from statistics import mean, median

import lightning.pytorch as L
import psutil
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from benchmarks.report import Figure, ms
from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from tests.kit import at, trainer

MB = 10**6
SAVES = 6


class Heavy(L.LightningModule):
    """Weights of a given size, and a step of about 20 ms of small operations on a CPU."""

    def __init__(self, size, tensors):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.rand(size // 4 // tensors) for _ in range(tensors))
        self.weights.requires_grad_(False)
        self.layer = torch.nn.Linear(256, 256)

    def training_step(self, batch, batch_idx):
        hidden = torch.ones(128, 256, device=self.device)
        for _ in range(36):
            hidden = self.layer(hidden).tanh()
        return hidden.sum()

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.global_step), batch_size=1)
        if not self.trainer.sanity_checking:
            self.trainer.callbacks[0].validated()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layer.parameters(), 0.0)


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(L.Callback):
    """The time between two batches, and a plain copy of the weights in the same conditions."""

    def __init__(self, device, every, copies=False):
        self.device, self.every, self.copies = device, every, copies
        self.stalls, self.save_starts, self.copy_times, self.batch_ends = [], [], [], []
        self.validations = []
        self.ended = self.buffers = None

    def on_train_batch_end(self, trainer, module, *args):
        self.batch_ends.append(now(self.device))
        if trainer.global_step % self.every == 0:
            if self.copies:
                weights = [each.detach() for each in module.weights]
                self.buffers = self.buffers or [torch.zeros(w.shape, pin_memory=w.is_cuda) for w in weights]
                start = now(self.device)
                for buffer, weight in zip(self.buffers, weights, strict=True):
                    buffer.copy_(weight, non_blocking=True)
                self.copy_times.append(now(self.device) - start)
            self.ended = now(self.device)
            self.save_starts.append(self.ended)

    def validated(self):
        """Called by the one validation step. A hook here would change what is measured: it might swap weights."""
        started, self.ended = self.ended, now(self.device)
        self.validations.append(self.ended - started)

    def on_train_batch_start(self, *args):
        if self.ended:
            self.stalls.append(now(self.device) - self.ended)
        self.ended = None

    def added(self):
        """What a warm save adds: the time until the next, less that many undisturbed steps.

        Those are the last before the next save. A run without saves would meet another speed of the machine.
        """
        steps = [after - before for before, after in pairwise(self.batch_ends)]
        periods = [steps[start : start + self.every] for start in range(2 * self.every - 1, len(steps), self.every)]
        return median(sum(each) - len(each) * mean(each[-len(each) // 4 :]) for each in periods)


class TorchAsyncSave(L.Callback):
    def __init__(self, folder, every):
        self.folder, self.every, self.future = folder, every, None

    def on_train_batch_start(self, trainer, *args):
        """A wait for the save before is not counted as a stall."""
        if (trainer.global_step + 1) % self.every == 0:
            self.on_train_end()

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step % self.every == 0:
            self.future = dcp.async_save(module.state_dict(), checkpoint_id=f"{self.folder}/{trainer.global_step}")

    def on_train_end(self, *args):
        if self.future:
            self.future.result()


def set_up(name, folder, every):
    if name.startswith("ours"):
        options = {"keep_last": 1, "save_final": False, "background": name == "ours"}
        return [IntervalCheckpoint(folder, every_n_train_steps=every, **options)], None
    if name == "dcp.async_save":
        return [TorchAsyncSave(folder, every)], None
    if name in ("none", "copy"):
        return [], None
    return [ModelCheckpoint(folder, every_n_train_steps=every)], [AsyncCheckpointIO()] * (name == "AsyncCheckpointIO")


def run(name, model, device, every, saves=SAVES, tail=None):
    """Steps go on after the last save, so that its write does not count as waiting."""
    os.sync()
    gc.collect()
    clock = Clock(device, every, copies=name == "copy")
    with tempfile.TemporaryDirectory() as folder:
        callbacks, plugins = set_up(name, folder, every)
        steps = every * saves + (every - 1 if tail is None else tail)
        trainer(clock, *callbacks, plugins=plugins, accelerator=device, max_steps=steps).fit(model, range(10**6))
    return clock


def all_three(model, device, every, *others):
    """At an epoch's end: an empty validation, then the stall where best, interval and `last.ckpt` are all due."""
    clock = Clock(device, every)
    with tempfile.TemporaryDirectory() as folder:
        savers = IntervalCheckpoint(folder, keep_last=1), BestCheckpoint(folder, monitor="score", mode="max")
        trainer(clock, *savers, *others, accelerator=device, max_epochs=SAVES).fit(model, range(every), range(1))
    return median(clock.validations[1:]), median(clock.stalls[1:])


def commit_times(model, device, every, saves=SAVES, tail=None):
    """The stalls of our saves, and the time from the start of each until its file is synced and renamed."""
    done, original = [], LocalStore.write

    def write(disk, name, fill):
        original(disk, name, fill)
        if name.endswith(".ckpt"):
            done.append(time.perf_counter())

    LocalStore.write = write
    try:
        clock = run("ours", model, device, every, saves, tail)
    finally:
        LocalStore.write = original
    return clock, median([end - start for start, end in zip(clock.save_starts, done, strict=True)][1:])


def extra_memory(name, model, device, size, saves=3):
    """Peak and final resident memory over the start, in checkpoints, with a save at every step to a slow disk."""
    process, running, original = psutil.Process(), True, os.fsync
    gc.collect()
    start = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while running:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)

    watcher = threading.Thread(target=watch)
    watcher.start()
    os.fsync = lambda descriptor: time.sleep(0.05) or original(descriptor)
    try:
        run(name, model, device, every=1, saves=saves)
    finally:
        os.fsync, running = original, False
        watcher.join()
    return (peak - start) / size, (process.memory_info().rss - start) / size


def steps_for(seconds, model, device):
    """How many steps fill that time. Saves stand so far apart that one's write ends before the next."""
    ends = run("none", model, device, 100, 1, tail=0).batch_ends
    return round(seconds / median(after - before for before, after in pairwise(ends)))


def figures(device):
    model = Heavy(400 * MB, 256)
    every = steps_for(4, model, device)
    copy = median(run("copy", model, device, every // 8).copy_times[1:])
    clocks = {}
    clocks["ours"], synced = commit_times(model, device, every)
    for name in "dcp.async_save", "AsyncCheckpointIO", "Lightning default":
        clocks[name] = run(name, model, device, every)
    stalls = {name: median(clock.stalls[1:]) for name, clock in clocks.items()}
    for name, stall in stalls.items():
        most = 1.5 if name == "ours" else None
        yield Figure(f"Stall / plain copy, 256 tensors: {name}", stall / copy, f"{ms(stall)} / {ms(copy)}", most)
    ours = stalls.pop("ours")
    yield Figure("Stall / that of the quickest peer", ours / min(stalls.values()), "", 1)
    added = {name: clock.added() for name, clock in clocks.items()}
    for name in "AsyncCheckpointIO", "Lightning default":
        detail = f"{ms(added['ours'])} / {ms(added[name])} for each save"
        yield Figure(f"Time added to fit / {name}", added["ours"] / added[name], detail, 1)
    default = stalls["Lightning default"]
    yield Figure("Time until synced / Lightning's default save", synced / default, f"{ms(synced)} / {ms(default)}", 1.2)

    check, stall = all_three(model, device, every)
    yield Figure("Stall / plain copy: best, interval and last at once", stall / copy, f"{ms(stall)} / {ms(copy)}", 1.5)
    _, stall = all_three(model, device, every, at("on_train_epoch_end", lambda trainer: None))
    yield Figure("The same, with an on_train_epoch_end hook", stall / copy, f"{ms(stall)} / {ms(copy)}")
    yield Figure("Checksum of the weights before a validation / plain copy", check / copy, f"{ms(check)} / {ms(copy)}")

    if device == "cpu":  # On a GPU, Lightning moves the model between host and device around each fit.
        peak, kept = extra_memory("ours", model, device, 400 * MB)
        yield Figure("Extra peak memory / checkpoint", peak, "", 1.15)
        yield Figure("Memory kept after fit / checkpoint", kept, "", 0.05)
        direct, _ = extra_memory("ours, no background", model, device, 400 * MB)
        yield Figure("Extra peak memory / checkpoint, background=False", direct, "", 0.15)

    model = Heavy(400 * MB, 3200)
    small = median(run("ours", model, device, 2 * every, saves=5, tail=1).stalls[1:])
    yield Figure("Stall / plain copy, 3,200 tensors", small / copy, f"{ms(small)} / {ms(copy)}", 2.5)

    if device == "cpu":  # `make gpu` has to end within eight minutes, whatever the disk.
        yield from ten_times_the_size(device, every, synced)


def ten_times_the_size(device, every, synced):
    model = Heavy(4000 * MB, 2560)
    clock, large_synced = commit_times(model, device, 6 * every, saves=3, tail=1)
    large = median(clock.stalls[1:])
    copy = median(run("copy", model, device, every // 8, saves=4).copy_times[1:])
    yield Figure("Stall / plain copy at 4 GB", large / copy, f"{ms(large)} / {ms(copy)}", 1.5)
    yield Figure(
        "Time until synced at 4 GB / at 400 MB", large_synced / synced, f"{ms(large_synced)} / {ms(synced)}", 10
    )
    peak, _ = extra_memory("ours", model, device, 4000 * MB, 2)
    yield Figure("Extra peak memory / checkpoint at 4 GB", peak, "", 1.15)
