"""Train on two ranks twice: once straight through, and once with SIGKILLs. Then compare the weights."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import lightning as L
import torch
from digits import Classifier, Digits

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, latest_checkpoint

KILLS = 11, 27, 45


class Kill(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == self.step:
            os.killpg(0, signal.SIGKILL)  # Both ranks, without warning, perhaps in the middle of a write.


def train(folder, kill_at):
    L.seed_everything(0, verbose=False)
    callbacks = [IntervalCheckpoint(folder, every_n_train_steps=2, keep_last=2), ExactResume(), Kill(kill_at)]
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), datamodule=Digits(), ckpt_path="last")


def run_job(folder, kill_at=-1):
    command = [sys.executable, __file__, "--train", str(folder), "--kill-at", str(kill_at)]
    job = subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output, _ = job.communicate()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    if job.returncode != (-signal.SIGKILL if kill_at > 0 else 0):
        sys.exit(output)
    return Path(latest_checkpoint(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--kill-at", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, options.kill_at)
        return
    with tempfile.TemporaryDirectory() as root:
        straight = run_job(Path(root, "straight"))
        print(f"Straight through: ended at {straight.name}")
        for step in KILLS:
            print(f"Killed at step {step}: goes on from {run_job(Path(root, 'killed'), step).name}")
        first, second = (torch.load(path)["state_dict"] for path in (straight, run_job(Path(root, "killed"))))
    if not all(torch.equal(first[key], second[key]) for key in first):
        sys.exit("The weights differ.")
    print("The weights are identical.")


if __name__ == "__main__":
    main()
