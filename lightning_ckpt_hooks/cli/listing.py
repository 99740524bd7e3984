"""`ls` and `verify`, which only read."""

import argparse
import json
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning_ckpt_hooks.cli.sources import files_of, is_one_model, read_folder
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.lineage import standing_among
from lightning_ckpt_hooks.directory.scanning import is_of_unknown_format
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.kinds import UnknownFormat
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import as_age, as_size, show


def run_ls(options: argparse.Namespace) -> int:
    store, entries = read_folder(options.source)
    entries = catalog.checkpoints(entries)
    rows = without_secrets(rows_of(store, entries))
    print(json.dumps(rows, indent=2) if options.json else _table(entries, rows))
    return 0


def rows_of(store: Store, entries: list[FileMetadata]) -> list[dict[str, Any]]:
    """What `ls --json` says of each checkpoint."""
    whole = [entry for entry in entries if entry.is_good]
    whole.sort(key=standing_among(whole))
    latest = next((each for each in reversed(whole) if each.resumable), whole[-1] if whole else None)
    scored = catalog.scored_files(whole)
    best = {catalog.best_first(scored, monitor)[0].name for monitor in {entry.monitor for entry in scored}}
    rows = []
    for entry in entries:
        marks = {
            "best": entry.name in best,
            "latest": entry is latest,
            "damaged": entry.damaged and not is_of_unknown_format(store, entry),
            "diverged": bool(entry.diverged),
        }
        age = _age(store, entry)
        rows.append({**asdict(catalog.CheckpointInfo.of(store, entry)), "age_seconds": age, **marks})
    return rows


def _age(store: Store, entry: FileMetadata) -> int | None:
    saved = entry.order / 1e6 if entry.order else getattr(store.stat(entry.name), "modified", 0)
    return max(round(time.time() - saved), 0) if saved else None


def _table(entries: list[FileMetadata], rows: list[dict[str, Any]]) -> str:
    lines = [["FILE", "EPOCH", "STEP", "SCORE", "SIZE", "AGE", ""]]
    for entry, row in zip(entries, rows, strict=True):
        size, age = as_size(entry.size), None if row["age_seconds"] is None else as_age(row["age_seconds"])
        score = None if entry.score is None else f"{entry.score:.6g}"
        marks = ", ".join(mark for mark in ("best", "latest", "damaged", "diverged") if row[mark])
        cells = entry.name, row["epoch"], row["step"], score, size, age, marks
        lines.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def run_verify(options: argparse.Namespace) -> int:
    from tqdm import tqdm

    store, entries = (files_of if is_one_model(options.source) else read_folder)(options.source)
    if not entries:
        raise FileNotFoundError(f"There is no checkpoint in {options.source}.")
    damaged = unreadable = 0
    with tqdm(total=sum(entry.size for entry in entries), unit="B", unit_scale=True, leave=False) as bar:
        for entry in entries:
            try:
                retrying(store, partial(verify, store, entry, bar.update))
                if entry.diverged:
                    show(f"DIVERGED {store.path(entry.name)}: {entry.diverged!r} is not finite")
            except (OSError, UnknownFormat) as error:
                unreadable += 1
                show(f"UNREADABLE {store.path(entry.name)}: {error}")
            except Damaged as error:
                damaged += 1
                show(f"DAMAGED {store.path(entry.name)}: {error}")
    more = f", {unreadable} unreadable" if unreadable else ""
    print(f"{len(entries) - damaged - unreadable} intact, {damaged} damaged{more}")
    return 1 if damaged or unreadable else 0
