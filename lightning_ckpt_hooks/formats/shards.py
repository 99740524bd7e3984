"""What a sharded checkpoint's folder holds, and whether that is intact. It needs no torch. See docs/format.md.

The *head* is the file with the step and all else that is not sharded. It is written last. The rest are *parts*.
A folder that `save_pretrained` has filled is verified in the same way, and its head has nothing but their checksums.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from lightning_ckpt_hooks.filesystems.base import Stat, Store
from lightning_ckpt_hooks.formats import footer
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.integrity import Progress, check_zip, reading, unwatched
from lightning_ckpt_hooks.formats.metadata import KEY, FileMetadata
from lightning_ckpt_hooks.formats.skim import skim, skim_pickle

HEAD, INDEX = "meta.pt", ".metadata"
EXPORT_HEAD = ".ckpt-hooks.head"
_HIDDEN = INDEX, EXPORT_HEAD
_DATA = ".distcp"
_NOTE = "shards"
Checksums = dict[str, list[int]]
"""For each part, its size and its CRC-32."""


class Part(NamedTuple):
    name: str
    checksum: list[int] | None = None
    records: list[tuple[int, int]] | None = None
    """Where we have no checksum: the offset and length of each zip in the file. None if the file is one zip."""


def is_folder(store: Store, name: str) -> bool:
    stat = store.stat(name)
    return stat is not None and stat.is_folder


def head_of(folder: Store) -> str | None:
    if head := next(filter(folder.stat, (HEAD, EXPORT_HEAD)), None):
        return head
    names = sorted(folder.files()) if folder.stat("latest") else []  # DeepSpeed.
    return next((name for name in names if name.endswith("model_states.pt")), None)


def require_head(folder: Store) -> str:
    if head := head_of(folder):
        return head
    raise Damaged("it is a folder whose save did not finish")


def in_order_of_writing(folder: Store) -> list[str]:
    return sorted(folder.files(), key=lambda name: (name in (HEAD, EXPORT_HEAD, "latest"), name))


def with_content(store: Store, name: str, stat: Stat) -> Stat:
    """A file's `stat` unchanged. For a folder, the total size, and a version that changes with its content."""
    if not stat.is_folder:
        return stat
    files = {key: each for key, each in store.inner(name).files().items() if key in _HIDDEN or key[0] != "."}
    size = sum(each.size for each in files.values())
    head = files.get(HEAD) or files.get(EXPORT_HEAD) or files.get("latest") or stat
    return Stat(size, f"{size}:{head.version}", True, head.modified)


def has_other_files(folder: Store) -> bool:
    """Whether someone has put files of their own beside the shards."""
    if folder.stat(EXPORT_HEAD):
        own = skim_head(folder)[KEY][_NOTE]
        return any(name not in own and name[0] != "." for name in folder.files())
    return any(not (name == HEAD or name.endswith(_DATA) or name[0] == ".") for name in folder.files())


def with_checksums(head: dict[str, Any], checksums: Checksums) -> dict[str, Any]:
    return {**head, KEY: {**head.get(KEY, {}), _NOTE: checksums}}


def skim_head(folder: Store) -> Any:
    with _reading(folder, require_head(folder)) as stream:
        return skim(stream)


def has_optimizers(folder: Store) -> bool:
    """False if the optimizer state was left out. True for a module that has no optimizers."""
    with _reading(folder, HEAD) as stream:
        own = footer.read(stream)
        return bool(own["resumable"]) if own else "lr_schedulers" in skim(stream)


def parameters_with_state(folder: Store) -> set[str]:
    """The names of the parameters that have optimizer state."""
    with _reading(folder, INDEX) as stream:
        paths = skim_pickle(stream.read()).state["planner_data"].values()
    return {path[2] for path in paths if len(path) > 2 and path[0].startswith("optimizer_") and path[1] == "state"}


def parts_of(store: Store, entry: FileMetadata, progress: Progress = unwatched) -> list[Part]:
    """Verify the head, and return what else is to be verified."""
    folder, stat = store.inner(entry.name), store.stat(entry.name)
    is_plugins = entry.delegated and not entry.damaged and not head_of(folder)
    if is_plugins and stat and with_content(store, entry.name, stat).size == entry.size:
        return []  # A plugin's own format, of which we know only the size.
    if (head := require_head(folder)) not in (HEAD, EXPORT_HEAD):
        return _deepspeed_parts(folder)
    with _reading(folder, head) as stream:
        (check_zip if footer.read(stream) is None else footer.check)(stream, progress)
        checksums = skim(stream).get(KEY, {}).get(_NOTE)
    if checksums is not None:
        return [Part(name, checksum) for name, checksum in checksums.items()]
    records: dict[str, list[tuple[int, int]]] = defaultdict(list)
    with _reading(folder, INDEX) as stream:
        for place in (each.state for each in skim_pickle(stream.read()).state["storage_data"].values()):
            own = records[place["relative_path"]]
            if not place.get("transform_descriptors"):  # A compressed record is no zip.
                own.append((place["offset"], place["length"]))
    return [Part(name, records=sorted(each)) for name, each in sorted(records.items())]


def _deepspeed_parts(folder: Store) -> list[Part]:
    """Each rank has a file of optimizer state under ZeRO, and under ZeRO-3 one of weights too."""
    names, head = [name for name in sorted(folder.files()) if name.endswith("_states.pt")], skim_head(folder)
    config = head.get("ds_config") if isinstance(head.get("ds_config"), dict) else {}
    if not config.get("checkpoint", {}).get("use_node_local_storage"):
        stage = config.get("zero_optimization", {}).get("stage", 0)
        ranks = head.get("dp_world_size", 0) * head.get("mp_world_size", 1)
        for kind, least_stage in ("optim", 1), ("model", 3):
            found = sum(name.endswith(f"_{kind}_states.pt") for name in names)
            if stage >= least_stage and found < ranks:
                raise Damaged(f"it has {found} files of {kind} states, for {ranks} ranks")
    return [Part(name) for name in names]


def check_part(folder: Store, part: Part, progress: Progress = unwatched) -> None:
    with _reading(folder, part.name) as stream:
        if part.checksum is not None:
            if [stream.seek(0, io.SEEK_END), footer.checksum(stream, stream.tell(), progress)] != part.checksum:
                raise Damaged("its checksum does not match")
        elif part.records is None:
            check_zip(stream, progress)
        for offset, length in part.records or ():
            stream.seek(offset)
            check_zip(io.BytesIO(stream.read(length)), progress)


@contextmanager
def _reading(folder: Store, name: str) -> Iterator[IO[bytes]]:
    try:
        with reading(folder, name) as stream:
            yield stream
    except FileNotFoundError:
        raise Damaged(f"its file {name} is missing") from None
    except Damaged as error:
        raise Damaged(f"in its file {name}, {error}") from error
