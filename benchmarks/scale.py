"""Many files in a folder, and a resume far into an epoch."""

import io
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import redirect_stderr, suppress
from statistics import mean

import torch
from torch.utils.data import DataLoader

from benchmarks.report import Figure, ms
from lightning_ckpt_hooks import BestCheckpoint, ExactResume, IntervalCheckpoint, list_checkpoints
from tests.kit import Crash, Rising, at, crash, fit


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def save(folder, count, *others):
    """One interval file and one best file at each step, all kept. Names have one length at any count."""
    options = {"every_n_train_steps": 1, "filename": "{step:05d}", "background": False}
    savers = (
        IntervalCheckpoint(f"{folder}/interval", keep_last=count, **options),
        BestCheckpoint(f"{folder}/best", monitor="score", mode="max", save_top_k=count, **options),
    )
    fit(*savers, *others, model=Rising(), train=range(count), max_epochs=1)


def saving_times(folder, few, many):
    """The long run pauses ten times for a short one, so that both meet the same drift of the disk."""
    short = []

    def pause(trainer):
        if trainer.global_step % few == few // 2:
            short.append(timed(lambda: save(f"{folder}/{len(short):04d}", few)))

    total = timed(lambda: save(f"{folder}/long", many, at("on_train_batch_start", pause)))
    return mean(short), total - sum(short)


def listing(folder, count):
    """The time to run `ckpt-hooks ls`, and the peak memory of `list_checkpoints`."""
    command = [sys.executable, "-m", "lightning_ckpt_hooks.cli", "ls", folder]
    seconds = min(timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)) for _ in range(3))
    tracemalloc.start()
    assert len(list_checkpoints(folder)) == count
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, memory


def far_resume(batch=100_000, size=32):
    """The time from `fit` to the first resumed batch, and the time to read the skipped batches."""

    def loader():
        return DataLoader(range(2 * batch * size), size, shuffle=True)

    def resume(path, replay):
        with suppress(Crash), redirect_stderr(io.StringIO()):  # A replay shows a progress bar.
            fit(
                ExactResume(replay=replay),
                at("on_train_batch_start", crash),
                train=loader(),
                max_epochs=1,
                ckpt_path=path,
            )

    with tempfile.TemporaryDirectory() as folder:
        fit(IntervalCheckpoint(folder), ExactResume(), train=loader(), max_steps=batch)
        path = os.path.join(folder, "last.ckpt")
        assert torch.load(path)["global_step"] == batch
        return timed(lambda: resume(path, False)), timed(lambda: resume(path, True))


def figures(device):
    with tempfile.TemporaryDirectory() as folder:
        few, many = saving_times(folder, 1000, 10_000)
        yield Figure("Saving 10,000 files / 1,000, all kept", many / few, f"{ms(many)} / {ms(few)}", 10)
        few, many = listing(f"{folder}/0000/interval", 1000), listing(f"{folder}/long/interval", 10_000)
    yield Figure("ckpt-hooks ls of 10,000 files / 1,000", many[0] / few[0], f"{ms(many[0])} / {ms(few[0])}", 10)
    yield Figure("Memory to list 10,000 files / 1,000", many[1] / few[1], f"{many[1] >> 10} / {few[1] >> 10} KiB", 10)
    skip, replay = far_resume()
    yield Figure("Resume at batch 100,000: skipping / replaying", skip / replay, f"{ms(skip)} / {ms(replay)}", 1)
