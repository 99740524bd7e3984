"""`ckpt-hooks`: list, verify, export and average checkpoints. torch is imported only where weights are loaded."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from lightning_ckpt_hooks.messages import did_you_mean, listed, warn
from lightning_ckpt_hooks.storage import catalog
from lightning_ckpt_hooks.storage.examine import NeedsUnpickling, description, verify
from lightning_ckpt_hooks.storage.files import SUFFIXES
from lightning_ckpt_hooks.storage.places import Place, place_of, split
from lightning_ckpt_hooks.storage.record import Entry
from lightning_ckpt_hooks.storage.seal import Damaged

_AVERAGE = "ckpt-hooks average"
_EXIT_CODES = "Exit codes: 0 success, 1 a file is damaged or the work failed, 2 bad arguments or nothing to work on."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ckpt-hooks", description="Work with Lightning checkpoints, in local folders or at URLs.", epilog=_EXIT_CODES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, source: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        sub.add_argument("source", metavar=source)
        sub.set_defaults(run=run)
        return sub

    ls = command("ls", _ls, "DIR", "List the checkpoints, oldest first.")
    ls.add_argument("--json", action="store_true", help="print a JSON list")
    command("verify", _verify, "DIR|FILE", "Check the checksums, and name each damaged file.")
    export = command("export", _export, "DIR|FILE", "Write the weights of the best checkpoint, or else the latest.")
    export.add_argument("out", metavar="OUT", help="a .pt or .safetensors file")
    export.add_argument("--submodule", metavar="PATH", help="only this part, such as vision_module.encoder")
    export.add_argument("--latest", action="store_true", help="take the latest even if there is a best")
    average = command("average", _average, "DIR", "Write a checkpoint with the mean weights of the newest run's.")
    average.add_argument("out", metavar="OUT", help="a .ckpt file")
    which = average.add_mutually_exclusive_group()
    which.add_argument("--top", type=int, metavar="K", help="only the K best")
    which.add_argument("--last", type=int, metavar="K", help="only the K newest")
    for sub in export, average:
        sub.add_argument("--monitor", metavar="NAME", help="the metric, if files are ranked by several")
        sub.add_argument("--force", action="store_true", help="overwrite OUT")
        sub.add_argument("--unsafe-unpickle", action="store_true", help="load any object, which can run its code")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"ckpt-hooks: {message}", file=sys.stderr)
        try:
            return int(options.run(options))
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            advice = " If you trust the file, pass --unsafe-unpickle." if isinstance(error, NeedsUnpickling) else ""
            print(f"ckpt-hooks: {error}{advice}", file=sys.stderr)
            return 2 if isinstance(error, ValueError | FileNotFoundError | FileExistsError) else 1


def _folder(source: str) -> tuple[Place, list[Entry]]:
    place = place_of(source)
    parent, name = split(source)
    stat = parent.stat(name) if name else None
    if stat and not stat.is_folder:
        raise ValueError(f"{source} is a file, and this command takes a folder.")
    entries = list(catalog.scan(place).values())
    if not entries and stat is None:
        raise FileNotFoundError(f"There is no file or folder {source}.")
    return place, entries


def _single(source: str) -> bool:
    place, name = split(source)
    stat = place.stat(name) if name else None
    return stat is not None and (not stat.is_folder or name.endswith(SUFFIXES))


def _ls(options: argparse.Namespace) -> int:
    place, entries = _folder(options.source)
    entries = catalog.checkpoints(entries)
    whole = [entry for entry in entries if not entry.damaged]
    latest = next((each for each in reversed(whole) if each.resumable), whole[-1] if whole else None)
    scored = [entry for entry in whole if entry.monitor]
    monitors = {entry.monitor for entry in scored if entry.run == scored[-1].run}
    best = {catalog.best_first(scored, monitor, scored[-1].run)[0].name for monitor in monitors}
    rows = []
    for entry in entries:
        saved = entry.order / 1e6 if entry.order else getattr(place.stat(entry.name), "modified", 0)
        marks = {"best": entry.name in best, "latest": entry is latest, "damaged": entry.damaged}
        age = max(round(time.time() - saved), 0) if saved else None
        rows.append({**asdict(catalog.CheckpointInfo.of(place, entry)), "age_seconds": age, **marks})
    print(json.dumps(rows, indent=2) if options.json else _table(entries, rows))
    return 0


def _table(entries: list[Entry], rows: list[dict[str, Any]]) -> str:
    lines = [["FILE", "EPOCH", "STEP", "SCORE", "SIZE", "AGE", ""]]
    for entry, row in zip(entries, rows, strict=True):
        size = _in_units(entry.size, ("B", 1000), ("kB", 1000), ("MB", 1000), ("GB", 1000), ("TB", 0))
        age = _in_units(row["age_seconds"], ("s", 60), ("min", 60), ("h", 24), ("d", 0))
        score = None if entry.score is None else f"{entry.score:.6g}"
        marks = ", ".join(mark for mark in ("best", "latest", "damaged") if row[mark])
        cells = entry.name, row["epoch"], row["step"], score, size, age, marks
        lines.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _in_units(amount: float | None, *units: tuple[str, int]) -> str | None:
    for unit, limit in units if amount is not None else ():
        assert amount is not None
        if not limit or amount < limit:
            return f"{amount:.{1 if amount < 10 and amount % 1 else 0}f} {unit}"
        amount /= limit
    return None


def _verify(options: argparse.Namespace) -> int:
    from tqdm import tqdm

    if _single(options.source):
        place, name = split(options.source)
        entries = [Entry(name, size=getattr(place.stat(name), "size", 0))]
    else:
        place, entries = _folder(options.source)
    if not entries:
        raise FileNotFoundError(f"There is no checkpoint in {options.source}.")
    damaged = 0
    with tqdm(total=sum(entry.size for entry in entries), unit="B", unit_scale=True, leave=False) as bar:
        for entry in entries:
            try:
                verify(place, entry, bar.update)
            except Damaged as error:
                damaged += 1
                bar.write(f"DAMAGED {place.path(entry.name)}: {error}")
    print(f"{len(entries) - damaged} intact, {damaged} damaged")
    return 1 if damaged else 0


def _export(options: argparse.Namespace) -> int:
    _require_free(options, ".pt", ".pth", ".safetensors")
    source = options.source
    if not _single(source):
        place, entries = _folder(source)
        choice = catalog.Choice()
        if not options.latest and _ranked(entries, options):
            choice = catalog.choose_best(place, entries, options.monitor)
        if not choice.found:
            if not options.latest:
                warn(f"No checkpoint in {source} has a score of ours, so this takes the latest.")
            choice = catalog.first_intact(catalog.newest_first(((place, e) for e in entries), resumable=False))
        choice.warn()
        if (source := choice.path) is None:
            raise FileNotFoundError(f"There is no checkpoint in {options.source}.")
    from lightning_ckpt_hooks.storage import weights

    state = weights.without_compile(
        weights.state_dict_in(weights.load(source, unpickle=options.unsafe_unpickle), source)
    )
    if path := options.submodule:
        known = sorted({key.rsplit(".", cut)[0] for key in state for cut in range(1, key.count(".") + 1)})
        if not (state := weights.under(state, path)):
            raise ValueError(
                f"{source} has no weights under {path!r}.{did_you_mean(path, known)} It has {listed(known)}."
            )
    _write(options.out, state, Entry(""))
    print(f"Wrote {options.out} from {source}")
    return 0


def _ranked(entries: list[Entry], options: argparse.Namespace) -> list[Entry]:
    catalog.require_monitor(entries, options.monitor, options.source)
    return catalog.best_first(entries, options.monitor)


def _average(options: argparse.Namespace) -> int:
    _require_free(options, ".ckpt")
    place, entries = _folder(options.source)
    entries = [entry for entry in catalog.checkpoints(entries) if entry.owner != _AVERAGE]
    if options.top is None:
        pool = [entry for entry in reversed(entries) if entry.run == entries[-1].run]
    else:
        pool = _ranked(entries, options)
    distinct = list({(entry.epoch, entry.step): entry for entry in reversed(pool)}.values())
    distinct.sort(key=pool.index)  # One step may have several names, and counts once.
    count = next((each for each in (options.top, options.last) if each is not None), len(distinct))
    if not 0 < count <= len(distinct):
        kind = "checkpoints" if options.top is None else "scored checkpoints"
        raise ValueError(f"Cannot average {count} of the {len(distinct)} {kind} in {options.source}.")
    chosen = sorted(distinct[:count], key=catalog.age_rank)
    from lightning_ckpt_hooks.storage import weights

    mean = weights.average((place.path(entry.name) for entry in chosen), unpickle=options.unsafe_unpickle)
    _write(options.out, mean, Entry("", chosen[-1].epoch, chosen[-1].step, owner=_AVERAGE))
    print(f"Wrote {options.out} from {listed(entry.name for entry in chosen)}")
    return 0


def _require_free(options: argparse.Namespace, *suffixes: str) -> None:
    if not options.out.endswith(suffixes):
        raise ValueError(f"OUT must end in {' or '.join(suffixes)}, and is {options.out!r}.")
    place, name = split(options.out)
    if place.stat(name) and not options.force:
        raise FileExistsError(f"{options.out} exists. Pass --force to overwrite it.")


def _write(path: str, content: Any, entry: Entry) -> None:
    from lightning_ckpt_hooks.storage.serialize import serialize

    place, name = split(path)
    place.write(name, lambda stream: serialize(stream, name, content, description([replace(entry, name=name)])))


if __name__ == "__main__":
    sys.exit(main())
