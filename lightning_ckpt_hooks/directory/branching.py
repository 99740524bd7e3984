"""Where a launch stands in its run's tree: whether it goes on with a line, or the user has made it a new branch."""

from collections.abc import Sequence

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.lineage import is_ahead, progress
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata, Line


def latest_line(folders: Sequence[Folder]) -> Line:
    """For a launch that belongs to a run and has loaded none of its files."""
    lines = (each.line or () for folder in folders for each in folder.own_files())
    return max(lines, key=lambda line: progress(line, 0), default=())


def passed_by(
    folders: Sequence[Folder], line: Line, step: int, source: str, *, is_named: bool, interrupted: bool
) -> list[FileMetadata]:
    """The files that a launch at this point knowingly leaves behind. If there are any, it is a branch of the user's.

    A fault leaves files that cannot be resumed beyond the point to resume from, so those count only where the user
    has named a file of a finished run. And it leaves `last.ckpt` behind, so to name that file is no wish to go back.
    """
    any_kind = is_named and not interrupted
    if is_named and source.endswith(LAST):
        store, name = split(source)
        if any(
            name == LAST and store.identity == each.store.identity and each.is_as_recorded(LAST) for each in folders
        ):
            return []
    return [
        entry
        for folder in folders
        for entry in folder.entries.values()
        if is_ahead(entry, line, step) and (entry.resumable or any_kind or (entry.run != folder.run and not source))
    ]
