"""The folder that a path or a URL names."""

import os

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_ckpt_hooks.storage.disk import Disk
from lightning_ckpt_hooks.storage.remote import Remote

Place = Disk | Remote


def place_of(dirpath: str | os.PathLike[str]) -> Place:
    url = os.fspath(dirpath)
    fs, root = fsspec.core.url_to_fs(url)
    return Disk(root) if isinstance(fs, LocalFileSystem) else Remote(fs, root, url)


def split(path: str | os.PathLike[str]) -> tuple[Place, str]:
    """The folder and the name of one file."""
    url = os.fspath(path)
    if "://" not in url:
        folder, name = os.path.split(os.path.abspath(os.path.expanduser(url)))
        return Disk(folder), name
    folder, _, name = url.rstrip("/").rpartition("/")
    return place_of(folder + "/" if folder.endswith(":/") else folder), name
