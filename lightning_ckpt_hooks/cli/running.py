"""`status`, `save` and `stop`, for a folder that a run is saving to. `control/` does the work."""

import argparse

from lightning_ckpt_hooks.cli.listing import rows_of
from lightning_ckpt_hooks.cli.sources import folder_at
from lightning_ckpt_hooks.control import client, report
from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.scanning import scan


def run_status(options: argparse.Namespace) -> int:
    store = folder_at(options.source)
    report.print_status(store, lambda: rows_of(store, catalog.checkpoints(scan(store).values())), as_json=options.json)
    return 0


def run_save(options: argparse.Namespace) -> int:
    client.save(folder_at(options.source))
    return 0


def run_stop(options: argparse.Namespace) -> int:
    client.stop(folder_at(options.source))
    return 0
