"""The folder that a path or a URL names."""

import os

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_ckpt_hooks.storage.stores.base import Store
from lightning_ckpt_hooks.storage.stores.fsspec_store import FsspecStore
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from lightning_ckpt_hooks.storage.stores.s3 import S3Store


def store_at(dirpath: str | os.PathLike[str]) -> Store:
    url = os.fspath(dirpath)
    fs, root = fsspec.core.url_to_fs(url)
    if isinstance(fs, LocalFileSystem):
        return LocalStore(root)
    return S3Store(fs, root, url) if "s3" in fs.protocol else FsspecStore(fs, root, url)


def split(path: str | os.PathLike[str]) -> tuple[Store, str]:
    """The folder and the name of one file."""
    url = os.fspath(path)
    if "://" not in url:
        folder, name = os.path.split(os.path.abspath(os.path.expanduser(url)))
        return LocalStore(folder), name
    folder, _, name = url.rstrip("/").rpartition("/")
    return store_at(folder + "/" if folder.endswith(":/") else folder), name
