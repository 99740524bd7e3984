"""python -m tests.campaign [--draws 1200] [--first 0] [--seeds 3 17]"""

import argparse
import collections
import gc
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import tests.conftest  # noqa: F401  It keeps all libraries offline, so it comes first.
from tests.campaign.draws import draw
from tests.campaign.project import train
from tests.campaign.trial import mismatches


def trial(root, seed):
    folder = root / str(seed)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        found = mismatches(draw(seed), folder)
    except AssertionError as error:
        found = {"errors": [str(error)[-1500:]]}
    if not found:
        shutil.rmtree(folder)
    return found


def warm_up(root):
    """Launches are forked, so what this process has imported and cached is done once."""
    for logger, bar in ("tensorboard", "tqdm"), ("csv", "rich"):
        with tempfile.TemporaryDirectory() as folder, open(root / "warm-up.txt", "w") as output:
            os.chdir(folder)
            with redirect_stdout(output), redirect_stderr(output):
                train(replace(draw(0), ranks=1, logger=logger, bar=bar))
    importlib.import_module("lightning_ckpt_hooks.saving.sharded.backend")
    os.chdir(root)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="run these draws only")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--dir", type=Path, default="runs/campaign", help="draws that differ are kept here")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.draws)
    root = options.dir.absolute()
    root.mkdir(parents=True, exist_ok=True)
    warm_up(root)
    totals = collections.Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(trial, root), seeds)
        for done, (seed, found) in enumerate(zip(seeds, results, strict=True), start=1):
            totals.update(found.keys())
            if found:
                print(draw(seed), *(f"  {kind}: {each}" for kind, each in found.items()), sep="\n", flush=True)
            if done % 50 == 0 or done == len(seeds):
                print(f"{done} draws. Mismatches: {dict(totals) or 'none'}", flush=True)
    sys.exit(bool(totals))


if __name__ == "__main__":
    main()
