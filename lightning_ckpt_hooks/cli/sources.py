"""What a command's DIR or FILE names."""

from contextlib import suppress

from lightning_ckpt_hooks.directory.scanning import entry_for, scan
from lightning_ckpt_hooks.filesystems.base import SUFFIXES, Store
from lightning_ckpt_hooks.filesystems.locate import split, store_at
from lightning_ckpt_hooks.formats import pretrained, shards
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.integrity import reading
from lightning_ckpt_hooks.formats.kinds import Kind, kind_in
from lightning_ckpt_hooks.formats.metadata import FileMetadata


def folder_at(source: str) -> Store:
    store = store_at(source)
    parent, name = split(source)
    stat = parent.stat(name) if name else None
    if stat and not stat.is_folder:
        raise ValueError(f"{source} is a file, and this command takes a folder.")
    if stat is None and not scan(store):
        raise FileNotFoundError(f"There is no file or folder {source}.")
    return store


def read_folder(source: str) -> tuple[Store, list[FileMetadata]]:
    store = folder_at(source)
    return store, list(scan(store).values())


def is_one_model(source: str) -> bool:
    """Whether `source` is a file, a sharded checkpoint or a Hugging Face folder, not a folder of checkpoints."""
    store, name = split(source)
    stat = store.stat(name) if name else None
    if stat is None or not stat.is_folder or name.endswith(SUFFIXES):
        return stat is not None
    folder = store.inner(name)
    has_weights = folder.is_file(shards.INDEX) or pretrained.weights_file(folder)
    return bool(has_weights) and not any(each.is_checkpoint and each.step >= 0 for each in scan(folder).values())


def files_of(model: str) -> tuple[Store, list[FileMetadata]]:
    """The files to verify for one model. A Hugging Face index brings its shards."""
    store, name = split(model)
    if shards.is_folder(store, name) and (inner := pretrained.weights_file(store.inner(name))):
        store, name = split(inner)
    names = [name]
    with suppress(Damaged):  # A damaged index is reported when it is verified.
        if store.is_file(name) and kind_in(store, name) is Kind.INDEX:
            with reading(store, name) as stream:
                shard_of = pretrained.weight_map(stream)
            names += pretrained.shards_beside(store.path(name), store, shard_of)
    return store, [_entry(store, each) for each in names]


def _entry(store: Store, name: str) -> FileMetadata:
    stat = store.stat(name)
    return (stat and entry_for(store, name, stat)) or FileMetadata(name, size=stat.size if stat else 0)
