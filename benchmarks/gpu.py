"""The GPU check: the CUDA tests, the demo with a kill and an exact resume, and plain and sharded saves beside peers.

Run `python -m benchmarks.gpu` in a checkout. It installs nothing, and needs the package's dependencies, psutil,
pytest and scikit-learn. `torch_checkpointing` is a peer if it is there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
TESTS = (
    "test_gpu.py",
    "sharded/test_device.py",
    "storage/test_snapshot.py",
    "saving/test_overlap.py",
    "saving/test_frozen.py",
)


def python(*arguments, cwd=ROOT, **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env={**os.environ, "PYTHONPATH": path}, **options)


def tests(device):
    marks = "gpu" if device == "cuda" else "not gpu"
    return (
        python("-m", "pytest", "-q", "--disable-warnings", "-m", marks, *(f"tests/{each}" for each in TESTS)).returncode
        == 0
    )


def demo(device):
    with tempfile.TemporaryDirectory() as folder:
        return python(ROOT / "examples/demo.py", cwd=folder).returncode == 0


def saves(device):
    return python("-m", "benchmarks", "--device", device, "--only", "saves").returncode == 0


def sharded(device):
    return python("-m", "benchmarks", "--device", device, "--only", "sharded").returncode == 0


if __name__ == "__main__":
    parts = {each.__name__: each for each in (tests, demo, saves, sharded)}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself")
    chosen = parser.parse_args()
    if chosen.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    failed = [name for name in chosen.only or parts if not parts[name](chosen.device)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
