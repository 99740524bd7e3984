"""The folder that a path or a URL names."""

import os
import re

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_ckpt_hooks.credentials import password_in, without_secrets
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.buckets import BucketStore, GoogleStore
from lightning_ckpt_hooks.filesystems.fsspec_store import FsspecStore
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.s3 import S3Store

_HIDDEN = {"?": "\ue000", "::": "\ue001"}
"""fsspec parses these as a query and as a chain of file systems, so they are masked with private-use characters."""


def is_misread_by_fsspec(url: str) -> bool:
    is_chain = re.search(r"::[\w+.-]+://", url)
    return any(each in url for each in _HIDDEN) and not (is_chain or url.startswith(("http://", "https://")))


def store_at(dirpath: str | os.PathLike[str]) -> Store:
    url = masked = os.fspath(dirpath)
    if (password := password_in(url)) and (set(password) & set("/?#[]") or re.match(r"(s3a?|gs|gcs)://", url)):
        raise ValueError(  # The file system's own error would quote the password out of its URL.
            f"fsspec cannot read the credentials in {without_secrets(url)}. "
            "Give them in the environment or in fsspec's configuration."
        )
    if is_misread_by_fsspec(url):
        host, path = re.fullmatch(r"([\w+.-]+://[^/]*|)(.*)", url, re.S).groups()  # type: ignore[union-attr]
        for text, stand_in in _HIDDEN.items():
            path = path.replace(text, stand_in)
        masked = host + path
    fs, root = fsspec.core.url_to_fs(masked)
    for text, stand_in in _HIDDEN.items():
        root = root.replace(stand_in, text)
    protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
    if isinstance(fs, LocalFileSystem):
        return LocalStore(root)
    if "s3" in protocols:
        return S3Store(fs, root, url)
    if protocols & {"gs", "gcs"}:
        return GoogleStore(fs, root, url)
    if protocols & {"abfs", "az"}:  # adlfs starts a copy, and does not wait for it.
        return BucketStore(fs, root, url, copies_on_server=False)
    return FsspecStore(fs, root, url)


def split(path: str | os.PathLike[str]) -> tuple[Store, str]:
    """The folder and the name of one file."""
    url = os.fspath(path)
    if "://" not in url:
        folder, name = os.path.split(os.path.abspath(os.path.expanduser(url)))
        return LocalStore(folder), name
    folder, _, name = url.rstrip("/").rpartition("/")
    return store_at(folder + "/" if folder.endswith(":/") else folder), name


def is_local(path: str) -> bool:
    """Decided from the text alone, without connecting to a server."""
    return "://" not in path.removeprefix("file://")
