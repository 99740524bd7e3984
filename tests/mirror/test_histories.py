"""A folder and its mirror through any history, without a Trainer: saves, kills, outages, machines and rollbacks."""

import errno
import itertools
import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.branching import passed_by
from lightning_ckpt_hooks.directory.commit import Commit, NewFile, Output
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.lineage import branched
from lightning_ckpt_hooks.directory.retention import KeepBest, KeepLatest
from lightning_ckpt_hooks.directory.scanning import scan
from lightning_ckpt_hooks.filesystems import retry
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats.metadata import FileMetadata, Measure
from lightning_ckpt_hooks.mirror.pair import Pair
from lightning_ckpt_hooks.mirror.transfer import Transfer
from lightning_ckpt_hooks.policy.scores import Monitor
from tests.kit import EVERY_CASE

SELDOM = st.sampled_from([False, False, False, True])
KILL = st.sampled_from([None] * 12 + list(range(1, 13)))
LAUNCH = {
    "machine": st.sampled_from(["same", "same", "stale", "stale", "fresh"]),
    "how": st.sampled_from(["last"] * 6 + ["rollback", "rollback", "afresh"]),
    "pick": st.integers(0, 9),
    "limits": st.tuples(st.integers(1, 2), st.integers(1, 2)),
    "light": st.tuples(SELDOM, SELDOM),
    "debugs": SELDOM,
}


class Killed(BaseException):
    pass


class Faulty(LocalStore):
    """Its calls fail while it is down. Once the world's count of changes runs out, the process is as good as dead."""

    def __init__(self, root, world):
        super().__init__(root)
        self.world, self.is_down = world, False

    def __getattribute__(self, name):
        if name in ("list", "stat", "open", "create", "write", "rename", "append", "remove") and self.is_down:
            raise OSError(errno.EIO, "down")
        if name in ("write", "rename", "append", "remove", "remove_folder") and self.world.changes_left is not None:
            self.world.changes_left -= 1
            if self.world.changes_left <= 0:
                raise Killed
        return super().__getattribute__(name)


