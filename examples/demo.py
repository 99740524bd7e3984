"""Start digits.py, kill all its ranks in mid-run as a cluster might, and start the same command again."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from lightning_ckpt_hooks import list_checkpoints

COMMAND = [sys.executable, str(Path(__file__).with_name("digits.py"))]
FOLDER = "runs/digits/checkpoints"
STEPS_BEFORE_KILL = 100


def newest_step():
    return max((each.step or 0 for each in list_checkpoints(FOLDER)), default=0)


def main():
    kill_at = newest_step() + STEPS_BEFORE_KILL
    job = subprocess.Popen(COMMAND, start_new_session=True)
    try:
        while job.poll() is None and newest_step() < kill_at:
            time.sleep(0.1)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        if sys.stdout.isatty():
            print("\033[?25h")  # A progress bar may have hidden the cursor.
    if job.wait() != -signal.SIGKILL:  # An earlier demo has finished the job, or it has failed.
        sys.exit(job.returncode)
    print(f"\nKilled with SIGKILL, with step {newest_step()} saved. Starting the same command again.\n", flush=True)
    sys.exit(subprocess.call(COMMAND))


if __name__ == "__main__":
    main()
