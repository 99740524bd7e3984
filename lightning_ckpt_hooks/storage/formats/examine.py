"""Describe and verify a file or sharded folder, ours or stock Lightning's, without torch and without running code."""

import json
import os
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any, TypeVar

from lightning_ckpt_hooks.storage import metadata
from lightning_ckpt_hooks.storage.formats import footer, shards
from lightning_ckpt_hooks.storage.formats.footer import Damaged
from lightning_ckpt_hooks.storage.formats.integrity import Progress, check_zip, reading, unwatched
from lightning_ckpt_hooks.storage.formats.skim import skim
from lightning_ckpt_hooks.storage.metadata import FileMetadata
from lightning_ckpt_hooks.storage.stores.base import Stat, Store
from lightning_ckpt_hooks.storage.stores.retry import retrying

T = TypeVar("T")
_SHARED = ("epoch", "step", "order", "run", "resumable", "delegated", "diverged")
_SCORE = ("monitor", "mode", "ties", "score")
_OLD_TORCH = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")  # How files from before torch 1.6 start.
_MAX_HEADER = 100 << 20  # The limit of the safetensors format.


class NeedsUnpickling(RuntimeError):
    """A file holds other objects than tensors and plain data."""


def is_safetensors(name: str) -> bool:
    return name.partition("?")[0].endswith(".safetensors")  # A URL may have a query.


def description(entries: list[FileMetadata]) -> dict[str, Any]:
    """What a file says of itself, when it is stored under the names of these entries."""
    names = {each.name: claim_of(each) for each in entries}
    return {"format": metadata.FORMAT, **{key: getattr(entries[0], key) for key in _SHARED}, "names": names}


def claim_of(entry: FileMetadata) -> dict[str, Any]:
    """The part of a description that differs between the names of one file."""
    return {key: getattr(entry, key) for key in ("owner", *_SCORE)}


def read_description(stream: IO[bytes], name: str) -> dict[str, Any] | None:
    return _safetensors_note(stream) if is_safetensors(name) else footer.read(stream)


def stored_description(store: Store, name: str) -> dict[str, Any] | None:
    """That in the footer of a file, or of a sharded folder's head."""
    if shards.is_folder(store, name):
        store = store.inner(name)
        name = shards.require_head(store)
    with reading(store, name) as stream:
        return read_description(stream, name)


def describe(store: Store, name: str, stat: Stat) -> FileMetadata | None:
    """The entry for a file, from its content. None if it is neither ours nor a Lightning checkpoint."""
    blank = FileMetadata(name, size=stat.size, version=stat.version)
    if stat.is_folder:
        store = store.inner(name)
        name = shards.require_head(store)
    with reading(store, name) as stream:
        return describe_open(stream, store.path(name), blank, is_head=stat.is_folder)


def describe_open(stream: IO[bytes], path: str, blank: FileMetadata, *, is_head: bool = False) -> FileMetadata | None:
    # The footer first: to read a remote file's start is to download a large block of it.
    try:
        own = read_description(stream, blank.name)
    except Damaged:
        if not _is_old_torch(stream):
            raise
        own = None
    if own is None and _is_old_torch(stream):
        return None
    checkpoint = skim(stream) if own is None and blank.is_checkpoint else None
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("global_step"), int):
        stamp = checkpoint.get(metadata.KEY, {})
        metadata.require_known_format(stamp, path)
        if (own := stamp.get("file")) is None:
            # A strategy that shards keeps the optimizers elsewhere, and saves the schedulers along with them.
            return _of_stock_file(blank, checkpoint, stamp, "lr_schedulers" if is_head else "optimizer_states")
    if own is None:
        return None
    metadata.require_known_format(own, path)
    claim = own["names"].get(blank.name)
    if claim is None:  # The user's copy, under a name of their own. It keeps its score, but is not ours.
        scored: dict[str, Any] = next((each for each in own["names"].values() if each["monitor"]), {})
        claim = {key: scored.get(key) for key in _SCORE}
    return replace(blank, **{key: own[key] for key in _SHARED if key in own}, **claim)


