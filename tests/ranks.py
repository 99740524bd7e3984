"""Real gloo ranks on loopback, forked from the test process so that they start at once."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Outcome:
    exit_code: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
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
    # Rank 0 hosts the store, and any rank's exit resets the connections of one that is still in the last collective.
    deadline = time.monotonic() + (2 if outcome.exit_code else 20)
    while (rank == 0 or not outcome.exit_code) and len(os.listdir(folder)) < size and time.monotonic() < deadline:
        time.sleep(0.005)
    os._exit(outcome.exit_code)


def launch(work, size=2, timeout=45):
    """How each rank ended. A rank that hangs fails the test."""
    port, context = free_port(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_main, args=(work, rank, size, port, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
                time.sleep(0.005)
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


def on_ranks(work, size=2, timeout=45):
    """What each rank returned."""
    outcomes = launch(work, size, timeout)
    assert all(each.exit_code == 0 for each in outcomes), "\n".join(o.trace or f"exit {o.exit_code}" for o in outcomes)
    return [each.value for each in outcomes]


def join_group():
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=int(os.environ["RANKS"]))
