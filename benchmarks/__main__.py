import argparse
import importlib
import os
import platform
from pathlib import Path

import lightning
import torch

from benchmarks.report import HEADER, draw
from tests.ranks import on_ranks

# The ranks of the first three are forked, so they come before anything starts torch's threads.
PARTS = "logs", "resumes", "sharded", "saves", "files", "scale"

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--only", choices=PARTS, action="append")
parser.add_argument("--chart", type=Path, help="where to draw the chart")
options = parser.parse_args()

# A process that has asked CUDA for anything cannot fork ranks.
hardware = (
    on_ranks(lambda _: torch.cuda.get_device_name(), 1)[0] if options.device == "cuda" else f"{os.cpu_count()} cores"
)
print(f"{hardware}, {platform.machine()}, torch {torch.__version__}, Lightning {lightning.__version__}\n\n{HEADER}")
found = []
for name in (each for each in PARTS if each in (options.only or PARTS)):
    for figure in importlib.import_module(f"benchmarks.{name}").figures(options.device):
        print(figure, flush=True)
        found.append(figure)
if options.chart:
    draw(found, options.chart)
    print(f"\nThe chart is in {options.chart}")