class Histories(RuleBasedStateMachine):
    """What must exist is worked out from a list of all that was ever committed."""

    def __init__(self):
        super().__init__()
        self.root, self.clock, self.changes_left = tempfile.mkdtemp(), itertools.count(1), None
        self.patches = [mock.patch.object(os, "fsync", lambda _: None), mock.patch.object(retry, "PAUSES", ())]
        self.patches.append(mock.patch.object(warnings, "warn", lambda *_, **__: None))
        for each in self.patches:
            each.start()
        self.far, self.disks, self.pair = Faulty(f"{self.root}/far", self), [], None
        self.committed, self.users_files, self.left_behind = [], {}, set()
        self.far_last = None

    def teardown(self):
        self.die()
        for each in self.patches:
            each.stop()
        shutil.rmtree(self.root)

    def die(self):
        for folder in getattr(self, "folders", ()):
            if folder._lock:
                folder._lock.release()
        self.pair, self.folders, self.changes_left = None, (), None

    @contextmanager
    def killed_at(self, change):
        self.changes_left = change
        try:
            yield
        except Killed:
            self.die()
        self.changes_left = None

    @initialize(fixed_names=st.booleans(), **LAUNCH)
    def begin(self, fixed_names, **options):
        self.fixed_names = fixed_names
        self.launch(**options)

    @rule(**LAUNCH)
    def launch(self, machine, how, pick, limits, light, debugs):
        self.die()
        if machine == "fresh" or not self.disks:
            self.disks.append(Faulty(f"{self.root}/disk-{len(self.disks)}", self))
        elif machine == "stale":
            self.disks.append(self.disks.pop(0))
        stores = [self.disks[-1]] + [self.far] * (not self.far.is_down)
        found = catalog.furthest_first([(each, e) for each in stores for e in scan(each).values()], resumable=True)
        found = [each for each in found if each[1].is_good and (how == "rollback" or not each[1].guest)]
        if self.far.is_down and not found:
            return  # That launch ends with an error.
        store, source = found[pick % len(found) * (how == "rollback")] if found and how != "afresh" else (None, None)
        self.run, self.step = (source.run, source.step) if source else (f"run {next(self.clock)}", 0)
        self.folders = home, mirror = Folder(stores[0], self.run), Folder(self.far, self.run)
        places = self.folders[: len(stores)]
        for each in places:
            each.open()
        self.line, named = source.line if source else (), store.path(source.name) if source else ""
        if passed_by(places[:1], places[1:], self.line, self.step, named if how == "rollback" else "", any_kind=False):
            assert how != "last" or not source, "A plain relaunch has made a branch."
            self.line, self.far_last = branched(self.line, self.step, next(self.clock)), None
            later = (e for each in places for e in each.own_files() if e.step > self.step and not e.monitor)
            self.left_behind |= {each.order for each in later}
        if source:  # To name a file that was left behind is to take its line up again.
            self.left_behind -= {
                each["order"]
                for each in self.committed
                if each["line"] == self.line[: len(each["line"])] and self.is_on_line(each)
            }
        self.keeps = {"interval": KeepLatest(limits[0]), "best": KeepBest(Monitor("m", "min"), limits[1])}
        self.light, self.measure = light, Measure(1 if debugs else None, 10)
        for each in self.folders:
            each.join(self.line, [])
        self.last = LastName(home, ["interval"], link=False)
        self.last.catch_up()
        lasts = {home: self.last, mirror: LastName(mirror, ["interval"], link=False)}
        self.pair = Pair(home, mirror, lambda: self.keeps, lasts.get)
        self.pair.fetch_best()

    def is_on_line(self, file):
        forks = self.line[len(file["line"]) :]
        return not forks or file["step"] <= forks[0][1]

    @precondition(lambda self: self.pair)
    @rule(
        saves=st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9), SELDOM), min_size=1, max_size=4),
        kill=KILL,
        syncs=st.booleans(),
    )
    def train(self, saves, kill, syncs):
        with self.killed_at(kill and kill * len(saves)):
            for steps, score, diverges in saves:
                self.save(steps, score, diverges and score == 9)
                if syncs:
                    self.sync()

    def save(self, steps, score, diverges):
        home, order, self.step = self.pair.home, next(self.clock), self.step + steps
        files = {False: [], True: []}
        for owner, light in zip(("best", "interval"), self.light, strict=True):
            name = f"{owner}.ckpt" if self.fixed_names else f"{owner}-step={self.step}.ckpt"
            entry = FileMetadata(name, self.step, self.step, order, self.run, not light, owner, line=self.line)
            if owner == "interval":
                files[light].append(NewFile(home, entry, self.keeps[owner], self.last))
            elif self.keeps[owner].admits(score, home.series(owner, self.measure), home.exists):
                scored = entry.with_stored({"monitor": "m", "mode": "min", "score": score, "measure": self.measure})
                files[light].append(NewFile(home, scored, self.keeps[owner]))
        content, commit = {"w": torch.ones(1)}, Commit()
        try:
            commit.run([Output(content, own, "w" if diverges else None) for own in files.values() if own])
        finally:
            self.committed += [vars(each.entry) for each in commit.committed if not diverges]
        assert (commit.errors, commit.warnings) == ([], [])

    def sync(self):
        try:
            assert self.pair.push(Transfer(lambda: False), lambda: False) is None
            self.pair.pull(Transfer(lambda: False), lambda: False)
        except OSError:
            assert self.far.is_down

    @precondition(lambda self: self.pair)
    @rule(kill=KILL)
    def the_mirror_works(self, kill):
        with self.killed_at(kill):
            self.sync()

    @rule()
    def an_outage_begins_or_ends(self):
        self.far.is_down = not self.far.is_down

    @precondition(lambda self: self.disks)
    @rule(pick=st.integers(0, 99), to_mirror=st.booleans())
    def the_user_copies_a_file_in(self, pick, to_mirror):
        files, target = sorted(Path(self.root).glob("*/[!.]*.ckpt")), (self.far if to_mirror else self.disks[-1]).url
        if files and os.path.isdir(target):
            copy = Path(shutil.copy(files[pick % len(files)], f"{target}/mine-{next(self.clock)}.ckpt"))
            self.users_files[copy] = copy.read_bytes()

    @precondition(lambda self: self.pair)
    @rule(score=st.integers(0, 9))
    def the_run_ends(self, score):
        self.far.is_down = False
        self.save(1, score, False)
        self.pair.look_again()
        self.sync()
        self.pair.settle()
        assert (self.pair.lacking(), self.pair.downloads()) == ([], [])
        here, there = (
            {(e.owner, e.order) for e in scan(each.store).values() if e.owner and e.run == self.run}
            for each in self.folders
        )
        assert there == here
        for each in self.folders:
            each.close(finished=True)
        self.die()

    def files_in(self, *stores):
        return [entry for each in stores for entry in scan(LocalStore(each.url)).values()]

    @invariant()
    def nothing_that_matters_is_lost(self):
        found = [each for each in self.files_in(self.far, *self.disks) if not each.guest]
        assert not any(each.damaged for each in found)
        for run in {each["run"] for each in self.committed}:
            ever, now = (
                [e for e in self.committed if e["run"] == run],
                [vars(e) for e in found if e.run == run and e.is_good],
            )
            furthest = [max((e["step"] for e in files if e["resumable"]), default=0) for files in (ever, now)]
            assert furthest[1] >= furthest[0]
            for measure in {each["measure"] for each in ever if each["monitor"]}:
                best = [
                    min(e["score"] for e in files if e["monitor"] and e["measure"] == measure and e["owner"])
                    for files in (ever, now)
                ]
                assert best[1] <= best[0]
        assert self.left_behind <= {each.order for each in found}
        assert {path: path.read_bytes() for path in self.users_files} == self.users_files

    @invariant()
    def the_mirrors_last_moves_back_only_for_the_user(self):
        last = next((each for each in self.files_in(self.far) if each.name == "last.ckpt"), None)
        if last and self.far_last and self.far_last.resumable and self.far_last.line == last.line:
            assert last.step >= self.far_last.step
        self.far_last = last


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=3000 if EVERY_CASE else 60, stateful_step_count=20, deadline=None, derandomize=True, database=None
)
