"""A two-rank job for real launchers. Rank 1 sends itself a signal, once, at step 6."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as L

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from tests.kit import Model, at, fit


def strike(trainer):
    if not os.path.exists("struck"):
        Path("struck").touch()
        signal.raise_signal(signal.Signals[sys.argv[1]])


if __name__ == "__main__":
    options = {"num_nodes": 2, "devices": 1} if "TORCHELASTIC_RUN_ID" in os.environ else {"devices": 2}
    callbacks = IntervalCheckpoint("ckpts", keep_last=1), BestCheckpoint("ckpts", monitor="score", mode="max")
    # Lightning's launcher looks at the other ranks every five seconds, and must find nothing to kill for.
    slow_exit = L.callbacks.LambdaCallback(
        on_exception=lambda t, m, e: time.sleep(6 * (t.is_global_zero and sys.argv[1] == "SIGTERM"))
    )
    made = fit(
        *callbacks,
        slow_exit,
        at("on_train_batch_end", strike, 6, rank=1),
        model=Model([1, 3, 2]),
        strategy="ddp",
        ckpt_path="last",
        **options,
    )
    print(f"rank {made.global_rank} resumed from {os.path.basename(made.ckpt_path)} and ended at {made.global_step}")
