"""The GPU check: saves beside peers, the CUDA tests, the demo with a kill and an exact resume, and sharded saves.

Run `python -m benchmarks.gpu` in a checkout. It installs nothing, skips a part whose packages are missing, ends within
ten minutes, and prints a table for docs/performance.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.report import HEADER

ROOT = Path(__file__).parent.parent
SECONDS = 570
TESTS = "gpu", "staging", "saving/test_overlap.py", "torch_state", "frozen"


def parts(device):
    """For each: the packages that it needs, and Python's arguments."""
    marks = "gpu" if device == "cuda" else "not gpu and not data"
    benchmark = "-m", "benchmarks", "--device", device, "--only"
    tests = "-m", "pytest", "-q", "--disable-warnings", "-m", marks, *(ROOT / "tests" / each for each in TESTS)
    return {
        "saves": ("psutil", (*benchmark, "saves")),
        "tests": ("psutil pytest", tests),
        "demo": ("sklearn tensorboard", (ROOT / "examples/demo.py",)),
        "sharded": ("psutil", (*benchmark, "sharded")),
    }


def run(arguments, seconds, rows):
    """Returns the outcome in words, and adds the figures that it prints to `rows`."""
    import psutil

    def stop():
        with suppress(psutil.NoSuchProcess):
            for each in *psutil.Process(process.pid).children(recursive=True), process:
                each.kill()

    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    options = {"env": {**os.environ, "PYTHONPATH": path}, "stdout": subprocess.PIPE, "text": True}
    began, command = time.monotonic(), [sys.executable, "-u", *arguments]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, **options) as process:
        (timer := threading.Timer(seconds, stop)).start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                if line.startswith("| ") and line.strip() not in HEADER:
                    rows.append(line.strip())
        finally:
            timer.cancel()
    took = time.monotonic() - began
    return f"{'passed' if process.returncode == 0 else 'out of time' if took >= seconds else 'FAILED'}, {took:.0f} s"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--only", choices=parts("cuda"), action="append")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself")
    chosen, deadline, rows, outcomes = parser.parse_args(), time.monotonic() + SECONDS, [], {}
    if chosen.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    for name, (packages, arguments) in parts(chosen.device).items():
        if chosen.only and name not in chosen.only:
            continue
        if missing := [each for each in dict.fromkeys(["psutil", *packages.split()]) if not find_spec(each)]:
            outcomes[name] = f"skipped: it needs {' and '.join(missing)}"
        else:
            outcomes[name] = run(arguments, max(deadline - time.monotonic(), 0), rows)
    hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if chosen.device == "cuda" else "CPU"
    print(f"\n{hardware}, torch {torch.__version__}\n", HEADER, *rows, "", sep="\n")
    print(*(f"- {name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(each.startswith(("FAILED", "out of time")) for each in outcomes.values()))


if __name__ == "__main__":
    main()
