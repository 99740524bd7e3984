"""Many files in a folder, and a resume far into an epoch."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress

import torch
from torch.utils.data import DataLoader

from benchmarks.report import Figure, ms
from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, list_checkpoints
from tests.kit import Crash, at, crash, fit


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def files(count):
    """The time to save that many files and keep them all, to run `ckpt-hooks ls`, and the memory of a listing."""
    with tempfile.TemporaryDirectory() as folder:
        saver = IntervalCheckpoint(folder, every_n_train_steps=1, keep_last=count)
        saving = timed(lambda: fit(saver, train=DataLoader(range(count)), max_epochs=1))
        command = [sys.executable, "-m", "lightning_ckpt_hooks.cli", "ls", folder]
        listing = min(timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)) for _ in range(3))
        tracemalloc.start()
        assert len(list_checkpoints(folder)) == count
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return saving, listing, memory


def far_resume(batch=100_000, size=32):
    """The time from `fit` to the first resumed batch, and the time to read the skipped batches."""

    def loader():
        return DataLoader(range(2 * batch * size), size, shuffle=True)

    def resume(path, replay):
        with suppress(Crash):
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
    few, many = files(1000), files(10_000)
    yield Figure("Saving 10,000 files / 1,000, all kept", many[0] / few[0], f"{ms(many[0])} / {ms(few[0])}", 10)
    yield Figure("ckpt-hooks ls of 10,000 files / 1,000", many[1] / few[1], f"{ms(many[1])} / {ms(few[1])}", 10)
    yield Figure("Memory to list 10,000 files / 1,000", many[2] / few[2], f"{many[2] >> 10} / {few[2] >> 10} KiB", 10)
    skip, replay = far_resume()
    yield Figure("Resume at batch 100,000: skipping / replaying", skip / replay, f"{ms(skip)} / {ms(replay)}", 1)
