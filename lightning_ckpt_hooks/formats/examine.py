"""Describe and verify a file or sharded folder, ours or stock Lightning's, without torch and without running code."""

import json
import os
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any, TypeVar

from lightning_ckpt_hooks.filesystems.base import Stat, Store
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import footer, legacy, metadata, pretrained, shards
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.integrity import Progress, check_zip, reading, unwatched
from lightning_ckpt_hooks.formats.kinds import (
    MAX_SAFETENSORS_HEADER,
    Kind,
    UnknownFormat,
    kind_in,
    kind_of,
    unknown_format,
)
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.skim import skim
from lightning_ckpt_hooks.formats.upgrade import upgrade

T = TypeVar("T")
_SHARED = ("epoch", "step", "order", "run", "resumable", "delegated", "diverged", "line")
_SCORE = ("monitor", "mode", "ties", "score", "measure")


class NeedsUnpickling(RuntimeError):
    """A file holds other objects than tensors and plain data."""


def description(entries: list[FileMetadata]) -> dict[str, Any]:
    """The metadata to embed in a file that is stored under the names of these entries."""
    names = {each.name: claim_of(each) for each in entries}
    return {"format": metadata.FORMAT, **{key: getattr(entries[0], key) for key in _SHARED}, "names": names}


def claim_of(entry: FileMetadata) -> dict[str, Any]:
    """The part of a description that differs between the names of one file."""
    return {key: getattr(entry, key) for key in ("owner", *_SCORE)} | {"measure": list(entry.measure)}


def read_description(stream: IO[bytes]) -> dict[str, Any] | None:
    kind = kind_of(stream)
    if kind is Kind.SAFETENSORS:
        return _safetensors_note(stream)
    return footer.read(stream) if kind is Kind.ZIP else None


def stored_description(store: Store, name: str) -> dict[str, Any] | None:
    """The description in the footer of a file, or of a sharded folder's head."""
    if shards.is_folder(store, name):
        store = store.inner(name)
        name = shards.require_head(store)
    with reading(store, name) as stream:
        return read_description(stream)


def describe(store: Store, name: str, stat: Stat) -> FileMetadata | None:
    """The entry for a file, from its content. None if it is neither ours nor a Lightning checkpoint."""
    blank = FileMetadata(name, size=stat.size, version=stat.version)
    if stat.is_folder:
        store = store.inner(name)
        name = shards.require_head(store)
    with reading(store, name) as stream:
        return describe_open(stream, store.path(name), blank, is_head=stat.is_folder)


def describe_open(stream: IO[bytes], path: str, blank: FileMetadata, *, is_head: bool = False) -> FileMetadata | None:
    own = read_description(stream)
    checkpoint = _plain_data(stream) if own is None and not blank.name.endswith(".safetensors") else None
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("global_step"), int):
        our_key = checkpoint.get(metadata.KEY, {})
        metadata.require_known_format(our_key, path)
        if (own := our_key.get("file")) is None:
            # A strategy that shards keeps the optimizers elsewhere, and saves the schedulers along with them.
            return _of_stock_file(blank, checkpoint, our_key, "lr_schedulers" if is_head else "optimizer_states")
    if own is None:
        return None
    own = upgrade(own, path)
    entry = blank.with_stored({key: own[key] for key in _SHARED})
    claim = own["names"].get(entry.given_name)
    if claim is None:  # A copy under another name keeps its score, and belongs to no saver.
        scored: dict[str, Any] = next((each for each in own["names"].values() if each["monitor"]), {})
        claim = {key: scored[key] for key in _SCORE if key in scored} | {"guest": entry.given_name != metadata.LAST}
    return entry.with_stored(claim)


def _plain_data(stream: IO[bytes]) -> Any:
    kind = kind_of(stream)
    if kind is Kind.UNKNOWN:
        raise unknown_format(stream)
    if kind is Kind.LEGACY:
        return legacy.read(stream)
    return skim(stream) if kind is Kind.ZIP else None


def _of_stock_file(
    blank: FileMetadata, checkpoint: dict[str, Any], our_key: dict[str, Any], needed_to_resume: str
) -> FileMetadata:
    epoch = checkpoint.get("epoch")
    return replace(
        blank,
        epoch=epoch if isinstance(epoch, int) else -1,
        step=checkpoint["global_step"],
        order=int(our_key.get("order", 0)),
        run=our_key.get("run") and str(our_key["run"]),
        resumable=needed_to_resume in checkpoint and not our_key.get("swapped"),
        diverged=our_key.get("diverged") and str(our_key["diverged"]),
        line=metadata.as_line(our_key["line"]) if "line" in our_key else None,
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
    kind = kind_of(stream)
    is_plugins = entry.delegated and not entry.damaged and kind is not Kind.ZIP
    if is_plugins and stream.seek(0, os.SEEK_END) == entry.size:
        return  # A plugin's own format, of which we know only the size.
    if kind is Kind.ZIP:
        (check_zip if footer.read(stream) is None else footer.check)(stream, progress)
    elif kind is Kind.SAFETENSORS:
        _check_safetensors(stream)
    elif kind is Kind.LEGACY:
        legacy.read(stream)
    elif kind is Kind.INDEX:
        pretrained.weight_map(stream)
    else:
        raise Damaged("it is not the file that was saved") if entry.step >= 0 else unknown_format(stream)


def is_foreign_format(store: Store, name: str) -> bool:
    """Whether this is a folder, or a file that `torch.save` would not write today."""
    stat = store.stat(name)
    return stat is not None and (stat.is_folder or kind_in(store, name) is not Kind.ZIP)


def require_intact(store: Store, name: str, verifier: Callable[[Store, FileMetadata], T]) -> T:
    """Verify a file that was asked for by name."""
    try:
        return retrying(store, lambda: verifier(store, FileMetadata(name)))
    except Damaged as error:
        fault = "cannot be loaded" if isinstance(error, UnknownFormat) else "is damaged"
        raise RuntimeError(f"{store.path(name)} {fault}: {error}.") from None


def _safetensors_header(stream: IO[bytes]) -> dict[str, Any]:
    stream.seek(0)
    (length,) = struct.unpack("<Q", stream.read(8))
    header: dict[str, Any] = json.loads(stream.read(min(length, MAX_SAFETENSORS_HEADER)))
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
