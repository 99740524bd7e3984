"""Kill all ranks of digits.py in mid-epoch, as a cluster might, and start the same command again.

Then train once more with no kill, and compare.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from lightning_ckpt_hooks import best_checkpoint, latest_checkpoint, list_checkpoints

ROOT = Path("runs/demo")
KILLED, STRAIGHT = ROOT / "killed", ROOT / "straight"
STEPS_BEFORE_KILL = 60


def command(folder):
    return [sys.executable, str(Path(__file__).with_name("digits.py")), "--dir", str(folder)]


def newest_step():
    """Of the interval files. The best ones have a score."""
    return max((each.step for each in list_checkpoints(KILLED / "checkpoints") if each.score is None), default=0)


def train_and_kill():
    job = subprocess.Popen(command(KILLED), start_new_session=True)
    try:
        while job.poll() is None and newest_step() < STEPS_BEFORE_KILL:
            time.sleep(0.005)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        if sys.stdout.isatty():
            print("\033[?25h")  # A progress bar may have hidden the cursor.
    if job.wait() != -signal.SIGKILL:
        sys.exit("The job has ended before its kill.")


def are_equal(find):
    one, other = (torch.load(find(each / "checkpoints"), weights_only=True) for each in (KILLED, STRAIGHT))
    return all(torch.equal(weight, other["state_dict"][key]) for key, weight in one["state_dict"].items())


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    train_and_kill()
    print(f"\nKilled with SIGKILL, with step {newest_step()} saved. Starting the same command again.\n", flush=True)
    subprocess.run(command(KILLED), check=True)
    print("\nTraining once more, with no kill.\n", flush=True)
    subprocess.run(command(STRAIGHT), check=True)
    if not (are_equal(latest_checkpoint) and are_equal(best_checkpoint)):
        sys.exit("\nThe weights of the two runs differ.")
    print("\nThe last and the best weights of the two runs are identical.")


if __name__ == "__main__":
    main()