def _of_stock_file(
    blank: FileMetadata, checkpoint: dict[str, Any], stamp: dict[str, Any], needed_to_resume: str
) -> FileMetadata:
    epoch = checkpoint.get("epoch")
    return replace(
        blank,
        epoch=epoch if isinstance(epoch, int) else -1,
        step=checkpoint["global_step"],
        order=int(stamp.get("order", 0)),
        run=stamp.get("run") and str(stamp["run"]),
        resumable=needed_to_resume in checkpoint and not stamp.get("swapped"),
        diverged=stamp.get("diverged") and str(stamp["diverged"]),
    )


def verify(store: Store, entry: FileMetadata, progress: Progress = unwatched) -> None:
    """Raise Damaged unless the checksums hold. Any other error says that the file could not be read."""
    stat = store.stat(entry.name)
    if stat is None:
        raise Damaged("it is gone")
    if stat.is_folder:
        for part in shards.parts_of(store, entry, progress):
            shards.check_part(store.inner(entry.name), part, progress)
        return None
    with reading(store, entry.name) as stream:
        return check(stream, entry, progress)


def check(stream: IO[bytes], entry: FileMetadata, progress: Progress = unwatched) -> None:
    """Verify a file that `reading` has opened."""
    if is_safetensors(entry.name):
        return _check_safetensors(stream)
    if footer.read(stream) is not None:
        return footer.check(stream, progress)
    stream.seek(0)
    if entry.delegated and stream.read(2) != b"PK" and stream.seek(0, os.SEEK_END) == entry.size:
        return None  # A plugin's own format, of which we know only the size.
    return check_zip(stream, progress)


def is_foreign_format(store: Store, name: str) -> bool:
    """Whether this is a folder, or a file that `torch.save` would not write today."""
    stat = store.stat(name)
    if stat is None or stat.is_folder:
        return stat is not None
    with store.open(name) as stream:
        return bool(stream.read(2) != b"PK")


def check_any(stream: IO[bytes], entry: FileMetadata) -> None:
    """torch's format from before 1.6 has nothing to verify."""
    if not _is_old_torch(stream):
        check(stream, entry)


def require_intact(store: Store, name: str, verifier: Callable[[Store, FileMetadata], T]) -> T:
    """Verify a file that was asked for by name."""
    try:
        return retrying(store, lambda: verifier(store, FileMetadata(name)))
    except Damaged as error:
        raise RuntimeError(f"{store.path(name)} is damaged: {error}.") from None


def verify_any(store: Store, entry: FileMetadata) -> None:
    if shards.is_folder(store, entry.name):
        return verify(store, entry)
    with reading(store, entry.name) as stream:
        return check_any(stream, entry)


def _is_old_torch(stream: IO[bytes]) -> bool:
    stream.seek(0)
    return stream.read(len(_OLD_TORCH)) == _OLD_TORCH


def _safetensors_header(stream: IO[bytes]) -> dict[str, Any]:
    stream.seek(0)
    (length,) = struct.unpack("<Q", stream.read(8))
    header: dict[str, Any] = json.loads(stream.read(min(length, _MAX_HEADER)))
    return header


def _safetensors_note(stream: IO[bytes]) -> dict[str, Any] | None:
    note = _safetensors_header(stream).get("__metadata__", {}).get(metadata.KEY)
    return metadata.decode(note.encode()) if note else None


def _check_safetensors(stream: IO[bytes]) -> None:
    """The format has no checksum, so this finds a cut file only."""
    header = _safetensors_header(stream)
    header.pop("__metadata__", None)
    size = stream.tell() + max((each["data_offsets"][1] for each in header.values()), default=0)
    if stream.seek(0, 2) != size:
        raise Damaged("its size does not match its header")
