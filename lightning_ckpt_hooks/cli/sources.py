"""What a command's DIR or FILE names."""

from lightning_ckpt_hooks.storage.metadata import FileMetadata
from lightning_ckpt_hooks.storage.scanning import scan
from lightning_ckpt_hooks.storage.stores.base import SUFFIXES, Store
from lightning_ckpt_hooks.storage.stores.locate import split, store_at


def read_folder(source: str) -> tuple[Store, list[FileMetadata]]:
    store = store_at(source)
    parent, name = split(source)
    stat = parent.stat(name) if name else None
    if stat and not stat.is_folder:
        raise ValueError(f"{source} is a file, and this command takes a folder.")
    entries = list(scan(store).values())
    if not entries and stat is None:
        raise FileNotFoundError(f"There is no file or folder {source}.")
    return store, entries


def is_single_file(source: str) -> bool:
    store, name = split(source)
    stat = store.stat(name) if name else None
    return stat is not None and (not stat.is_folder or name.endswith(SUFFIXES))
