import argparse
import os
import platform
from pathlib import Path

import lightning
import torch

from benchmarks import logs, saves, scale
from benchmarks.report import draw

# The ranks of `logs` are forked, so it comes before anything starts torch's threads.
PARTS = {"logs": logs, "saves": saves, "scale": scale}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--only", choices=PARTS, action="append")
parser.add_argument("--chart", type=Path, help="where to draw the chart")
options = parser.parse_args()

hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{os.cpu_count()} cores"
print(f"{hardware}, {platform.machine()}, torch {torch.__version__}, Lightning {lightning.__version__}\n")
found = []
for name, part in PARTS.items():
    for figure in part.figures(options.device) if name in (options.only or PARTS) else ():
        print(figure, flush=True)
        found.append(figure)
if options.chart:
    draw(found, options.chart)
    print(f"\nThe chart is in {options.chart}")
