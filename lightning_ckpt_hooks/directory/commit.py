"""Commit the files of one save: name, write, record, and only then prune."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.directory import names
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.recovery import RESCUED
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.directory.series import Kind
from lightning_ckpt_hooks.filesystems import subfolders
from lightning_ckpt_hooks.filesystems.base import Fill, SizedFill, Store, stem_and_suffix
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.held_open import HeldOpen
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.casting import cast
from lightning_ckpt_hooks.formats.examine import claim_of, description
from lightning_ckpt_hooks.formats.left_out import note_in
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.formats.serialize import serialize, tensors_in
from lightning_ckpt_hooks.policy.naming import free_name

_NOTED_OBSOLETE = 64


@dataclass(frozen=True)
class NewFile:
    """A file that a saver wants. A save has at most one for each folder and owner."""

    folder: Folder
    entry: FileMetadata
    """Its `name` is the preferred one, which is used if it is free."""
    keep: Keep
    last: LastName | None = None
    """If given, `last.ckpt` becomes this file."""
    without_frozen: bool = False


@dataclass(frozen=True)
class NamedFile:
    folder: Folder
    entry: FileMetadata
    obsolete: list[FileMetadata]
    last: LastName | None
    without_frozen: bool

    def note(self) -> dict[str, Any]:
        """What `recovery` needs to finish this file's commit."""
        return {
            "folder": self.folder.number,
            "name": self.entry.name,
            "claim": claim_of(self.entry),
            "obsolete": [each.order for each in self.obsolete[:_NOTED_OBSOLETE]],
            **({"slim": True} if self.without_frozen else {}),
        }


@dataclass(frozen=True)
class Output:
    """Content that is written once, whatever the number of its names."""

    content: Any
    """None if a strategy or plugin has written it already."""
    files: list[NewFile]
    diverged: str | None = None
    """The name of a tensor in it that is not finite."""
    write_parts: Callable[[Store], shards.Checksums] | None = None
    """Makes the ranks write their shards into a folder. `content` is then that folder's head."""
    dtype: str | None = None
    """What an export is cast to as it is written."""
    save_pretrained: Callable[[Any, Store], shards.Checksums] | None = None
    """Writes an export's `content` into a folder."""


