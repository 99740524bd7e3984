"""The README's picture: the loss of a job that is killed three times, over that of a whole run."""

import csv
import os
import runpy
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import lightning.pytorch as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure

from lightning_ckpt_hooks import IntervalCheckpoint
from tests.kit import ROOT, at
from tests.ranks import launch

DIGITS = runpy.run_path(str(ROOT / "examples/digits.py"))
KILLS, EVERY = (28, 56, 88), 12
SAVERS = {
    "IntervalCheckpoint": partial(IntervalCheckpoint, every_n_train_steps=EVERY),
    "Lightning's ModelCheckpoint": partial(ModelCheckpoint, every_n_train_steps=EVERY, save_last=True),
}


def job(saver, folder, kill_at, rank):
    L.seed_everything(0, verbose=False)
    kill = at("on_train_batch_start", lambda _: os.kill(os.getpid(), signal.SIGKILL), kill_at)
    L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=6,
        logger=CSVLogger(folder, flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[saver(f"{folder}/ckpts"), kill],
    ).fit(DIGITS["Classifier"](), datamodule=DIGITS["Digits"](), ckpt_path="last")


def losses(saver, kills):
    """By step, the loss that was logged last, in any of the logger's versions."""
    with tempfile.TemporaryDirectory() as folder:
        for step in *kills, -1:
            outcomes = launch(partial(job, saver, folder, step))
            assert any(each.exit_code for each in outcomes) == (step > 0), outcomes
        tables = sorted(Path(folder).glob("*/version_*/metrics.csv"))
        rows = [row for table in tables for row in csv.DictReader(table.read_text().splitlines())]
    return dict(sorted({int(e["step"]): float(e["train/loss_step"]) for e in rows if e["train/loss_step"]}.items()))


def main(path):
    picture = Figure(figsize=(10, 2.7), layout="constrained")
    for axis, (name, saver) in zip(picture.subplots(1, 2, sharey=True), SAVERS.items(), strict=True):
        whole, killed = losses(saver, ()), losses(saver, KILLS)
        other = sum(whole.get(step) != killed.get(step) for step in whole.keys() | killed.keys())
        axis.plot(whole.keys(), whole.values(), color="#c3c8cf", linewidth=4, label="never stopped")
        axis.plot(killed.keys(), killed.values(), color="#d1242f" if other else "#1f6feb", linewidth=1, label="killed")
        for step in KILLS:
            axis.axvline(step, color="#57606a", linestyle=":", linewidth=1)
        axis.set(yscale="log", xlabel="step (dotted: SIGKILL)")
        axis.set_title(f"{name}: {other} of {len(whole)} steps differ", fontsize=11)
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(frameon=False, loc="lower left")
    picture.axes[0].set_ylabel("training loss")
    picture.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
