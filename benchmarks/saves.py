"""What training loses to a background save, inside a real `fit`."""

import gc
import os
import tempfile
import threading
import time
from functools import partial
from statistics import median

import psutil
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from benchmarks.peers import PEERS
from benchmarks.report import Figure, ms
from benchmarks.workload import Clock, PlainCopy, Transformer
from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from tests.kit import at, trainer
from tests.optimizers import optimizer_named

SAVES = 20
SECONDS_APART = 4
"""For 454 MB, so that one write has ended before the next save."""


def ours(**options):
    return lambda folder, every: (
        [IntervalCheckpoint(folder, every_n_train_steps=every, keep_last=1, save_final=False, **options)],
        None,
    )


def run(saver, model, device, every, saves=SAVES):
    os.sync()
    gc.collect()
    clock = Clock(every)
    with tempfile.TemporaryDirectory() as folder:
        callbacks, plugins = saver(folder, every)
        made = trainer(clock, *callbacks, plugins=plugins, accelerator=device, max_steps=every * saves + 1)
        made.fit(model, range(10**6))
    return clock


def measure(model, device, seconds=SECONDS_APART):
    """A plain copy's time, the checkpoint's size, and how many steps fill these seconds."""
    copy, clock = PlainCopy(), Clock(8)
    trainer(copy, accelerator=device, max_steps=10).fit(model, range(10))
    trainer(clock, accelerator=device, max_steps=8).fit(model, range(8))
    return median(copy.times[1:]), copy.size, max(round(seconds / clock.undisturbed), 4)


def warm(clock):
    return median(clock.lost[1:])


def all_three(model, device, every, saves, *others):
    """At an epoch's end: an empty validation, and then best, interval and `last.ckpt` are all due."""
    clock = Clock(every)
    with tempfile.TemporaryDirectory() as folder:
        savers = IntervalCheckpoint(folder, keep_last=1), BestCheckpoint(folder, monitor="score", mode="max")
        made = trainer(clock, *savers, *others, accelerator=device, max_steps=saves * every + 1)
        made.fit(model, range(every), range(1))
    return warm(clock)


def extra_memory(saver, model, size):
    """Peak and final resident memory over that after the first step, in checkpoints, with saves to a slow disk."""
    process, done, original, sizes = psutil.Process(), threading.Event(), os.fsync, []

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    def start(_):
        sizes.append(process.memory_info().rss)
        watcher.start()

    watcher = threading.Thread(target=watch)
    os.fsync = lambda descriptor: time.sleep(0.05) or original(descriptor)
    try:
        with tempfile.TemporaryDirectory() as folder:
            made = trainer(at("on_train_batch_end", start, 1), *saver(folder, 2)[0], max_steps=8)
            made.fit(model, range(8))
    finally:
        os.fsync = original
        done.set()
        watcher.join()
    return (max(sizes) - sizes[0]) / size, (process.memory_info().rss - sizes[0]) / size


def in_copies(what, seconds, copy, most=None):
    return Figure(what, seconds / copy, f"{ms(seconds)} / {ms(copy)}", most)


class OnlyLoads(TorchCheckpointIO):
    def load_checkpoint(self, *args, **kwargs):
        return super().load_checkpoint(*args, **kwargs)


class OwnAdamW(torch.optim.AdamW):
    pass


def figures(device):
    """On a GPU there are fewer, since that check has to end within ten minutes."""
    is_cpu, threads, model = device == "cpu", torch.get_num_threads(), Transformer()
    torch.set_num_threads(1 if is_cpu else threads)  # Where a device trains, the writer finds a free core.
    (copy, size, every), saves = measure(model, device), SAVES if is_cpu else 5
    for name, saver in {"ours": ours(), **PEERS}.items():
        is_ours = name == "ours"
        clock = run(saver, model, device, every, saves if is_ours else 6 if is_cpu else 3)
        yield in_copies(f"Lost to a warm save / plain copy: {name}", warm(clock), copy, 0.45 if is_ours else None)
        yield in_copies(f"Lost to the first save / plain copy: {name}", clock.lost[0], copy, 2 if is_ours else None)
    yield in_copies(
        "Lost to an epoch's end: best, interval and last", all_three(model, device, every, saves), copy, 0.7
    )
    yield from many_tensors(device, saves)
    if not is_cpu:
        return
    hook = at("on_train_epoch_end", lambda trainer: None)
    yield in_copies("An epoch's end, with a hook", all_three(model, device, every, saves, hook), copy, 1)
    clock = run(lambda *where: (ours()(*where)[0], [OnlyLoads()]), model, device, every)
    yield in_copies("Lost to a warm save, beside a CheckpointIO that only loads", warm(clock), copy, 0.45)
    yield from other_optimizers()
    peak, kept = extra_memory(ours(), model, size)
    yield Figure("Extra peak memory / checkpoint", peak, "", 1.15)
    yield Figure("Memory kept after fit / checkpoint", kept, "", 0.05)
    peak, _ = extra_memory(ours(background=False), model, size)
    yield Figure("Extra peak memory / checkpoint, background=False", peak, "", 0.15)
    yield from large_model()
    torch.set_num_threads(threads)
    yield from both_cores_busy()


def other_optimizers():
    makers = {"a subclass of AdamW": partial(OwnAdamW, lr=1e-5, fused=True)}
    for name in "timm.optim.lamb.Lamb", "schedulefree.AdamWScheduleFree":
        try:
            makers[name] = optimizer_named(name)
        except (ImportError, AttributeError):
            print(f"{name} is not installed, so it is left out.")
    for name, make in makers.items():
        model = Transformer(optimizer=make)
        copy, _, every = measure(model, "cpu")
        yield in_copies(f"Lost to a warm save, {name}", warm(run(ours(), model, "cpu", every)), copy, 0.6)


def both_cores_busy():
    model = Transformer(stand_in=False)
    copy, _, every = measure(model, "cpu", 1.5 * SECONDS_APART)
    for name, saver in {"ours": ours(), **PEERS}.items():
        clock = run(saver, model, "cpu", every, saves=6)
        yield in_copies(f"Both cores busy, lost by the next step: {name}", warm(clock), copy)


def many_tensors(device, saves):
    model = Transformer(192, 128, tokens=64)
    copy, _, every = measure(model, device)
    clock = run(ours(), model, device, every, saves)
    yield in_copies("Lost to a warm save / plain copy, 9,216 tensors", warm(clock), copy, 1.5)
    firsts = [clock.lost[0], *(run(ours(), model, device, every, 1).lost[0] for _ in range(saves // 5))]
    yield in_copies("Lost to the first save / plain copy, 9,216 tensors", median(firsts), copy, 3)


def large_model():
    model = Transformer(120, 512)
    copy, _, every = measure(model, "cpu", 30)
    yield in_copies("Lost to a warm save / plain copy, 4.5 GB", warm(run(ours(), model, "cpu", every, saves=4)), copy)
