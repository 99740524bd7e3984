"""A two-rank job for real launchers. Rank 1 sends itself a signal, once, at step 6."""

import os
import signal
import sys
import time
from pathlib import Path

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from tests.kit import Model, at, fit, watch_ranks_closely


def strike(trainer):
    if not os.path.exists("struck"):
        Path("struck").touch()
        signal.raise_signal(signal.Signals[sys.argv[1]])


def outlive_the_other_rank(trainer):
    """Lightning's launcher looks at it meanwhile, and must find nothing to kill for."""
    for process in trainer.strategy.launcher.procs if sys.argv[1] == "SIGTERM" else ():
        Path("other-status").write_text(str(process.wait()))
        time.sleep(0.5)


if __name__ == "__main__":
    options = {"num_nodes": 2, "devices": 1} if "TORCHELASTIC_RUN_ID" in os.environ else {"devices": 2}
    callbacks = IntervalCheckpoint("ckpts", keep_last=1), BestCheckpoint("ckpts", monitor="score", mode="max")
    watch_ranks_closely()
    made = fit(
        *callbacks,
        at("on_exception", outlive_the_other_rank, rank=0),
        at("on_train_batch_end", strike, 6, rank=1),
        model=Model([1, 3, 2]),
        strategy="ddp",
        ckpt_path="last",
        **options,
    )
    Path(f"result-{made.global_rank}").write_text(f"{os.path.basename(made.ckpt_path)} {made.global_step}")
