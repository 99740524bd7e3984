"""`export`, `average` and `upgrade`, which write a new file."""

import argparse
from dataclasses import replace
from typing import Any

from lightning_ckpt_hooks.cli.sources import is_one_model, read_folder
from lightning_ckpt_hooks.directory import catalog
from lightning_ckpt_hooks.directory.lineage import age, is_on, standing_among
from lightning_ckpt_hooks.directory.scanning import is_foreign
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.formats import left_out
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling, description
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.skim import Inert
from lightning_ckpt_hooks.messages import did_you_mean, listed, show, warn

_AVERAGE = "ckpt-hooks average"


def run_export(options: argparse.Namespace) -> int:
    _require_free(options, ".pt", ".pth", ".safetensors")
    source = options.source if is_one_model(options.source) else _checkpoint_to_export(options)

    from lightning_ckpt_hooks.formats import casting, state_dicts

    state, origin = _read_weights(source, options)
    state = state_dicts.without_compile(state)
    if path := options.submodule:
        known = sorted({key.rsplit(".", cut)[0] for key in state for cut in range(1, key.count(".") + 1)})
        if not (state := state_dicts.under(state, path)):
            raise ValueError(
                f"{source} has no weights under {path!r}.{did_you_mean(path, known)} It has {listed(known)}."
            )
    if note := left_out.stand_ins(state):
        warn(f"{source} was saved with `save_frozen=False`, so the export too lacks {listed(note, limit=3)}.")
    _write(options.out, casting.cast(left_out.weights_without(state, note), options.dtype), FileMetadata(""))
    show(f"Wrote {options.out} from {origin}")
    return 0


def _checkpoint_to_export(options: argparse.Namespace) -> str:
    store, entries = read_folder(options.source)
    choice, located = catalog.Choice(), [(store, entry) for entry in entries]
    if not options.latest and _ranked(entries, options):
        choice = catalog.choose_best(located, options.monitor)
    if not choice.found:
        choice = catalog.first_intact(catalog.furthest_first(located, resumable=False))
        if choice.found and not options.latest:
            warn(f"No checkpoint in {options.source} was ranked by BestCheckpoint, so this takes the latest.")
    choice.warn()
    if choice.path is None:
        raise FileNotFoundError(f"There is no checkpoint in {options.source}.")
    return choice.path


def _read_weights(source: str, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from lightning_ckpt_hooks.formats import state_dicts, tensors_only, weights

    try:
        return state_dicts.find_weights(weights.load(source, unpickle=options.unsafe_unpickle), source, options.entry)
    except NeedsUnpickling:
        content = weights.load_tensors(source)
        if not isinstance(content, dict):
            raise
        is_chosen = options.entry or any(isinstance(content.get(key), dict) for key in state_dicts.USUAL)
        hidden = (key for key, each in content.items() if isinstance(each, Inert))
        if not is_chosen and any(
            key in state_dicts.USUAL or tensors_only.is_pickled_model(content[key]) for key in hidden
        ):
            raise  # The weights may be in one of those objects.
        found = state_dicts.find_weights(content, source, options.entry)
        if tensors_only.has_stand_in(found.weights):
            raise
        return found


def _ranked(entries: list[FileMetadata], options: argparse.Namespace) -> list[FileMetadata]:
    catalog.require_monitor(entries, options.monitor, options.source)
    return catalog.best_first(entries, options.monitor)


def run_average(options: argparse.Namespace) -> int:
    _require_free(options, ".ckpt")
    store, entries = read_folder(options.source)
    entries = [
        entry
        for entry in catalog.checkpoints(entries)
        if entry.owner != _AVERAGE and not entry.diverged and not is_foreign(store, entry)
    ]
    if options.top is None:
        entries.sort(key=standing_among(entries), reverse=True)
        tip = entries[0] if entries else FileMetadata("")
        pool = [each for each in entries if (each.run, each.guest) == (tip.run, tip.guest) and is_on(tip.line, each)]
    else:
        pool = _ranked(entries, options)
    distinct = list({(entry.epoch, entry.step): entry for entry in reversed(pool)}.values())
    distinct.sort(key=pool.index)  # One step may have several names, and counts once.
    count = next((each for each in (options.top, options.last) if each is not None), len(distinct))
    if not 0 < count <= len(distinct):
        kind = "checkpoints" if options.top is None else "scored checkpoints"
        raise ValueError(f"Cannot average {count} of the {len(distinct)} {kind} in {options.source}.")
    chosen = sorted(distinct[:count], key=age)
    from lightning_ckpt_hooks.formats import averaging

    mean = averaging.average((store.path(entry.name) for entry in chosen), unpickle=options.unsafe_unpickle)
    _write(options.out, mean, FileMetadata("", chosen[-1].epoch, chosen[-1].step, owner=_AVERAGE))
    show(f"Wrote {options.out} from {listed(entry.name for entry in chosen)}")
    return 0


def run_upgrade(options: argparse.Namespace) -> int:
    _require_free(options, ".ckpt")
    from lightning_ckpt_hooks.formats import earlier_callbacks, weights

    (store, name), (other_store, other_name) = split(options.source), split(options.out)
    if store.path(name) == other_store.path(other_name):
        raise ValueError("OUT must be another file, since the copy has no score and no place in the folder's ranking.")
    if weights.is_sharded_folder(options.source):
        raise ValueError(f"{options.source} is a sharded folder. A resume takes it as it is.")
    checkpoint = weights.load(options.source, unpickle=options.unsafe_unpickle)
    if not isinstance(checkpoint, dict) or "global_step" not in checkpoint:
        raise ValueError(f"{options.source} is no Lightning checkpoint.")
    earlier_callbacks.restore_hooks(checkpoint)
    resumable = "optimizer_states" in checkpoint
    _write(
        options.out, checkpoint, FileMetadata("", checkpoint["epoch"], checkpoint["global_step"], resumable=resumable)
    )
    show(f"Wrote {options.out} from {options.source}")
    return 0


def _require_free(options: argparse.Namespace, *suffixes: str) -> None:
    if not options.out.endswith(suffixes):
        raise ValueError(f"OUT must end in {' or '.join(suffixes)}, and is {options.out!r}.")
    store, name = split(options.out)
    if store.stat(name) and not options.force:
        raise FileExistsError(f"{options.out} exists. Pass --force to overwrite it.")


def _write(path: str, content: Any, entry: FileMetadata) -> None:
    from lightning_ckpt_hooks.formats.serialize import serialize

    store, name = split(path)
    store.write(name, lambda stream: serialize(stream, name, content, description([replace(entry, name=name)])))
