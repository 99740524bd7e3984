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
    folders: Sequence[Folder], mirrors: Sequence[Folder], line: Line, step: int, named: str, *, any_kind: bool
) -> list[FileMetadata]:
    """The files that a launch at this point knowingly leaves behind. If there are any, it is a branch of the user's.

    `named` is the file that the user has named, if any. A fault leaves files that cannot be resumed beyond the point
    to resume from, so those count only with `any_kind`, or beside a fresh start.
    """

    def ahead_in(places: Sequence[Folder]) -> list[FileMetadata]:
        own = ((each.run, entry) for each in places for entry in each.entries.values() if is_ahead(entry, line, step))
        return [entry for run, entry in own if entry.resumable or any_kind or (entry.run != run and not step)]

    if named:
        store, name = split(named)
        if any(each.store.identity == store.identity and each.is_as_recorded(name) for each in (*folders, *mirrors)):
            is_local = any(each.store.identity == store.identity for each in folders)
            # A fault leaves `last.ckpt` behind the other files, and a folder behind its mirror.
            if name == LAST or (is_local and not ahead_in(folders)):
                return []
    return ahead_in([*folders, *mirrors])
