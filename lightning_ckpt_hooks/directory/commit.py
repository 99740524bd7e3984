"""Commit the files of one save: name, write, record, and only then prune."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import SizedFill, Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.examine import claim_of, description
from lightning_ckpt_hooks.formats.left_out import note_in
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.pipelined import write_pipelined
from lightning_ckpt_hooks.formats.serialize import serialize, tensors_in, writes_safetensors

_NOTED_OBSOLETE = 64
_LARGE_BYTES = 8 << 20
Taken = set[tuple[Folder, str]]


@dataclass(eq=False)
class Target:
    """One name for a file, and the files that it makes obsolete."""

    folder: Folder
    entry: FileMetadata
    find_name: Callable[[Callable[[str], bool]], str] | None = None
    """Gives the first name that passes a test. None once the name is settled."""
    obsolete: list[FileMetadata] = field(default_factory=list)
    obsolete_if_diverged: list[FileMetadata] = field(default_factory=list)
    spare_last_names: Iterable[str] | None = None
    """If given, `last.ckpt` becomes this file."""
    is_slim: bool = False
    """Its saver leaves frozen weights out."""
    revised: bool = False
    """It has turned out otherwise than planned."""

    @property
    def path(self) -> str:
        return self.folder.store.path(self.entry.name)

    @property
    def is_dropped(self) -> bool:
        """Diverged weights win no ranking."""
        return bool(self.entry.diverged and self.entry.monitor)

    @property
    def replaceable(self) -> set[str]:
        # We cannot know that a plugin replaces a file in one act.
        return set() if self.entry.delegated else {each.name for each in self.obsolete}

    def settle(self, diverged: str | None, taken: Taken) -> None:
        """The plan was made from memory. This asks the folder."""
        if self.find_name is None:
            return
        planned, folder = self.entry, self.folder
        if diverged:
            self.entry = replace(planned, diverged=diverged)
            self.obsolete, self.spare_last_names = self.obsolete_if_diverged, None
        if not self.is_dropped:
            is_free = partial(folder.is_free, replaceable=self.replaceable)
            find = partial(self.find_name, lambda name: (folder, name) not in taken and is_free(name))
            self.entry = replace(self.entry, name=folder.retrying(find))
            taken.add((folder, self.entry.name))
        self.find_name, self.revised = None, self.entry != planned

    def note(self) -> dict[str, Any]:
        """What `recovery` needs to finish this target's commit."""
        return {
            "folder": self.folder.number,
            "name": self.entry.name,
            "claim": claim_of(self.entry),
            "obsolete": [each.order for each in self.obsolete[:_NOTED_OBSOLETE]],
            **({"slim": True} if self.is_slim else {}),
        }


@dataclass
class Output:
    """Content that is written once, whatever the number of its names."""

    content: Any
    """None if a strategy or plugin has written it already."""
    targets: list[Target]
    diverged: str | None = None
    write_parts: Callable[[Store], shards.Checksums] | None = None
    """Makes the ranks write their shards into a folder. `content` is then that folder's head."""


class Commit:
    """A target that fails stops no other."""

    def __init__(self, remove: Callable[[str], None] | None = None, *, two_threads: bool = False) -> None:
        """`remove` deletes what a strategy or plugin has written. `two_threads` is for when training waits anyway."""
        self._remove, self._two_threads = remove, two_threads
        self.errors: list[Exception] = []
        self.warnings: list[str] = []

    def run(self, outputs: list[Output]) -> None:
        # A relaunch goes on from the first resumable file, and could not make the others from it.
        files = sorted(self._settled(outputs), key=lambda each: each.targets[0].entry.resumable)
        done = []
        for each in files:
            # A file without frozen weights cannot stand in for a whole one.
            others = (other for other in files if note_in(other.content) or not note_in(each.content))
            resumable = [target for other in others for target in other.targets if target.entry.resumable]
            done += self._write(each, resumable if each.targets[0].entry.resumable else each.targets)
        for target in done:
            self.prune(target)

    def _settled(self, outputs: list[Output]) -> list[Output]:
        """A footer has one claim for each name, so two savers' files of one name need a write each."""
        files, taken = [], Taken()
        for output in outputs:
            shared: list[Target] = []
            for target in output.targets:
                with self._trying(target):
                    target.settle(output.diverged, taken)
                if target.find_name or target.is_dropped:
                    continue
                if any(each.entry.name == target.entry.name and each.entry != target.entry for each in shared):
                    files.append(replace(output, targets=[target]))
                else:
                    shared.append(target)
            if shared:
                files.append(replace(output, targets=shared))
        return files

    def _write(self, output: Output, noted: list[Target]) -> list[Target]:
        """Returns the targets that are committed."""
        own = {**description([each.entry for each in output.targets]), "save": [each.note() for each in noted]}
        done: list[Target] = []
        for target in output.targets:
            folder, name = target.folder, target.entry.name
            with self._trying(target):
                if output.content is not None and done:
                    folder.retrying(
                        partial(names.duplicate, folder.store, name, done[0].folder.store, done[0].entry.name)
                    )
                elif output.write_parts:
                    folder.retrying(partial(subfolders.put, folder.store, name, partial(_fill_folder, output, own)))
                elif output.content is not None:
                    fill = self._fill(name, output.content, own)
                    folder.retrying(partial(folder.store.write, name, fill))
                folder.retrying(partial(folder.record, target.entry))
                if target.spare_last_names is not None:
                    folder.retrying(partial(folder.point_last, target.entry, target.spare_last_names))
                done.append(target)
        return done

    def _fill(self, name: str, content: Any, own: dict[str, Any]) -> SizedFill:
        fill, tensors = partial(serialize, name=name, content=content, description=own), tensors_in(content)
        size = sum(each.numel() * each.element_size() for each in tensors)
        # safetensors makes the whole file in one piece.
        is_ahead = self._two_threads and size > _LARGE_BYTES and not writes_safetensors(name)
        return SizedFill(partial(write_pipelined, fill, tensors) if is_ahead else fill, size)

    def prune(self, target: Target) -> None:
        folder = target.folder
        for entry in target.obsolete:
            try:
                if entry.name != target.entry.name:
                    folder.retrying(partial(folder.prune, entry, self._remove if target.entry.delegated else None))
            except Exception as error:
                self.warnings.append(f"Could not delete {folder.store.path(entry.name)}: {error}")
        folder.on_change()

    @contextmanager
    def _trying(self, target: Target) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(with_context(error, f"Could not save {target.path}"))
            self.errors[-1].__cause__ = error


def _fill_folder(output: Output, own: dict[str, Any], folder: Store) -> None:
    assert output.write_parts is not None
    head = shards.with_checksums(output.content, output.write_parts(folder))
    folder.write(shards.HEAD, partial(serialize, name=shards.HEAD, content=head, description=own))
