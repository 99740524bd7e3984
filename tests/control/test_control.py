"""`verbose`, the line of a resume, and the commands `status`, `save` and `stop`, beside a real run."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from lightning_ckpt_hooks import BestCheckpoint, CheckpointMirror, IntervalCheckpoint, latest_checkpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.control import liveness, poller, status_file
from lightning_ckpt_hooks.filesystems.locate import store_at
from tests.kit import STATUS_FILE, Model, at, count_in, fit, flip_bit, names, truncate
from tests.processes import forked
from tests.ranks import HANG_SECONDS, wait_for

ENDLESS = 100 * HANG_SECONDS
"""Steps of ten milliseconds."""


def command(*words):
    """In a process without torch."""
    code = "import sys; sys.modules['torch'] = None; from lightning_ckpt_hooks.control import liveness; "
    code += f"liveness.ANSWER_SECONDS = {HANG_SECONDS}; from lightning_ckpt_hooks.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=HANG_SECONDS)


def status(folder="ckpts"):
    return json.loads(command("status", folder, "--json").stdout)


def is_running_in(folder, pid=None):
    """By the status file, which a run first writes some time after it has begun."""
    posted = status_file.read(store_at(folder))
    return posted is not None and posted.running and pid in (None, posted.pid)


def beside(control, *callbacks, **options):
    """Train until `control`, which runs on a thread, is done. Returns its result and the exit status of `fit`."""
    folders = [each.dirpath for each in callbacks if not isinstance(each, CheckpointMirror)]
    has_stepped, code = threading.Event(), 0

    def pace(trainer):
        if not has_stepped.is_set():
            wait_for(lambda: all(is_running_in(each, os.getpid()) for each in folders))
        has_stepped.set()
        time.sleep(0.01)
        trainer.should_stop = result.done()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(lambda: has_stepped.wait() and control())
        try:
            fit(*callbacks, at("on_train_batch_end", pace), train=ENDLESS, max_epochs=1, **options)
        except SystemExit as exit:
            code = exit.code
        finally:
            has_stepped.set()
    return result.result(), code


def training_waits():
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_globals["__name__"].startswith("concurrent.futures") for frame, _ in frames)


@pytest.mark.parametrize("background", [True, False])
def test_verbose_gives_a_line_for_each_save(background, capsys, monkeypatch):
    replace = os.replace

    def slowly(source, target):
        if os.path.basename(target).startswith("epoch"):
            wait_for(lambda: not background or training_waits())
            time.sleep(0.2)
        replace(source, target)

    monkeypatch.setattr(os, "replace", slowly)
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
    os.remove("ckpts/last.ckpt")
    fit(IntervalCheckpoint("ckpts"), model=Model(ballast=50_000), max_epochs=4, ckpt_path="last")
    (line,) = [each for each in capsys.readouterr().out.splitlines() if "Resuming" in each]
    assert "epoch=1-step=8.ckpt at step 8." in line
    assert "epoch=2-step=12.ckpt (damaged" in line
    assert "score=3.0000.ckpt (it lacks the optimizer state" in line


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_status_save_and_stop(place, request, monkeypatch):
    monkeypatch.setattr(poller, "_REMOTE_POLL_SECONDS", 0.5)
    folder = "ckpts" if place == "disk" else request.getfixturevalue("s3") + "/ckpts"

    def control():
        return (
            status(folder),
            command("save", folder),
            status(folder),
            command("status", folder),
            command("stop", folder),
        )

    saver = IntervalCheckpoint(folder, every_n_epochs=0, signals=())
    (before, saved, after, text, stopped), code = beside(control, saver, accumulate_grad_batches=3)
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
    def control():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: command("save", "ckpts"), range(4)))

    results, _ = beside(control, IntervalCheckpoint("ckpts", every_n_epochs=0))
    assert [each.stderr for each in results if each.returncode] == []
    assert all(count_in(each.stdout.strip()) > 0 for each in results)


def test_a_failed_save_is_the_commands_error(monkeypatch):
    monkeypatch.setattr(torch.serialization, "_save", lambda *_, **__: 1 / 0)
    asked = []
    with pytest.raises(RuntimeError, match="Could not save"):
        beside(lambda: asked.append(command("save", "ckpts")), IntervalCheckpoint("ckpts", every_n_epochs=0))
    assert [(each.returncode, "Could not save" in each.stderr) for each in asked] == [(1, True)]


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
    replace, free = os.replace, threading.Event()

    def held_up(source, target):
        if os.path.dirname(target).endswith("mirror") and target.endswith(".ckpt"):
            free.wait(HANG_SECONDS)
        replace(source, target)

    def control():
        command("save", "ckpts")
        seen = status()
        free.set()
        return seen

    monkeypatch.setattr(os, "replace", held_up)
    seen, _ = beside(control, IntervalCheckpoint("ckpts", every_n_epochs=0), CheckpointMirror("mirror"))
    assert [(len(each["missing"]), each["steps_behind"]) for each in seen["mirrors"]] == [(1, seen["latest"]["step"])]
    assert [(each["missing"], each["steps_behind"]) for each in status()["mirrors"]] == [([], 0)]


def test_a_run_on_another_machine_is_live_if_it_answers(monkeypatch):
    monkeypatch.setattr(liveness.process, "lives", lambda *_: None)
    monkeypatch.setattr(liveness, "ANSWER_SECONDS", HANG_SECONDS)
    assert beside(lambda: main(["save", "ckpts"]), IntervalCheckpoint("ckpts", every_n_epochs=0)) == (0, 0)


def test_one_that_is_silent_is_not_and_is_left_no_request(monkeypatch):
    status_file.post(store_at("ckpts"), status_file.Status("a", obeys=True, pid_space="another machine"))
    monkeypatch.setattr(liveness, "ANSWER_SECONDS", 0.2)
    assert main(["stop", "ckpts"]) == 2
    assert os.listdir("ckpts") == [STATUS_FILE]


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
    with forked("job.py", devices, strategy) as process:
        wait_for(lambda: not process.is_alive() or is_running_in("ckpts"))
        assert process.is_alive()
        yield process


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.trial)])
def test_two_ranks_with_lightnings_defaults(strategy):
    with job(2, strategy) as process:
        paths = [command(word, "ckpts").stdout.strip() for word in ("save", "stop")]
        process.join(HANG_SECONDS)
        assert process.exitcode == 75
    assert count_in(paths[0]) <= count_in(paths[1]) == status()["step"]


def test_a_killed_run_is_not_live_and_its_requests_reach_no_later_one():
    with job(1, "auto") as process:
        process.kill()
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert not status()["running"]
    assert command("stop", "ckpts").returncode == 2
    for word in "stop", status_file.LOOK:
        Path("ckpts", status_file.request_name(status_file.read(store_at("ckpts")).launch, word)).touch()

    def control():
        """Each answer shows that the poller has looked for requests."""
        first = status()["step"]
        wait_for(lambda: (seen := status())["step"] > first + 2 or not seen["running"])

    _, code = beside(control, IntervalCheckpoint("ckpts", every_n_epochs=0, save_final=False))
    assert (code, names()) == (0, [])


def test_what_a_kill_would_lose_is_counted_from_this_runs_own_saves():
    fit(IntervalCheckpoint("ckpts"), train=500, max_epochs=1)

    def control():
        return status(), command("save", "ckpts"), status("best")

    savers = IntervalCheckpoint("ckpts", every_n_epochs=0), BestCheckpoint("best", monitor="step", mode="max")
    (fresh, saved, other), _ = beside(control, *savers)
    assert (fresh["latest"]["step"], fresh["unsaved_steps"]) == (500, fresh["step"])
    assert other["step"] - other["unsaved_steps"] == other["saves"][0]["step"] > 0
    assert f"step={other['saves'][0]['step']}" in saved.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_request_that_is_given_up_is_withdrawn(number):
    store = store_at("ckpts")
    posted = status_file.Status("a", obeys=True)  # Of a run that answers, and takes no request.
    status_file.post(store, posted)
    arguments = [sys.executable, "-m", "lightning_ckpt_hooks.cli", "stop", "ckpts"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while not store.stat(status_file.request_name("a", "stop")):
            assert process.poll() is None
            status_file.post(store, posted)
            time.sleep(0.05)
        process.send_signal(number)
        assert (process.wait(HANG_SECONDS), process.stderr.read()) == (128 + number, "")
    assert os.listdir("ckpts") == [STATUS_FILE]


def test_save_says_so_if_no_run_can_go_on_from_the_file():
    saver = IntervalCheckpoint("ckpts", every_n_epochs=0, save_optimizer=False)
    saved, _ = beside(lambda: command("save", "ckpts"), saver)
    assert (saved.returncode, "No run can go on" in saved.stderr) == (0, True)


def test_a_later_process_with_the_same_id_is_not_the_run():
    status_file.post(store_at("ckpts"), status_file.Status("a", obeys=True, started="1"))
    assert main(["stop", "ckpts"]) == 2
