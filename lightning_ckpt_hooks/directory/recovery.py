"""Finish the save that a kill has interrupted, from the notes in the footers of its files."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.arrival import take_in
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import SizedFill, Store
from lightning_ckpt_hooks.formats import footer, shards
from lightning_ckpt_hooks.formats.examine import claim_of, description, stored_description
from lightning_ckpt_hooks.formats.integrity import reading
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.serialize import serialize
from lightning_ckpt_hooks.formats.upgrade import upgrade

WithoutFrozen = Callable[[str], dict[str, Any] | None]
"""From a file's path, its content without frozen weights. None if a plain copy is to serve."""


RESCUED = "rescued-"
"""Starts the name of a ranked file that lies in another folder of the run, since its own has failed."""
Obsolete = list[tuple[Folder, list[FileMetadata]]]
"""What recovered files have pushed out, for the caller to prune."""


def recover(
    folders: Sequence[Folder], expects: Callable[[Folder, str], bool], spared: Collection[str], strip: WithoutFrozen
) -> Obsolete:
    """Create the files that the newest save still lacks, from those that it has written.

    `expects` tells whether an owner still saves to a folder. The files at the `spared` paths stay.
    """
    files = [(home, each) for home in folders for each in home.entries.values() if each.owner and each.run == home.run]
    newest = max((entry.order for _, entry in files), default=0)
    recovered: dict[tuple[int, str], tuple[Folder, list[FileMetadata]]] = {}
    for home, entry in files:
        if entry.order != newest or entry.delegated or entry.damaged or not entry.version:
            continue
        own = home.retrying(partial(_description, home, entry))
        for note in own["save"]:
            number, name, claim = note["folder"], note["name"], note["claim"]
            if (number, name) in recovered or number >= len(folders) or not expects(folders[number], claim["owner"]):
                continue
            folder, wanted = folders[number], entry.with_stored({"name": name, "measure": (), **claim})
            obsolete, there = _still_there(folder, note, spared), folder.entries.get(name)
            if there and there.order == newest:
                is_whole = not obsolete or (not there.damaged and folder.verify(there))
            else:
                is_whole = _can_copy(home, entry, folder, name, obsolete)
                if is_whole:
                    _copy(home, entry, own, folder, wanted, strip if note.get("slim") else None)
            if is_whole:
                recovered[number, name] = folder, obsolete
    return list(recovered.values())


def take_back(folders: Sequence[Folder], keeps: Callable[[Folder], dict[str, Keep]]) -> Obsolete:
    """Move each rescued file to the folder that it was meant for."""
    obsolete = []
    for host in folders:
        for entry in [e for e in host.entries.values() if e.name.startswith(RESCUED) and e.guest and e.run == host.run]:
            for note in host.retrying(partial(_description, host, entry))["save"]:
                folder = folders[note["folder"]] if note["folder"] < len(folders) else host
                keep = keeps(folder).get(note["claim"]["owner"])
                if keep and folder is not host and host.verify(entry):
                    wanted = entry.with_stored({"name": note["name"], "guest": False, **note["claim"]})
                    obsolete.append((folder, take_in(folder, wanted, keep, host.store, entry.name)))
                    host.prune(entry)
    return obsolete


def _description(folder: Folder, entry: FileMetadata) -> dict[str, Any]:
    try:
        own = stored_description(folder.store, entry.name)
    except footer.Damaged:
        own = None
    return upgrade(own, folder.path(entry)) if own else {"save": []}


def _still_there(folder: Folder, note: dict[str, Any], spared: Collection[str]) -> list[FileMetadata]:
    own = (each for each in folder.own_files() if each.owner == note["claim"]["owner"])
    return [each for each in own if each.order in note["obsolete"] and folder.path(each) not in spared]


def _can_copy(home: Folder, entry: FileMetadata, folder: Folder, name: str, obsolete: list[FileMetadata]) -> bool:
    if not entry.resumable or folder.was_deleted(name, entry.order):
        return False
    return folder.retrying(partial(folder.is_free, name, {each.name for each in obsolete})) and home.verify(entry)


def _copy(
    home: Folder,
    entry: FileMetadata,
    own: dict[str, Any],
    folder: Folder,
    wanted: FileMetadata,
    strip: WithoutFrozen | None,
) -> None:
    """Make `wanted` in `folder` from `entry` in `home`, whose description is `own`."""
    name, is_sharded = wanted.name, shards.is_folder(home.store, entry.name)
    content = strip(home.path(entry)) if strip and not is_sharded else None

    def copy() -> None:
        if content is not None:
            described = {**description([wanted]), "save": [each for each in own["save"] if each.get("slim")]}
            return folder.store.write(name, partial(serialize, name=name, content=content, description=described))
        if own["names"].get(name) == claim_of(wanted):
            return names.duplicate(folder.store, name, home.store, entry.name)
        new = {**own, **description([wanted])}
        if is_sharded:
            return subfolders.put(folder.store, name, partial(_copy_folder, home.store.inner(entry.name), new))
        return _copy_file(home.store, entry.name, new, folder.store, name, entry.size)

    folder.retrying(copy)
    folder.retrying(partial(folder.record, wanted))


def _copy_file(source: Store, name: str, new: dict[str, Any], target: Store, new_name: str, size: int = 0) -> None:
    """The copy gets the description `new`."""
    with reading(source, name) as original:
        target.write(new_name, SizedFill(lambda stream: footer.copy(original, stream, new), size))


def _copy_folder(source: Store, new: dict[str, Any], target: Store) -> None:
    subfolders.copy_files(source, source.files().keys() - {shards.HEAD}, target)
    _copy_file(source, shards.HEAD, new, target, shards.HEAD)
