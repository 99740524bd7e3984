import json
import math
from contextlib import suppress
from pathlib import Path

import pytest

from lightning_ckpt_hooks import BestStatsTracker, IntervalCheckpoint
from tests.kit import Crash, Model, batches, crash_after, fit, our_warnings
from tests.ranks import on_ranks


class Two(Model):
    def training_step(self, batch, batch_idx):
        self.log("train", 10.0 * self.current_epoch + self.global_rank, on_step=False, on_epoch=True)
        return -self.count


def test_best_and_latest_on_two_ranks_across_a_resume(capfd):
    def work(rank):
        for epochs in 2, 3:
            tracker = BestStatsTracker(monitor="score", mode="max", also=["train"], path="out/stats.json")
            model = Two([[0.25, 0.5, math.nan], [0.25, 1, 0]][rank])
            made = fit(tracker, IntervalCheckpoint("ckpts"), model=model, max_epochs=epochs, ckpt_path="last")
        made.test(model, batches(1), ckpt_path="ckpts/epoch=0-step=4.ckpt", verbose=False)
        return tracker.best, tracker.latest["epoch"]

    best = {"epoch": 1, "step": 8, "score": 0.75, "train": 10.5}
    assert on_ranks(work) == [(best, 2)] * 2
    _, line = [each for each in capfd.readouterr().out.splitlines() if each.startswith("{")]
    latest = {"epoch": 2, "step": 12, "score": None, "train": 20.5}
    assert json.loads(line) == {"monitor": "score", "mode": "max", "best": best, "latest": latest}
    assert Path("out/stats.json").read_text() == line + "\n"


def test_a_misspelt_extra_is_named():
    tracker = BestStatsTracker(monitor="score", mode="min", also="trian")
    with our_warnings() as messages:
        fit(tracker, model=Two([0.6]))
    assert tracker.best == {"epoch": 0, "step": 4, "score": 0.6, "trian": None}
    assert "Did you mean 'train'" in messages[0]


def test_an_unwritable_path_fails_before_training():
    Path("file").touch()
    model = Two([1])
    with pytest.raises(OSError, match=r"Cannot write .*file/stats\.json"):
        fit(BestStatsTracker(monitor="score", mode="min", path="file/stats.json"), model=model)
    assert model.count == 0


def test_what_another_run_has_written_stays_and_a_run_replaces_its_own():
    def run(folder, scores, *callbacks):
        tracker = BestStatsTracker(monitor="score", mode="max", path="stats.json")
        model = Model([*scores, 0])
        with our_warnings() as messages, suppress(Crash):
            fit(tracker, IntervalCheckpoint(folder), *callbacks, model=model, max_epochs=len(scores), ckpt_path="last")
        return messages

    assert run("a", [1]) == []
    assert "this run's are in stats-v1.json" in run("b", [2])[0]
    assert run("b", [2, 3, 4], crash_after(9)) == run("b", [2, 3, 4]) == run("b", [2, 3, 4]) == run("a", [1, 1.5]) == []
    scores = {path.name: json.loads(path.read_text())["best"]["score"] for path in Path().glob("stats*")}
    assert scores == {"stats.json": 1.5, "stats-v1.json": 4}


def test_a_score_from_a_launch_for_debugging_is_kept_apart():
    for epochs, limit in (1, 1.0), (2, 1), (3, 1.0):
        tracker = BestStatsTracker(monitor="score", mode="max", path="stats.json")
        options = {"val": 2, "limit_val_batches": limit, "max_epochs": epochs, "ckpt_path": "last"}
        fit(tracker, IntervalCheckpoint("ckpts"), model=Model([5, 9, 1]), **options)
    scores = {path.name: json.loads(path.read_text())["best"]["score"] for path in Path().glob("stats*")}
    assert (tracker.best["score"], scores) == (5, {"stats.json": 5, "stats-v1.json": 9})