class Commit:
    """Writes the files of one save. A failure of one file does not stop the others."""

    def __init__(self, remove: Callable[[str], None] | None = None) -> None:
        """`remove` deletes what a strategy or plugin has written."""
        self._remove = remove
        self._named: dict[tuple[Folder, str | None], NamedFile | None] = {}
        self.committed: list[NamedFile] = []
        self._has_lost_a_score = False
        self.diverged: str | None = None
        self.errors: list[Exception] = []
        self.warnings: list[str] = []

    @pulse.writing()
    def run(self, outputs: list[Output]) -> None:
        # Resumable files last: a relaunch resumes from one, and could not recreate the others from it.
        writes = sorted(self._writes_for(outputs), key=lambda write: write[1][0].entry.resumable)
        earlier = len(self.committed)
        for output, files in writes:
            if self._has_lost_a_score and files[0].entry.resumable:
                break  # A resume from it would pass the step that has earned the score.
            # A file without frozen weights cannot stand in for a whole one.
            others = (own for other, own in writes if note_in(other.content) or not note_in(output.content))
            resumable = [file for own in others for file in own if file.entry.resumable]
            self._write(output, files, resumable if files[0].entry.resumable else files)
        for file in self.committed[earlier:]:
            self.prune(file.folder, file.obsolete, delegated=file.entry.delegated)
        for folder in dict.fromkeys(file.folder for file in self.committed[earlier:]):
            folder.end_commit()

    def name(self, new: NewFile, diverged: str | None) -> NamedFile | None:
        """The one place where a file gets its name. None for a ranked file that has diverged, which is not written.

        Only the storage knows whether a name is free, so this belongs on the thread that may wait for it.
        """
        key = new.folder, new.entry.owner
        if key not in self._named:
            self.diverged = self.diverged or diverged
            self._named[key] = None if diverged and new.entry.monitor else self._name(new, diverged)
        return self._named[key]

    def prune(self, folder: Folder, entries: Iterable[FileMetadata], *, delegated: bool = False) -> None:
        for entry in entries:
            try:
                folder.retrying(partial(folder.prune, entry, self._remove if delegated else None))
            except HeldOpen:
                folder.prune_later(entry)
            except Exception as error:
                self.warnings.append(
                    f"Could not delete {folder.store.path(entry.name)}: {error}. The next run tries again."
                )

    def _name(self, new: NewFile, diverged: str | None) -> NamedFile:
        folder, entry = new.folder, replace(new.entry, diverged=diverged)
        folder.hold()
        going = [each for file in self._named.values() if file for each in file.obsolete]
        obsolete = [each for each in folder.surplus(new.keep, Kind.of(entry), entry, going) if each is not entry]
        # A plugin may not replace a file atomically.
        replaceable = set() if entry.delegated else {each.name for each in obsolete}
        taken = {each.entry.name for each in self._named.values() if each and each.folder is folder}

        def is_free(name: str) -> bool:
            is_reserved = name in taken or folder.is_reserved(replace(entry, name=name))
            return not is_reserved and folder.is_free(name, replaceable)

        entry = replace(entry, name=folder.retrying(partial(free_name, *stem_and_suffix(entry.name), is_free)))
        return NamedFile(folder, entry, obsolete, None if diverged else new.last, new.without_frozen)

    def _writes_for(self, outputs: list[Output]) -> Iterator[tuple[Output, list[NamedFile]]]:
        """A footer has one claim for each name, so two savers' files of one name need a write each."""
        for output in outputs:
            shared: list[NamedFile] = []
            for new in output.files:
                file = None
                with self._trying(output, NamedFile(new.folder, new.entry, [], None, new.without_frozen)):
                    file = self.name(new, output.diverged)
                if file and any(each.entry.name == file.entry.name and each.entry != file.entry for each in shared):
                    yield output, [file]
                elif file:
                    shared.append(file)
            if shared:
                yield output, shared

    def _write(self, output: Output, files: list[NamedFile], noted: list[NamedFile]) -> None:
        own = {**description([each.entry for each in files]), "save": [each.note() for each in noted]}
        first: NamedFile | None = None
        for file in files:
            folder, name = file.folder, file.entry.name
            with self._trying(output, file):
                try:
                    if output.content is not None and first:
                        source = first.folder.store, first.entry.name
                        folder.retrying(partial(names.duplicate, folder.store, name, *source))
                    else:
                        self._put(output, folder, name, own)
                except HeldOpen:
                    self._write_beside(output, file, noted)
                    continue
                entry = folder.retrying(partial(folder.record, file.entry))
                first = first or file
                if file.last:
                    file.last.follow(entry)
                self.committed.append(replace(file, entry=entry))

    def _write_beside(self, output: Output, file: NamedFile, noted: list[NamedFile]) -> None:
        """The file that was to be replaced is held open, so this one takes a free name."""
        folder = file.folder
        if folder.store.stat(file.entry.name) is None:
            raise HeldOpen(errno.EACCES, "A new file there cannot be renamed")
        name = free_name(*stem_and_suffix(file.entry.name), partial(folder.is_free, replaceable=()))
        beside = replace(file, entry=replace(file.entry, name=name))
        self._write(output, [beside], [beside if each is file else each for each in noted])

    def _put(self, output: Output, folder: Folder, name: str, own: dict[str, Any]) -> None:
        if output.write_parts or output.save_pretrained:
            folder.retrying(partial(subfolders.put, folder.store, name, partial(_fill_folder, output, own)))
        elif output.content is not None:
            content = cast(output.content, output.dtype)
            folder.retrying(partial(folder.store.write, name, self._fill(folder.store, name, content, own)))

    def _rescue(self, output: Output, file: NamedFile) -> str:
        """A score cannot be earned again once a resume has passed its step. Returns a sentence for the error."""
        own = {**description([file.entry]), "save": [file.note()]}
        stem, suffix = stem_and_suffix(RESCUED + file.entry.name)
        for folder in file.folder, *file.folder.neighbours:
            folder.note_rescue(file.entry.order)
        for folder in file.folder.neighbours:
            with suppress(Exception):
                name = free_name(stem, suffix, partial(folder.is_free, replaceable=()))
                self._put(output, folder, name, own)
                return f" (it is in {folder.store.path(name)} instead, from where the next launch takes it)"
        self._has_lost_a_score = True
        return ""

    def _fill(self, store: Store, name: str, content: Any, own: dict[str, Any]) -> Fill:
        fill = partial(serialize, name=name, content=content, description=own)
        if isinstance(store, LocalStore):  # Nobody asks for the size.
            return fill
        return SizedFill(fill, sum(each.numel() * each.element_size() for each in tensors_in(content)))

    @contextmanager
    def _trying(self, output: Output, file: NamedFile) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_ranked = file.entry.monitor and output.content is not None and not output.diverged
            instead = self._rescue(output, file) if is_ranked else ""
            self.errors.append(with_context(error, f"Could not save {file.folder.path(file.entry)}{instead}"))


def _fill_folder(output: Output, own: dict[str, Any], folder: Store) -> None:
    if output.save_pretrained:
        checksums = output.save_pretrained(cast(output.content, output.dtype), folder)
        name, head = shards.EXPORT_HEAD, shards.with_checksums({}, checksums)
    else:
        assert output.write_parts is not None
        name, head = shards.HEAD, shards.with_checksums(output.content, output.write_parts(folder))
    folder.write(name, partial(serialize, name=name, content=head, description=own))
