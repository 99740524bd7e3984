"""What the callbacks cost on steps that save nothing, on two gloo ranks."""

import io
import sys
import tempfile
import time
from functools import partial
from statistics import median

import lightning.pytorch as L
import torch
from torch.utils.data import DataLoader, IterableDataset

import lightning_ckpt_hooks as hooks
from benchmarks.report import Figure, ms
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.logging import move_if_needed
from lightning_ckpt_hooks.run.callback import RunCallback
from tests.family import family
from tests.kit import ListLogger, trainer
from tests.ranks import on_ranks


class Logs(L.LightningModule):
    def __init__(self, keys, sync_dist=False, busy=0.0):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)
        self.keys, self.sync_dist, self.busy = [f"key{n}" for n in range(keys)], sync_dist, busy
        self.starts = []

    def training_step(self, batch, batch_idx):
        self.starts.append(time.perf_counter())
        while time.perf_counter() < self.starts[-1] + self.busy:
            pass
        loss = self.layer(batch).sum()
        for key in self.keys:
            self.log(key, loss, sync_dist=self.sync_dist)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Shortcut(RunCallback):
    """LogReducer's shortcut in `self.log`, without the reduction."""

    def _attach(self, run):
        run.on(Event.MOVE_VALUE, move_if_needed)
        run.on(Event.BATCH_START, partial(self.extend, run))
        self.known = set()

    def extend(self, run):
        results = run.trainer.fit_loop.epoch_loop._results
        if len(results) > len(self.known):
            for key in results.keys() - self.known:
                run.seams.install_on(Event.MOVE_VALUE, results[key])
            self.known = set(results)


def step_time(model, *callbacks, steps=60, log_every=1):
    made = trainer(*callbacks, logger=ListLogger(), log_every_n_steps=log_every, max_steps=steps)
    made.fit(model, torch.ones(steps + 1, 4, 32))
    return (model.starts[-1] - model.starts[3]) / (steps - 4)


def in_turns(count, **variants):
    """Each variant's mean step time, as the median of some rounds. They take turns, so that all meet the same drift."""

    def work(rank):
        sys.stdout = io.StringIO()  # Some callbacks print.
        torch.set_num_threads(1)
        rounds = [{name: measure() for name, measure in variants.items()} for _ in range(count)]
        return {name: median(each[name] for each in rounds) for name in variants}

    return on_ranks(work, timeout=600)[0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(IMAGES)


IMAGES = torch.ones(60 * 2 * 16, 3, 32, 32)
DATA = {"shuffled": lambda: DataLoader(IMAGES, 16, shuffle=True), "stream": lambda: DataLoader(Stream(), 16)}


def busy_step(make_loader, folder=None, steps=55):
    """Of about 20 ms. Lightning reads a stream without a length ahead, which is exact resume's dearest case."""
    model, savers = Logs(2, busy=0.015), []
    if folder:
        savers = hooks.IntervalCheckpoint(folder, keep_last=1), hooks.BestCheckpoint(folder, monitor="key0", mode="min")
    made = trainer(*savers, logger=ListLogger(), max_steps=steps, use_distributed_sampler=True)
    made.fit(model, make_loader())
    return (model.starts[-1] - model.starts[3]) / (steps - 4)


def figures(device):
    times = in_turns(
        7,
        none=lambda: step_time(Logs(32)),
        shortcut=lambda: step_time(Logs(32), Shortcut()),
        ours=lambda: step_time(Logs(32), hooks.LogReducer()),
        sync=lambda: step_time(Logs(32, sync_dist=True), steps=25),
        many=lambda: step_time(Logs(320), hooks.LogReducer(), steps=12),
    )
    none, shortcut, ours, sync, many = times.values()
    yield Figure("Log step / no reduction: LogReducer", ours / none, f"{ms(ours)} / {ms(none)}", 1.15)
    yield Figure("Log step / no reduction: sync_dist=True", sync / none, f"{ms(sync)} / {ms(none)}")
    yield Figure("Log step with LogReducer / with its shortcut alone", ours / shortcut, f"{ms(ours)} / {ms(shortcut)}")
    yield Figure("Log step with sync_dist=True / with LogReducer", sync / ours, "", least=2.5)
    yield Figure("Log step with 320 keys / with 32", many / ours, f"{ms(many)} / {ms(ours)}", 10)

    with tempfile.TemporaryDirectory() as folder:
        torch.save(Logs(0).state_dict(), f"{folder}/start.pt")
        bare, full = in_turns(
            20,
            bare=lambda: step_time(Logs(2, busy=0.015), steps=55, log_every=50),
            full=lambda: step_time(Logs(2, busy=0.015), *family(folder, "layer"), steps=55, log_every=50),
        ).values()
    yield Figure("Step with all 15 callbacks / with none", full / bare, f"{ms(full)} / {ms(bare)}", 1.03)

    for data, make in DATA.items():
        with tempfile.TemporaryDirectory() as folder:
            bare, saved = in_turns(20, bare=partial(busy_step, make), saved=partial(busy_step, make, folder)).values()
        yield Figure(f"Step with the two savers / with none: {data}", saved / bare, f"{ms(saved)} / {ms(bare)}", 1.02)
