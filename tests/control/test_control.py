"""`verbose`, the line of a resume, and the commands `status`, `save` and `stop`, beside a real run."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, latest_checkpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.control import liveness, status_file
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import store_at
from tests.kit import ROOT, Model, at, count_in, fit, flip_bit, names, truncate
from tests.ranks import kill_group


def command(*words):
    """In a process without torch."""
    code = "import sys; sys.modules['torch'] = None; from lightning_ckpt_hooks.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=60)


def status(folder="ckpts"):
    return json.loads(command("status", folder, "--json").stdout)


def beside(steer, *callbacks, **options):
    """Train until `steer`, which runs on a thread, is done. Returns its result and the exit status of `fit`."""
    started, code = threading.Event(), 0

    def pace(trainer):
        started.set()
        time.sleep(0.01)
        trainer.should_stop = result.done()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(lambda: started.wait(30) and steer())
        try:
            fit(*callbacks, at("on_train_batch_end", pace), train=10_000, max_epochs=1, **options)
        except SystemExit as exit:
            code = exit.code
    return result.result(), code


@pytest.mark.parametrize("background", [True, False])
def test_verbose_gives_a_line_for_each_save(background, capsys, monkeypatch):
    write = LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *args: (time.sleep(0.2 * args[1].endswith(".ckpt")), write(*args)))
    savers = (
        IntervalCheckpoint("ckpts", verbose=True, background=background),
        BestCheckpoint("b", monitor="score", mode="max", background=background),
    )
    fit(*savers, model=Model([1, 2]))
    lines = re.findall(r"Saved (\S+) \((\S+) kB\): training lost (\S+) s, .* after (\S+) s", capsys.readouterr().out)
    assert [os.path.basename(path) for path, *_ in lines] == ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt"]
    for path, size, _, commit in lines:
        assert float(size) == pytest.approx(os.path.getsize(path) / 1000, abs=0.5)
        assert float(commit) >= 0.2
    assert float(lines[-1][2]) >= 0.1  # Training waits for its last file.


def test_a_resume_says_from_where_and_why(capsys):
    best = BestCheckpoint("ckpts", monitor="score", mode="max", save_optimizer=False)
    fit(IntervalCheckpoint("ckpts"), best, model=Model([1, 2, 3], ballast=50_000))
    assert "Resuming" not in capsys.readouterr().out
    flip_bit("ckpts/epoch=2-step=12.ckpt")
    fit(IntervalCheckpoint("ckpts"), model=Model(ballast=50_000), max_epochs=4, ckpt_path="last")
    (line,) = [each for each in capsys.readouterr().out.splitlines() if "Resuming" in each]
    assert "epoch=1-step=8.ckpt at step 8." in line
    assert "epoch=2-step=12.ckpt (damaged" in line
    assert "score=3.0000.ckpt (it lacks the optimizer state" in line


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_status_save_and_stop(place, request):
    folder = "ckpts" if place == "disk" else request.getfixturevalue("s3") + "/ckpts"

    def steer():
        return (
            status(folder),
            command("save", folder),
            status(folder),
            command("status", folder),
            command("stop", folder),
        )

    saver = IntervalCheckpoint(folder, every_n_epochs=0, signals=())
    (before, saved, after, text, stopped), code = beside(steer, saver, accumulate_grad_batches=3)
    assert (before["running"], before["latest"], before["unsaved_steps"]) == (True, None, before["step"])
    assert (saved.returncode, saved.stdout) == (0, after["latest"]["path"] + "\n")
    assert before["step"] <= after["latest"]["step"] == after["step"] - after["unsaved_steps"]
    assert [each["path"] for each in after["saves"]] == [after["latest"]["path"]]
    assert "a kill would lose" in text.stdout
    assert (code, stopped.returncode, stopped.stdout) == (75, 0, latest_checkpoint(folder) + "\n")
    end = status(folder)
    assert (end["running"], end["unsaved_steps"], end["step"]) == (False, 0, end["latest"]["step"])
    for word in "save", "stop":
        refused = command(word, folder)
        assert (refused.returncode, "No run is live" in refused.stderr) == (2, True)


def test_several_people_ask_at_once():
    def steer():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: command("save", "ckpts"), range(4)))

    results, _ = beside(steer, IntervalCheckpoint("ckpts", every_n_epochs=0))
    assert [each.stderr for each in results if each.returncode] == []
    assert all(count_in(each.stdout.strip()) > 0 for each in results)


def test_a_failed_save_is_the_commands_error(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_, **__: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        asked = []
        ask = at(
            "on_train_batch_end",
            lambda _: (asked or asked.append(pool.submit(command, "save", "ckpts")), time.sleep(0.01)),
        )
        with pytest.raises(RuntimeError, match="Could not save"):
            fit(IntervalCheckpoint("ckpts", every_n_epochs=0), ask, train=3000, max_epochs=1)
    assert (asked[0].result().returncode, "Could not save" in asked[0].result().stderr) == (1, True)


def test_a_run_without_an_interval_saver_is_seen_and_says_what_it_lacks():
    saver = BestCheckpoint("ckpts", monitor="step", mode="max")
    (seen, refused), _ = beside(lambda: (status(), command("stop", "ckpts")), saver)
    assert (seen["running"], refused.returncode, "no IntervalCheckpoint" in refused.stderr) == (True, 1, True)


def test_status_of_a_folder_at_rest():
    spoil = at("on_train_epoch_end", lambda trainer: trainer.lightning_module.part[0].bias.data.fill_(torch.nan), 12)
    fit(
        IntervalCheckpoint("ckpts"), BestCheckpoint("ckpts", monitor="score", mode="min"), spoil, model=Model([2, 1, 3])
    )
    truncate("ckpts/epoch=0-step=4.ckpt")
    found = status()
    assert (found["running"], found["latest"]["step"], found["unsaved_steps"]) == (False, 8, 4)
    assert [(each["monitor"], each["score"]) for each in found["best"]] == [("score", 1)]
    assert [len(found[key]) for key in ("diverged", "damaged")] == [1, 1]
    assert command("status", "nowhere").returncode == command("save", "nowhere").returncode == 2


def test_status_shows_how_far_the_mirror_is_behind(monkeypatch):
    write, free = LocalStore.write, threading.Event()

    def held_up(store, name, fill):
        if store.url.endswith("mirror") and name.endswith(".ckpt"):
            free.wait(30)
        write(store, name, fill)

    def steer():
        command("save", "ckpts")
        seen = status()
        free.set()
        return seen

    monkeypatch.setattr(LocalStore, "write", held_up)
    seen, _ = beside(steer, IntervalCheckpoint("ckpts", every_n_epochs=0), CheckpointMirror("mirror"))
    assert [(len(each["missing"]), each["steps_behind"]) for each in seen["mirrors"]] == [(1, seen["latest"]["step"])]
    assert [(each["missing"], each["steps_behind"]) for each in status()["mirrors"]] == [([], 0)]


def test_a_run_on_another_machine_is_live_only_if_it_answers(monkeypatch, capsys):
    monkeypatch.setattr(liveness, "process_lives", lambda notice: None)
    code, _ = beside(lambda: main(["save", "ckpts"]), IntervalCheckpoint("ckpts", every_n_epochs=0))
    assert code == 0
    store = store_at("ckpts")
    status_file.post(store, replace(status_file.read(store), running=True))  # As a kill leaves it.
    monkeypatch.setattr(liveness, "ANSWER_SECONDS", 0.5)
    before = os.listdir("ckpts")
    assert main(["stop", "ckpts"]) == 2
    assert os.listdir("ckpts") == before


JOB = """
import sys, time
import lightning.pytorch as L
from lightning_ckpt_hooks import IntervalCheckpoint
from tests.kit import Model, batches

