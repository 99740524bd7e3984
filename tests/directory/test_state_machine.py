"""Saves, crashes, restarts and deletions by hand in any order, against a model of two lists."""

import os
import shutil
import signal
import tempfile
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lightning_ckpt_hooks import (
    BestCheckpoint,
    IntervalCheckpoint,
    best_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from tests.kit import EVERY_CASE, Crash, Model, count_in, crash_after, fit
from tests.ranks import launch
from tests.saving.test_faults import fault_at

KEEP, TOP = 2, 2


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.recent, self.best = [], {}  # Steps; and step to score.

    def teardown(self):
        shutil.rmtree(self.folder)

    @property
    def step(self):
        return max([0, *self.recent, *self.best])

    def run(self, scores, *callbacks, epochs=None):
        savers = (
            IntervalCheckpoint(self.folder, keep_last=KEEP),
            BestCheckpoint(self.folder, monitor="score", mode="max", save_top_k=TOP),
        )
        model = Model([0] * self.step + scores + [0])
        fit(
            *savers,
            *callbacks,
            model=model,
            train=1,
            max_epochs=self.step + (epochs or len(scores)),
            ckpt_path="last",
            num_sanity_val_steps=0,
        )

    @rule(scores=st.lists(st.integers(0, 5), min_size=1, max_size=3), crashes=st.booleans())
    def train(self, scores, crashes):
        start = self.step
        with suppress(Crash):
            self.run(scores, crash_after(start + len(scores)), epochs=len(scores) + crashes)
        for step, score in enumerate(scores, start + 1):
            self.recent = [*self.recent, step][-KEEP:]
            self.best = dict(sorted({**self.best, step: score}.items(), key=lambda e: (-e[1], e[0]))[:TOP])

    @rule(stage=st.integers(1, 4))
    def killed_before_the_rename(self, stage):
        def work(rank):
            with fault_at(stage, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                self.run([9])

        assert launch(work, size=1)[0].exit_code == -9

    @precondition(lambda self: self.recent or self.best)
    @rule(data=st.data())
    def delete_by_hand(self, data):
        victim = data.draw(st.sampled_from(range(len(self.recent) + len(self.best))))
        file = list_checkpoints(self.folder)[victim]
        os.remove(file)
        if file.score is None:
            self.recent.remove(file.step)
        else:
            del self.best[file.step]
        with suppress(FileNotFoundError):
            os.remove(f"{self.folder}/last.ckpt")

    @rule()
    def lose_the_record(self):
        with suppress(FileNotFoundError):
            os.remove(f"{self.folder}/.ckpt-hooks.jsonl")

    @invariant()
    def folder_matches(self):
        files = list_checkpoints(self.folder)
        assert [each.step for each in files if each.score is None] == self.recent
        assert {each.step: each.score for each in files if each.score is not None} == self.best
        assert all(count_in(each) == each.step for each in files)
        if files:
            assert count_in(latest_checkpoint(self.folder)) == self.step
        if self.best:
            assert count_in(best_checkpoint(self.folder)) == max(self.best, key=lambda step: (self.best[step], -step))


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=100 if EVERY_CASE else 10, stateful_step_count=12, deadline=None, derandomize=True, database=None
)
