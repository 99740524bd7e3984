"""Give a checkpoint a second name or a new one, whether it is a file or a sharded folder."""

from functools import partial

from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.metadata import LAST


def duplicate(store: Store, name: str, source: Store, source_name: str, *, link: bool = False) -> None:
    """The copy is a file of its own, unless `link` allows hard links."""
    if shards.is_folder(source, source_name):
        inner = source.inner(source_name)
        fill = partial(subfolders.copy_files, inner, shards.in_order_of_writing(inner), link=link)
        subfolders.put(store, name, fill, may_delete_first=name == LAST)
        return
    if name == LAST and shards.is_folder(store, name) and not store.is_pointer(name):
        subfolders.remove(store, name)
    store.duplicate(name, source, source_name, link=link)


def rename(store: Store, name: str, new_name: str) -> None:
    if shards.is_folder(store, name):
        subfolders.rename(store, name, new_name)
    else:
        store.rename(name, new_name)