class Slow(Model):
    def on_train_batch_end(self, *_):
        time.sleep(0.01)

if __name__ == "__main__":
    saver = IntervalCheckpoint("ckpts", every_n_epochs=0, signals=())
    trainer = L.Trainer(accelerator="cpu", devices=int(sys.argv[1]), strategy=sys.argv[2], callbacks=[saver])
    trainer.fit(Slow(), batches(100), batches(2), ckpt_path="last")
"""


@contextmanager
def job(devices, strategy):
    Path("job.py").write_text(JOB)
    options = {"env": {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}, "start_new_session": True}
    with subprocess.Popen([sys.executable, "job.py", str(devices), strategy], **options) as process:
        try:
            while not ((notice := status_file.read(store_at("ckpts"))) and notice.running):
                assert process.poll() is None
                time.sleep(0.1)
            yield process
        finally:
            kill_group(process.pid)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.trial)])
def test_two_ranks_with_lightnings_defaults(strategy):
    with job(2, strategy) as process:
        paths = [command(word, "ckpts").stdout.strip() for word in ("save", "stop")]
        assert process.wait(30) == 75
    assert count_in(paths[0]) <= count_in(paths[1]) == status()["step"]


@pytest.mark.timeout(120)
def test_a_killed_run_is_not_live_and_its_requests_reach_no_later_one():
    with job(1, "auto") as process:
        process.kill()
        assert not status()["running"]
    assert command("stop", "ckpts").returncode == 2
    for word in "stop", status_file.LOOK:
        Path("ckpts", status_file.request_name(status_file.read(store_at("ckpts")).launch, word)).touch()
    _, code = beside(lambda: time.sleep(1), IntervalCheckpoint("ckpts", every_n_epochs=0, save_final=False))
    assert (code, names()) == (0, [])


def test_what_a_kill_would_lose_is_counted_from_this_runs_own_saves():
    fit(IntervalCheckpoint("ckpts"), train=500, max_epochs=1)

    def steer():
        return status(), command("save", "ckpts"), status("best")

    savers = IntervalCheckpoint("ckpts", every_n_epochs=0), BestCheckpoint("best", monitor="step", mode="max")
    (fresh, saved, other), _ = beside(steer, *savers)
    assert (fresh["latest"]["step"], fresh["unsaved_steps"]) == (500, fresh["step"])
    assert other["step"] - other["unsaved_steps"] == other["saves"][0]["step"] > 0
    assert f"step={other['saves'][0]['step']}" in saved.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_order_that_is_given_up_is_withdrawn(number):
    store = store_at("ckpts")
    notice = status_file.Status("a", obeys=True)  # Of a run that answers, and takes no order.
    status_file.post(store, notice)
    arguments = [sys.executable, "-m", "lightning_ckpt_hooks.cli", "stop", "ckpts"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while not store.stat(status_file.request_name("a", "stop")):
            assert process.poll() is None
            status_file.post(store, notice)
            time.sleep(0.05)
        process.send_signal(number)
        assert (process.wait(20), process.stderr.read()) == (128 + number, "")
    assert os.listdir("ckpts") == [status_file.NAME]


def test_save_says_so_if_no_run_can_go_on_from_the_file():
    saver = IntervalCheckpoint("ckpts", every_n_epochs=0, save_optimizer=False)
    saved, _ = beside(lambda: command("save", "ckpts"), saver)
    assert (saved.returncode, "No run can go on" in saved.stderr) == (0, True)


def test_a_later_process_with_the_same_id_is_not_the_run():
    status_file.post(store_at("ckpts"), status_file.Status("a", obeys=True, started="1"))
    assert main(["stop", "ckpts"]) == 2
