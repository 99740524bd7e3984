"""Real gloo ranks on loopback, forked from the test process so that they start at once."""

import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HANG_SECONDS = 300
"""The limit of every wait. It is there to end a hang, and a test that passes never comes near it."""


@dataclass
class Outcome:
    exit_code: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""


def wait_for(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the wait has hung"
        time.sleep(0.005)


def free_port():
    """From below the ports that the system hands out, so that no connection takes it before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_000)))
            return probe.getsockname()[1]


def _main(work, rank, size, port, folder):
    os.setpgid(0, 0)
    if size > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), RANKS=str(size))
    try:
        outcome = Outcome(0, work(rank))
    except SystemExit as stop:
        outcome = Outcome(stop.code or 0)
    except BaseException as error:
        outcome = Outcome(1, error=error, trace=traceback.format_exc())
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    Path(folder, f"{'failed' if outcome.exit_code else 'returned'}-{rank}").touch()
    # Rank 0 hosts the store, and any rank's exit resets the connections of one that is still in the last collective.
    with suppress(AssertionError):
        wait_for(lambda: size == 1 or os.path.exists(f"{folder}/leave"))
    os._exit(outcome.exit_code)


def _is_asleep(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING
    return False


def _watch(ranks, folder, timeout):
    """Lets the ranks exit once all are done, or once one has failed and the others do nothing but wait for it."""
    deadline, looks, quiet_looks = time.monotonic() + timeout, 0, 0
    while time.monotonic() < deadline:
        marks = set(os.listdir(folder))
        alive = {rank: process for rank, process in enumerate(ranks) if process.is_alive()}
        if not alive:
            return
        at_work = [process for rank, process in alive.items() if not marks & {f"failed-{rank}", f"returned-{rank}"}]
        if len(alive) < len(ranks) or any(each.startswith("failed") for each in marks):
            looks, quiet_looks = looks + 1, quiet_looks + 1 if all(map(_is_asleep, at_work)) else 0
        # Only Linux tells whether a process sleeps. One that a slow machine keeps from running does not.
        if not at_work or (quiet_looks > 100 if psutil.LINUX else looks > 1000):
            Path(folder, "leave").touch()
        time.sleep(0.005)


def launch(work, size=2, timeout=HANG_SECONDS, start="fork"):
    """How each rank ended. A rank that hangs fails the test."""
    port, context = free_port(), multiprocessing.get_context(start)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_main, args=(work, rank, size, port, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        try:
            _watch(ranks, folder, timeout)
            hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        finally:
            for process in ranks:
                kill_group(process.pid)
                process.join()
        paths = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [
            pickle.loads(path.read_bytes()) if path.exists() and path.stat().st_size else Outcome(process.exitcode)
            for path, process in zip(paths, ranks, strict=True)
        ]
    assert not hung, f"ranks {hung} hung\n" + "\n".join(each.trace for each in outcomes)
    return outcomes


def kill_group(leader):
    try:
        os.killpg(leader, 9)
    except ProcessLookupError:
        return


def on_ranks(work, size=2, timeout=HANG_SECONDS, start="fork"):
    """What each rank returned."""
    outcomes = launch(work, size, timeout, start)
    assert all(each.exit_code == 0 for each in outcomes), "\n".join(o.trace or f"exit {o.exit_code}" for o in outcomes)
    return [each.value for each in outcomes]


def join_group():
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=int(os.environ["RANKS"]))
