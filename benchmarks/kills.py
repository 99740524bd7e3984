"""SIGKILL a run at random moments, ours beside stock Lightning, and see what is left.

The system's temporary folder is put on another file system than the checkpoints, as on most clusters.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import IntervalCheckpoint, latest_checkpoint
from tests.kit import Model, at, count_in, fit

BALLAST = 5_000_000  # 20 MB.


def train(name, folder, temporary, ready):
    tempfile.tempdir = temporary
    if name == "ours":
        saver = IntervalCheckpoint(folder, every_n_train_steps=1, keep_last=1)
    else:
        saver = ModelCheckpoint(folder, every_n_train_steps=1)
    saved = at("on_train_batch_start", lambda t: t.global_step > 1 and any(Path(folder).glob("*.ckpt")) and ready.set())
    fit(saver, saved, model=Model(ballast=BALLAST), train=10**4, max_epochs=1)


def loads(path):
    try:
        return count_in(path) > 0
    except Exception:
        return False


def trial(name, delay, root, other):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(dir=root) as folder, tempfile.TemporaryDirectory(dir=other) as temporary:
        ready = context.Event()
        process = context.Process(target=train, args=(name, folder, temporary, ready))
        process.start()
        started = ready.wait(60)
        time.sleep(delay)
        process.kill()
        process.join()
        assert started, "the run saved nothing"
        whole = [loads(path) for path in Path(folder).glob("*.ckpt")]
        usable = loads(latest_checkpoint(folder)) if name == "ours" else any(whole)
    return Counter({"left a torn file": not all(whole), "left nothing to load": not usable})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where checkpoints go")
    parser.add_argument("--other", default="/dev/shm", help="a folder on another file system")
    options = parser.parse_args()
    if os.stat(options.dir).st_dev == os.stat(options.other).st_dev:
        parser.error("--dir and --other are on one file system")
    torch.set_num_threads(1)
    fit(max_steps=1)  # Each trial forks from a process that has imported all it needs.
    for name in "ours", "ModelCheckpoint":
        delays, total = random.Random(0), Counter()
        for _ in range(options.trials):
            total.update(trial(name, delays.uniform(0, 0.2), options.dir, options.other))
        print(
            f"{name:18} of {options.trials} kills: " + ", ".join(f"{n} {what}" for what, n in total.items()), flush=True
        )


if __name__ == "__main__":
    main()
