"""Finish the save that a kill has cut short, from the notes in the footers of its files."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.commit import Target
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import SizedFill, Store
from lightning_ckpt_hooks.formats import footer, shards
from lightning_ckpt_hooks.formats.examine import claim_of, description, stored_description
from lightning_ckpt_hooks.formats.integrity import reading
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata
from lightning_ckpt_hooks.formats.serialize import serialize

Slim = Callable[[str], dict[str, Any] | None]
"""From a file's path, its content without frozen weights. None if a plain copy is to serve."""


def recover(
    folders: Sequence[Folder], expects: Callable[[Folder, str], bool], spared: Collection[str], slim: Slim
) -> list[Target]:
    """Give the newest save the names that it lacks. Returns its targets, for the caller to prune.

    `expects` tells whether an owner still saves to a folder. The files at the `spared` paths stay.
    """
    files = [(folder, each) for folder in folders for each in folder.own_files() if each.name not in folder.mirrored]
    newest = max((entry.order for _, entry in files), default=0)
    targets: dict[tuple[int, str], Target] = {}
    for home, entry in files:
        if entry.order != newest or entry.delegated or entry.damaged or not entry.version:
            continue
        own = home.retrying(partial(_description, home, entry))
        for note in own.get("save", []):
            number, name, claim = note["folder"], note["name"], note["claim"]
            if (number, name) in targets or number >= len(folders) or not expects(folders[number], claim["owner"]):
                continue
            folder, wanted = folders[number], replace(entry, name=name, **claim)
            target = Target(folder, wanted, obsolete=_still_there(folder, note, spared))
            is_there = name in folder.entries and folder.entries[name].order == newest
            own_slim = slim if note.get("slim") else None
            if (is_there and not target.obsolete) or _complete(target, home, entry, own, own_slim, is_there=is_there):
                targets[number, name] = target
                if LAST in folder.entries and folder.entries[LAST].order in note["obsolete"]:
                    folder.give_up_last()  # Its twin has been replaced in place.
    return list(targets.values())


def _description(folder: Folder, entry: FileMetadata) -> dict[str, Any]:
    try:
        return stored_description(folder.store, entry.name) or {}
    except footer.Damaged:
        return {}


def _still_there(folder: Folder, note: dict[str, Any], spared: Collection[str]) -> list[FileMetadata]:
    own = (each for each in folder.own_files() if each.owner == note["claim"]["owner"])
    return [each for each in own if each.order in note["obsolete"] and folder.path(each) not in spared]


def _complete(
    target: Target, home: Folder, entry: FileMetadata, own: dict[str, Any], slim: Slim | None, *, is_there: bool
) -> bool:
    """Whether the target is now a whole file."""
    folder, name = target.folder, target.entry.name
    if is_there:
        return not folder.entries[name].damaged and folder.holds(folder.entries[name])
    if not entry.resumable or folder.once_held(name, entry.order):
        return False
    if not (folder.retrying(partial(folder.is_free, name, target.replaceable)) and home.holds(entry)):
        return False

    is_sharded = shards.is_folder(home.store, entry.name)
    content = slim(home.path(entry)) if slim and not is_sharded else None

    def copy() -> None:
        if content is not None:
            notes = [each for each in own["save"] if each.get("slim")]
            described = {**description([target.entry]), "save": notes}
            return folder.store.write(name, partial(serialize, name=name, content=content, description=described))
        if own["names"].get(name) == claim_of(target.entry):
            return names.duplicate(folder.store, name, home.store, entry.name)
        new = {**own, **description([target.entry])}
        if is_sharded:
            return subfolders.put(folder.store, name, partial(_copy_folder, home.store.inner(entry.name), new))
        return _copy_file(home.store, entry.name, new, folder.store, name, entry.size)

    folder.retrying(copy)
    folder.retrying(partial(folder.record, target.entry))
    return True


def _copy_file(source: Store, name: str, new: dict[str, Any], target: Store, new_name: str, size: int = 0) -> None:
    """The copy gets the description `new`."""
    with reading(source, name) as original:
        target.write(new_name, SizedFill(lambda stream: footer.copy(original, stream, new), size))


def _copy_folder(source: Store, new: dict[str, Any], target: Store) -> None:
    subfolders.copy_files(source, source.files().keys() - {shards.HEAD}, target)
    _copy_file(source, shards.HEAD, new, target, shards.HEAD)
