import re

import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import IntervalCheckpoint, LogPrinter
from lightning_ckpt_hooks.metrics import window
from tests.kit import Crash, Model, at, batches, crash_after, fit
from tests.ranks import on_ranks


class Logs(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", self.global_step + 4.0 * self.global_rank, on_epoch=True)
        return -self.count


def lines(capture):
    printed = [each for each in capture.readouterr().out.splitlines() if each.startswith("epoch")]
    return [re.sub(r" \| [\d.e-]+ s(/step \| \d+:\d\d:\d\d left)?$", " | TIME", each) for each in printed]


def test_global_means_since_the_last_line_printed_once(capfd):
    on_ranks(
        lambda rank: (
            fit(LogPrinter(every_n_train_steps=3), model=Logs([rank, 1]), train=batches(4, 1 + 2 * rank)).global_step
        )
    )
    assert lines(capfd) == [
        "epoch 0/2 | step 3 | loss=4 | lr=1 | TIME",
        "epoch 0/2 | step 4 | validation | score=0.5",
        "epoch 0/2 | step 4 | end of epoch | loss=4.5 | TIME",
        "epoch 1/2 | step 6 | loss=7 | lr=1 | TIME",
        "epoch 1/2 | step 8 | validation | score=1",
        "epoch 1/2 | step 8 | end of epoch | loss=8.5 | TIME",
    ]


def test_the_means_carry_over_a_resume(capfd):
    def work(rank):
        def run(*callbacks):
            fit(
                LogPrinter(every_n_train_steps=6),
                IntervalCheckpoint("ckpts"),
                *callbacks,
                model=Logs(),
                max_steps=10,
                ckpt_path="last",
            )

        with pytest.raises(Crash):
            run(crash_after(5))
        run()

    on_ranks(work)
    assert [each for each in lines(capfd) if "lr" in each] == ["epoch 1/3 | step 6 | loss=4.5 | lr=1 | TIME"]


def test_a_long_stretch_is_folded_into_the_same_mean(capsys, monkeypatch):
    monkeypatch.setattr(window, "_LONGEST", 3)
    data = [torch.zeros(size, 2) for size in range(1, 9)]
    fit(LogPrinter(every_n_train_steps=8), model=Logs(), train=DataLoader(data, None), max_epochs=1)
    mean = sum(step * (step + 1) for step in range(8)) / sum(range(1, 9))
    assert lines(capsys)[0] == f"epoch 0/1 | step 8 | loss={mean:.5g} | lr=1 | TIME"


def test_a_request_on_one_rank(capfd):
    def work(rank):
        printer = LogPrinter()
        fit(printer, at("on_train_batch_end", lambda trainer: printer.request(), 1, rank=1), model=Logs(), max_epochs=1)

    on_ranks(work)
    assert [each for each in lines(capfd) if "lr" in each] == ["epoch 0/1 | step 2 | loss=2.5 | lr=1 | TIME"]


def test_time_left_follows_the_pace(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    tick = at("on_train_batch_end", lambda trainer: clock.__setitem__(0, clock[0] + 30))
    fit(LogPrinter(every_n_train_steps=1), tick, max_epochs=3, accumulate_grad_batches=2)
    assert capsys.readouterr().out.splitlines()[0] == "epoch 0/3 | step 1 | lr=1 | 60 s/step | 0:05:00 left"


def test_a_progress_bar_is_cleared_before_each_line(capsys):
    fit(LogPrinter(every_n_train_steps=2), TQDMProgressBar(), model=Logs(), max_epochs=1, enable_progress_bar=True)
    shown = [each.rsplit("\r", 1)[-1] for each in capsys.readouterr().out.split("\n") if "| step" in each]
    assert [each[:16] for each in shown] == ["epoch 0/1 | step"] * 3
