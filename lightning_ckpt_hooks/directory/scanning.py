"""What is in a folder, whoever put it there."""

import re
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lightning_ckpt_hooks.directory import manifest
from lightning_ckpt_hooks.directory.lineage import age
from lightning_ckpt_hooks.filesystems.base import SUFFIXES, Stat, Store, may_be_saved
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.retry import is_transient, retrying
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import describe, verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.kinds import Kind, kind_in
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata, NewerFormat


@dataclass
class Survey:
    entries: dict[str, FileMetadata]
    """Oldest first."""
    names: set[str]
    """Also those of files that are neither ours nor checkpoints."""
    recorded: manifest.Recorded


def survey(store: Store, give_up: threading.Event | None = None) -> Survey:
    """Only the files that the manifest lacks, or has as damaged, are opened."""
    try:
        listing = retrying(store, store.list, give_up)
        recorded = _recorded(store, give_up)
        found = [
            retrying(store, partial(entry_for, store, name, stat, recorded.entries.get(name)), give_up)
            for name, stat in listing.items()
            if (may_be_saved(name) if stat.is_folder else name.endswith(SUFFIXES)) and not name.startswith(".")
        ]
    except NewerFormat:
        raise
    except Exception as error:
        raise with_context(error, f"Cannot read {store.url}") from error
    entries = _with_guests(sorted(filter(None, found), key=age), recorded)
    return Survey({entry.name: entry for entry in entries}, set(listing), recorded)


def _with_guests(entries: list[FileMetadata], recorded: manifest.Recorded) -> list[FileMetadata]:
    """Mark the files of a run that has never saved here: they were copied in, though under a saver's name."""
    known = {each.run for each in (recorded.entries.values() or entries) if each.owner} | {recorded.unfinished}
    if not (known := known - {None}):
        return entries
    known |= {None, *(each.run for each in entries if each.name == LAST)}

    def is_guest(entry: FileMetadata) -> bool:
        line = recorded.entries.get(entry.name)
        return line.guest if line and line.order == entry.order else entry.run not in known

    return [replace(each, guest=True, owner=None) if is_guest(each) else each for each in entries]


def _recorded(store: Store, give_up: threading.Event | None = None) -> manifest.Recorded:
    try:
        return retrying(store, partial(manifest.read, store), give_up)
    except NewerFormat:
        raise
    except Exception:  # The files say all that matters.
        return manifest.Recorded()


def unfinished_run(store: Store, give_up: threading.Event | None = None) -> str | None:
    """The run that last opened the folder, unless it has trained to its end."""
    return _recorded(store, give_up).unfinished


def scan(store: Store) -> dict[str, FileMetadata]:
    return survey(store).entries


def entry_for(store: Store, name: str, stat: Stat, recorded: FileMetadata | None = None) -> FileMetadata | None:
    try:
        stat = shards.with_content(store, name, stat)
        if recorded and recorded.version == stat.version and not (recorded.damaged or _may_be_guest(recorded)):
            return recorded
        entry = describe(store, name, stat)
        if entry and recorded and recorded.damaged:
            verify(store, entry)
        return entry
    except FileNotFoundError:  # A live run has just pruned it.
        return None
    except Damaged:
        if recorded and recorded.delegated and recorded.size == stat.size:
            return replace(recorded, version=stat.version)
        entry = replace(recorded or FileMetadata(name), damaged=True, size=stat.size, version=stat.version)
        return entry if recorded or entry.is_checkpoint else None
    except OSError as error:
        if is_transient(error):
            raise
        # It is an error only for whoever needs the file. Without a version, it is read again next time.
        entry = replace(recorded or FileMetadata(name), size=stat.size, version="")
        return entry if recorded or entry.is_checkpoint else None


def _may_be_guest(recorded: FileMetadata) -> bool:
    """0.1 and 0.2 did not note that, so the file's footer must tell."""
    return recorded.line is None and recorded.order > 0 and not (recorded.owner or recorded.guest or recorded.delegated)


def is_foreign(store: Store, entry: FileMetadata) -> bool:
    """Whether this is no checkpoint of a saver's, not even a torn one."""
    if entry.step >= 0:
        return False
    if shards.is_folder(store, entry.name):
        with suppress(OSError):  # Without a head, its save was cut short, and it has never been a checkpoint.
            return shards.head_of(store.inner(entry.name)) is None
        return False
    is_named_so = re.search(r"^last\b|^best\b|^hpc_ckpt_|^epoch.?\d|(epoch|step)=\d", entry.name)
    return not (is_named_so and store.is_file(entry.name)) or is_of_unknown_format(store, entry)


def is_of_unknown_format(store: Store, entry: FileMetadata) -> bool:
    """Such a file is skipped like a damaged one when a checkpoint is chosen, but not reported as damaged."""
    with suppress(OSError):
        return entry.step < 0 and store.is_file(entry.name) and kind_in(store, entry.name) is Kind.UNKNOWN
    return False
