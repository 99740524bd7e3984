"""Commit the files of one save: write, record, and only then prune."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_ckpt_hooks.storage.folder import Folder, with_context
from lightning_ckpt_hooks.storage.formats.examine import description
from lightning_ckpt_hooks.storage.formats.serialize import serialize
from lightning_ckpt_hooks.storage.metadata import FileMetadata


@dataclass
class Target:
    """One name for a file, and the files that it makes obsolete."""

    folder: Folder
    entry: FileMetadata
    obsolete: list[FileMetadata] = field(default_factory=list)
    spare_last_names: Iterable[str] | None = None
    """If given, `last.ckpt` becomes this file."""

    @property
    def path(self) -> str:
        return self.folder.store.path(self.entry.name)


@dataclass
class Output:
    """Content that is written once, whatever the number of its names."""

    content: Any
    targets: list[Target]

    def has_room_for(self, entry: FileMetadata) -> bool:
        """A footer has one claim for each name, so two savers' files of one name need a write each."""
        return all(each.entry.name != entry.name or each.entry == entry for each in self.targets)


def commit(outputs: list[Output], remove: Callable[[str], None] | None = None) -> list[str]:
    """Returns warnings. Content that is None has been written by a strategy or plugin already."""
    for output in outputs:
        first = output.targets[0]
        for target in output.targets:
            store, name = target.folder.store, target.entry.name
            try:
                if output.content is not None and target is first:
                    own = description([each.entry for each in output.targets])
                    store.write(name, partial(serialize, name=name, content=output.content, description=own))
                elif output.content is not None:
                    store.duplicate(name, first.folder.store, first.entry.name)
                target.folder.record(target.entry)
                if target.spare_last_names is not None:
                    target.folder.point_last(target.entry, target.spare_last_names)
            except Exception as error:
                raise with_context(error, f"Could not save {target.path}") from error
    warnings = []
    for target in (target for output in outputs for target in output.targets):
        for entry in target.obsolete:
            try:
                target.folder.prune(entry, remove if target.entry.delegated else None)
            except Exception as error:
                warnings.append(f"Could not delete {target.folder.store.path(entry.name)}: {error}")
    return warnings
