"""Give a checkpoint a second name or a new one, whether it is a file or a sharded folder."""

from functools import partial

from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats import shards


def duplicate(store: Store, name: str, source: Store, source_name: str, *, pointer: bool = False) -> None:
    if not shards.is_folder(source, source_name):
        if pointer and shards.is_folder(store, name) and not store.is_pointer(name):
            subfolders.remove(store, name)
        store.duplicate(name, source, source_name, pointer=pointer)
    elif not (pointer and subfolders.link(store, name, source_name)):
        inner = source.inner(source_name)
        fill = partial(subfolders.copy_files, inner, shards.in_order_of_writing(inner))
        subfolders.put(store, name, fill, may_delete_first=pointer)


def rename(store: Store, name: str, new_name: str) -> None:
    if shards.is_folder(store, name):
        subfolders.rename(store, name, new_name)
    else:
        store.rename(name, new_name)
