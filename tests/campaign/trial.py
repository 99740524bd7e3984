"""Run one draw both ways, and name what differs."""

import faulthandler
import json
import math
import os
from pathlib import Path

import safetensors.torch
import torch

from lightning_ckpt_hooks import list_checkpoints
from tests.campaign.kills import Killer, Outage, counted_kind
from tests.campaign.project import digest, train
from tests.curves import curves
from tests.kit import OWN_FILES
from tests.ranks import HANG_SECONDS, launch
from tests.sharded.kit import stored

STATE, SCORES, FILES = "training state", "scores", "files"
ENDINGS = 0, -9, 143


def start(draw, folder, kill=None, point=0, outage=None):
    def work(rank):
        os.chdir(folder)
        with open(f"output-{rank}", "a") as output:
            for descriptor in 1, 2:
                os.dup2(output.fileno(), descriptor)
            faulthandler.dump_traceback_later(HANG_SECONDS - 10, file=output)
            killer = Killer(rank, kill, point)
            return train(draw, killer, *[Outage(*outage)] if outage else []), killer.counts

    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("pid-*"):
        path.unlink()
    outcomes = launch(work, draw.ranks)
    killed = any(each.exit_code == -9 for each in outcomes)  # The others may have seen the connection close.
    failed = [each.trace or f"exit {each.exit_code}" for each in outcomes if each.exit_code not in ENDINGS]
    assert killed or not failed, failed[0]
    return outcomes[0].value


def records(path):
    """A kill may have cut the last line of a launch short."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {line for line in lines if line.endswith("]") and line.count("[") == 1}


def content(path):
    if path.is_dir():
        head = torch.load(path / "meta.pt", weights_only=True)
        return digest([head["global_step"], head["lr_schedulers"], in_key_order(stored(path))])
    if path.suffix == ".safetensors":
        return digest(dict(sorted(safetensors.torch.load_file(path).items())))
    loaded = torch.load(path, weights_only=True)
    kept = "global_step", "state_dict", "optimizer_states", "lr_schedulers"
    return digest([loaded.get(key) for key in kept] if path.suffix == ".ckpt" else in_key_order(loaded))


def in_key_order(node):
    return {key: in_key_order(node[key]) for key in sorted(node)} if isinstance(node, dict) else node


def files(folder):
    scores = {Path(each.path).name: each.score for each in list_checkpoints(folder)}
    paths = (path for path in folder.iterdir() if path.name not in OWN_FILES)
    return {path.name: (scores.get(path.name), path.name.startswith(".") or content(path)) for path in paths}


def differing_files(straight, killed):
    """A save on a signal is one more file, and may take the place of one that `keep_last` would have kept."""
    expected, found = files(straight / "ckpts"), files(killed / "ckpts")
    endings = tuple(f"-step={json.loads(line)[0]}.ckpt" for line in records(killed / "signalled"))
    for name in sorted(found.keys() - expected.keys()):
        if name.startswith("epoch=") and name.endswith(endings):
            if found.pop(name) == found.get("last.ckpt"):
                del found["last.ckpt"]
                expected.pop("last.ckpt", None)
            pushed_out = sorted(
                (each for each in expected.keys() - found.keys() if each.startswith("epoch=")), key=step_in
            )
            for each in pushed_out[:1]:
                del expected[each]
    return sorted(expected.items() ^ found.items(), key=str)


def step_in(name):
    return int(name.removesuffix(".ckpt").rpartition("=")[2])


def mismatches(draw, root):
    """By kind, what the run with kills does not have in common with the straight one."""
    straight, killed = root / "straight", root / "killed"
    expected, counts = start(draw, straight)
    left = 1.0
    outages = iter(draw.outages)
    for kill in draw.kills:
        start(draw, killed, kill, math.ceil(kill.share * left * counts[counted_kind(kill)]), next(outages, None))
        left *= 1 - 0.8 * kill.share
    result, _ = start(draw, killed, outage=next(outages, None))

    def differing(name):
        return sorted(records(straight / name) ^ records(killed / name), key=json.loads)[:4]

    found = {
        STATE: [line for rank in range(draw.ranks) for line in differing(f"state-{rank}")],
        SCORES: differing("logged"),
        FILES: differing_files(straight, killed),
    }
    for run in [straight, killed] if draw.outages else []:
        found[FILES] += sorted(files(run / "ckpts").items() ^ files(run / "far").items(), key=str)
    if draw.logger != "none":
        # A launch that is killed before it has opened its folder leaves no trace of its logger's.
        own, whole = (curves(max(run.glob("logs/*/version_*"))) for run in (killed, straight))
        found[SCORES] += [
            (name, own.get(name), whole.get(name))
            for name in {*own, *whole}
            if repr(own.get(name)) != repr(whole.get(name))
        ][:2]
    found[STATE] += [each for each in records(killed / "warnings") if "bit for bit" in each]
    for name, kind in ("step", STATE), ("best score", SCORES), ("tracked", SCORES):
        if result[name] != expected[name]:
            found[kind].append(f"{name}: {result[name]} for {expected[name]}")
    return {kind: each for kind, each in found.items() if each}
