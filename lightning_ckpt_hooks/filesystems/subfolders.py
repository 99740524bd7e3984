"""A checkpoint that is a folder. It appears whole or not at all, and is kept until its replacement is written."""

import os
import posixpath
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from lightning_ckpt_hooks.filesystems.base import ASIDE, TEMPORARY, Store, partial_marker, stem_and_suffix
from lightning_ckpt_hooks.filesystems.durable import CANNOT_RENAME, give_access, sync_folder
from lightning_ckpt_hooks.filesystems.leftovers import discard
from lightning_ckpt_hooks.filesystems.local import LocalStore

FillFolder = Callable[[Store], object]
"""Writes files into the folder that it is given."""

_known_to_rename: "weakref.WeakKeyDictionary[LocalStore, bool]" = weakref.WeakKeyDictionary()


def put(store: Store, name: str, fill: FillFolder, *, may_delete_first: bool = False) -> None:
    """Write a folder. With `may_delete_first`, the folder that it replaces may be deleted first."""
    aside = ASIDE.join(stem_and_suffix(name))
    if isinstance(store, LocalStore) and _renames_folders(store):
        with scratch(store) as new:
            if store.inner(name).files():
                give_access(new.url, os.stat(store.path(name)))
            fill(new)
            for each in store.inner(name).files().keys() & new.files().keys():
                give_access(new.path(each), os.stat(store.inner(name).path(each)))
            sync_folder(new.url)
            if os.path.lexists(store.path(name)):
                remove(store, aside)
                store.rename(name, aside)
            store.rename(os.path.basename(new.url), name)
    else:
        if not may_delete_first and store.stat(name) and not is_partial(store, name):
            _move(store, name, aside)
        _put_in_place(store, name, fill)
    with suppress(OSError):  # The next run removes it otherwise.
        remove(store, aside)


def copy_files(source: Store, names: Iterable[str], target: Store, *, link: bool = False) -> None:
    for name in names:
        folder, file = posixpath.split(name)
        (target.inner(folder) if folder else target).duplicate(file, source, name, link=link)


def link(store: Store, name: str, source_name: str) -> bool:
    """Make `name` a symbolic link to a file or folder beside it. False where there are no such links."""
    if not (isinstance(store, LocalStore) and store.replaces_atomically):
        return False
    temporary = new_temporary_name()
    try:
        os.symlink(source_name, store.path(temporary), target_is_directory=not store.is_file(source_name))
    except OSError:
        return False
    if not (store.is_pointer(name) or store.is_file(name)):
        remove(store, name)
    try:
        store.rename(temporary, name)
    finally:
        discard(store, temporary)
    return True


def pin(store: Store, name: str) -> str | None:
    """A hidden name for a file or folder, so that it outlasts pruning. None where there are no hard links."""
    if not isinstance(store, LocalStore):
        return None
    hidden = new_temporary_name()
    try:
        if store.is_file(name):
            os.link(store.path(name), store.path(hidden))
        else:
            shutil.copytree(store.path(name), store.path(hidden), copy_function=os.link)
    except OSError:
        discard(store, hidden)
        return None
    return hidden


def rename(store: Store, name: str, new_name: str) -> None:
    if isinstance(store, LocalStore) and _renames_folders(store):
        store.rename(name, new_name)
    else:
        _move(store, name, new_name)


def remove(store: Store, name: str) -> None:
    """A kill in the middle leaves nothing that looks like a checkpoint."""
    if store.stat(name) is None and not store.is_pointer(name):
        return
    if isinstance(store, LocalStore) and _renames_folders(store):
        store.rename(name, temporary := new_temporary_name())
        store.remove_folder(temporary)
    else:
        store.write(partial_marker(name), lambda stream: None)
        store.remove_folder(name)
        store.remove(partial_marker(name))


def is_partial(store: Store, name: str) -> bool:
    return store.stat(partial_marker(name)) is not None


def finish_replacing(store: Store) -> None:
    """After a kill: an old folder gets its name back, unless its successor has arrived."""
    names = store.list()
    for aside in (each for each in names if stem_and_suffix(each)[0].endswith(ASIDE)):
        if (name := aside.replace(ASIDE, "")) in names:
            remove(store, aside)
        else:
            rename(store, aside, name)


@contextmanager
def scratch(store: LocalStore) -> Iterator[LocalStore]:
    """A hidden temporary folder. Its name is unique, since a rank of a killed run may still write to an older one."""
    name = new_temporary_name()
    store.inner(name).create()
    try:
        yield store.inner(name)
    finally:
        discard(store, name)


def new_temporary_name() -> str:
    return f".{uuid.uuid4().hex}{TEMPORARY}"


def _renames_folders(store: LocalStore) -> bool:
    """Some bucket mounts can rename files but not folders."""
    if store not in _known_to_rename:
        with scratch(store) as probe:
            probe.inner("a").create()
            try:
                os.replace(probe.path("a"), probe.path("b"))
            except OSError as error:
                if error.errno not in CANNOT_RENAME:
                    raise
            _known_to_rename[store] = os.path.isdir(probe.path("b"))
    return _known_to_rename[store] and store.replaces_atomically


def _move(store: Store, name: str, new_name: str) -> None:
    if store.is_file(name):
        return store.rename(name, new_name)
    source = store.inner(name)
    _put_in_place(store, new_name, lambda target: copy_files(source, source.files(), target, link=True))
    return remove(store, name)


def _put_in_place(store: Store, name: str, fill: FillFolder) -> None:
    store.write(partial_marker(name), lambda stream: None)
    try:
        store.remove_folder(name)
        store.inner(name).create()
        fill(store.inner(name))
    except BaseException:
        discard(store, partial_marker(name))
        raise
    store.remove(partial_marker(name))
    if isinstance(store, LocalStore):
        sync_folder(store.url)
