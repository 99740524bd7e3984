"""Give every rank the bytes of rank 0's file: from its own disk if it has the same file, and else from rank 0."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.filesystems.locate import is_local, split
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.in_memory import InMemoryFile, signature_of
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.weights import (
    is_read_in_place,
    load,
    load_from_memory,
    read_into_memory,
)


def deliver(ranks: Ranks, path: str, file: InMemoryFile | None) -> InMemoryFile:
    """All ranks call this. Rank 0 passes a `file`, as does any rank that loads a different file."""
    if ranks.size == 1 and file:
        return file
    signature = ranks.broadcast(signature_of(file.stream()) if file else (0, ""))
    all_see_it = not ranks.any(file is None and not _is_here(path, signature))
    if all_see_it and file is None:
        store, name = split(path)
        with suppress(OSError, Damaged):  # Fall back to rank 0's verified copy.
            file = InMemoryFile.verified(store, FileMetadata(name))
            file = file if signature_of(file.stream()) == signature else None
    sent = file
    if not all_see_it or ranks.any(file is None):
        sent = file if file and ranks.is_global_zero else InMemoryFile(signature[0])
        ranks.broadcast_into(sent.view)
    assert sent is not None
    return file or sent


def load_on_all(ranks: Ranks, path: str, *, unpickle: bool) -> Any:
    """The verified content of a file of weights. All ranks call this, and an error on one is raised on all."""
    own: dict[str, Any] = {}
    if ranks.on_rank_zero(partial(is_read_in_place, path)):
        ranks.on_each(lambda: own.update(content=load(path, unpickle=unpickle)))
        return own["content"]
    first = ranks.broadcast(path)
    is_its_own = ranks.is_global_zero or (path != first and (not is_local(path) or os.path.exists(path)))
    ranks.on_each(lambda: own.update(file=read_into_memory(path)) if is_its_own else None)
    file = deliver(ranks, first, own.get("file"))
    ranks.on_each(lambda: own.update(content=load_from_memory(file, path, unpickle=unpickle)))
    return own["content"]


def _is_here(path: str, signature: tuple[int, str]) -> bool:
    """Whether this rank's disk has the same file. False for a URL, which rank 0 has downloaded for all."""
    if is_local(path):
        store, name = split(path)
        with suppress(OSError), store.open(name) as stream:
            return signature_of(stream) == signature
    return False
