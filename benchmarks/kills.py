"""SIGKILL a run at random moments, ours beside stock Lightning, and see what is left.

The system's temporary folder is put on another file system than the checkpoints, as on most clusters.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_ckpt_hooks import IntervalCheckpoint, latest_checkpoint
from tests.kit import Model, at, count_in, fit, trainer
from tests.ranks import launch
from tests.sharded.kit import Net, data, stored

BALLAST = 5_000_000  # 20 MB.


def saver_for(name, folder):
    if name == "ours":
        return IntervalCheckpoint(folder, every_n_train_steps=1, keep_last=1)
    return ModelCheckpoint(folder, every_n_train_steps=1)


def train(name, folder, temporary, ready):
    tempfile.tempdir = temporary
    saver = saver_for(name, folder)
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
        return verdict(name, folder, loads)


def verdict(name, folder, loads):
    whole = [loads(path) for path in Path(folder).glob("*.ckpt")]
    usable = loads(latest_checkpoint(folder)) if name == "ours" else any(whole)
    return Counter({"left a torn file": not all(whole), "left nothing to load": not usable})


def train_sharded(name, folder, delay, victim, rank):
    """One rank is killed, at a random moment after the first save. The other has to end by itself."""

    def start_timer(trainer):
        if rank == victim and not timer.ident and trainer.global_step > 2 and any(Path(folder).glob("*.ckpt")):
            timer.start()

    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    model, strategy = Net(width=BALLAST // 27), ModelParallelStrategy(2, 1)
    trainer(saver_for(name, folder), at("on_train_batch_start", start_timer), strategy=strategy, max_epochs=-1).fit(
        model, data()
    )


def loads_sharded(path):
    try:
        return bool(stored(path)["optimizer_0"] and torch.load(Path(path, "meta.pt"))["global_step"])
    except BaseException:  # That of torch.distributed.checkpoint is no Exception.
        return False


def sharded_trial(name, delay, root, other):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        victim = int(delay * 1e6) % 2
        outcomes = launch(partial(train_sharded, name, folder, 3 * delay, victim), timeout=120)
        assert outcomes[victim].exit_code == -9, outcomes[victim].trace
        return verdict(name, folder, loads_sharded)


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
    importlib.import_module("lightning_ckpt_hooks.saving.sharded.backend")
    for (kind, run), name in product({"one file": trial, "FSDP2": sharded_trial}.items(), ("ours", "ModelCheckpoint")):
        delays, total = random.Random(0), Counter()
        for _ in range(options.trials):
            total.update(run(name, delays.uniform(0, 0.2), options.dir, options.other))
        counts = ", ".join(f"{n} {what}" for what, n in total.items())
        print(f"{kind:9} {name:16} of {options.trials} kills: {counts}", flush=True)


if __name__ == "__main__":
    main()
