"""How the files of a run stand to one another: which descends from which, and which has come furthest.

A launch goes on from one file, so a run is a tree. A branch that a fault has made needs no name, since its files and
those of its siblings compete by step. Only a branch that the user has made is stored, in each file's `line`.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter

from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata, Line

_MOST_BRANCHES = 100
"""A footer has little room. A longer line starts anew, and so leaves all earlier files to the user."""


def is_on(line: Line | None, entry: FileMetadata) -> bool:
    """False for a file that a branch of the user's has left behind."""
    line, own = line or (), entry.line or ()
    return line[: len(own)] == own and (len(line) == len(own) or entry.step <= line[len(own)][1])


def covers(new: FileMetadata, old: FileMetadata) -> bool:
    """Whether `new` holds all the training that `old` does: it descends from it, or has come further."""
    is_usable = new.is_good and (new.resumable or not old.resumable)
    return is_usable and new.run == old.run and new.step >= old.step and is_on(new.line, old)


def progress(line: Line | None, step: int) -> tuple[int, int]:
    """The user's latest branch is ahead of all others, whatever their steps."""
    return line[-1][0] if line else 0, step


def is_ahead(entry: FileMetadata, line: Line | None, step: int) -> bool:
    return (
        bool(entry.order)
        and entry.is_good
        and not entry.guest
        and progress(entry.line, entry.step) > progress(line, step)
    )


def branched(line: Line, step: int, order: int) -> Line:
    return (*line, (order, step)) if len(line) < _MOST_BRANCHES else ((order, step),)


def age(entry: FileMetadata) -> tuple[object, ...]:
    """Sorts the newest last. Of one save's names, the one that a user would expect comes last."""
    is_named, is_ours = entry.name != LAST, entry.owner is not None
    return entry.order, entry.step, entry.epoch, is_named, is_ours, entry.monitor is None, entry.name


def standing_among(entries: Iterable[FileMetadata]) -> Callable[[FileMetadata], tuple[object, ...]]:
    """A key that sorts the file to go on from last. Guests come first, and then files that were saved without us.

    The files of 0.1 and 0.2 are one line in their order, so none of them has come further than a later one.
    """
    unlined = (each for each in entries if each.order and each.line is None and not each.guest)
    reached: dict[int, int] = {}
    for each in sorted(unlined, key=attrgetter("order"), reverse=True):
        reached[each.order] = min(each.step, next(reversed(reached.values()), each.step))

    def standing(entry: FileMetadata) -> tuple[object, ...]:
        line = entry.line if entry.order else None
        return not entry.guest, bool(entry.order), progress(line, reached.get(entry.order, entry.step)), age(entry)

    return standing
