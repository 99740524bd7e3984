"""Distinguish corrupt content from I/O errors, and verify a file that `torch.save` wrote."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.reader import Reader
from lightning_ckpt_hooks.formats import footer, metadata
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.skim import has_checksums

Progress = Callable[[int], object]
"""Called with the size of each verified chunk."""


def unwatched(size: int) -> None:
    """A `Progress` that does nothing."""


@contextmanager
def reading(store: Store, name: str) -> Iterator[IO[bytes]]:
    """Raises Damaged for bad content, and an I/O error as it is. Only damage may make us skip a checkpoint."""
    with store.open(name) as stream:
        reader = Reader(stream)
        try:
            yield cast(IO[bytes], reader)
        except (Damaged, metadata.NewerFormat, MemoryError):
            raise
        except Exception as error:
            raise Damaged(f"it is cut short or corrupt: {error}") from error
        finally:
            if failure := reader.failure:
                raise failure from failure.__cause__


def check_zip(stream: IO[bytes], progress: Progress) -> None:
    with zipfile.ZipFile(stream) as archive:
        if not has_checksums(archive):
            return
        for member in archive.infolist():
            if member.external_attr & 0x10 and not member.is_dir():  # torch would read no data from it.
                raise Damaged(f"its record {member.filename!r} is marked as a folder")
            with archive.open(member) as data:
                while chunk := data.read(footer.CHUNK):
                    progress(len(chunk))
