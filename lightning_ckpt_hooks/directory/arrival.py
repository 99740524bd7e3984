"""Take a file of the run into a folder from elsewhere. The rule that serves a new file decides what it pushes out."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.directory.series import Kind, counts
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats.metadata import FileMetadata


def place(folder: Folder, entry: FileMetadata, replaceable: Iterable[FileMetadata], put: Callable[[str], None]) -> None:
    """`put` writes the file under the name that it is given."""
    allowed = set() if entry.delegated else {each.name for each in replaceable}
    is_free = folder.retrying(partial(folder.is_free, entry.given_name, allowed))
    name = entry.given_name if is_free else entry.marked_name
    folder.retrying(partial(put, name))
    folder.retrying(partial(folder.record, replace(entry, name=name)))


def take_in(folder: Folder, entry: FileMetadata, keep: Keep | None, source: Store, name: str) -> list[FileMetadata]:
    """From a name that the caller then removes. Returns the files to prune."""
    for same in [each for each in folder.own_files() if each.identity == entry.identity and not each.damaged]:
        if folder.retrying(partial(folder.store.stat, same.name)):
            return []
        folder.forget(same.name)
    going = folder.surplus(keep, Kind.of(entry), entry) if keep and counts(entry, folder.line) else []
    if entry in going:
        return []
    place(folder, entry, going, lambda target: names.duplicate(folder.store, target, source, name, link=True))
    return going
