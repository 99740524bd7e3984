"""What training loses to a background save, inside a real `fit`."""

import gc
import os
import tempfile
import threading
import time
from statistics import median

import psutil
import torch

from benchmarks.peers import PEERS
from benchmarks.report import Figure, ms
from benchmarks.workload import Clock, PlainCopy, Transformer
from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from tests.kit import at, trainer

SAVES = 12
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


def all_three(model, device, every, *others):
    """At an epoch's end: an empty validation, and then best, interval and `last.ckpt` are all due."""
    clock = Clock(every)
    with tempfile.TemporaryDirectory() as folder:
        savers = IntervalCheckpoint(folder, keep_last=1), BestCheckpoint(folder, monitor="score", mode="max")
        made = trainer(clock, *savers, *others, accelerator=device, max_steps=6 * every + 1)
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


def figures(device):
    threads, model = torch.get_num_threads(), Transformer()
    torch.set_num_threads(1 if device == "cpu" else threads)  # Where a device trains, the writer finds a free core.
    copy, size, every = measure(model, device)
    for name, saver in {"ours": ours(), **PEERS}.items():
        clock, is_ours = run(saver, model, device, every, SAVES if name == "ours" else 6), name == "ours"
        yield in_copies(f"Lost to a warm save / plain copy: {name}", warm(clock), copy, 0.5 if is_ours else None)
        yield in_copies(f"Lost to the first save / plain copy: {name}", clock.lost[0], copy, 2 if is_ours else None)
    yield in_copies(
        "Lost to an epoch's end: validation, best, interval and last", all_three(model, device, every), copy
    )
    if device == "cuda":  # The GPU check has to end within ten minutes.
        return
    hook = at("on_train_epoch_end", lambda trainer: None)
    yield in_copies("The same, with an on_train_epoch_end hook", all_three(model, device, every, hook), copy)

    peak, kept = extra_memory(ours(), model, size)
    yield Figure("Extra peak memory / checkpoint", peak, "", 1.15)
    yield Figure("Memory kept after fit / checkpoint", kept, "", 0.05)
    yield Figure(
        "Extra peak memory / checkpoint, background=False",
        extra_memory(ours(background=False), model, size)[0],
        "",
        0.15,
    )
    yield from other_shapes()
    torch.set_num_threads(threads)
    yield from both_cores_busy()


def both_cores_busy():
    model = Transformer(stand_in=False)
    copy, _, every = measure(model, "cpu", 1.5 * SECONDS_APART)
    for name, saver in {"ours": ours(), **PEERS}.items():
        clock = run(saver, model, "cpu", every, saves=6)
        yield in_copies(f"Both cores busy, lost by the next step: {name}", warm(clock), copy)


def other_shapes():
    for name, shape, seconds in ("9,216 tensors", (192, 128), 2 * SECONDS_APART), ("4.5 GB", (120, 512), 30):
        model = Transformer(*shape)
        copy, _, every = measure(model, "cpu", seconds)
        clock = run(ours(), model, "cpu", every, saves=4)
        yield in_copies(f"Lost to a warm save / plain copy, {name}", warm(clock), copy)
        yield in_copies(f"Lost to the first save / plain copy, {name}", clock.lost[0], copy)
