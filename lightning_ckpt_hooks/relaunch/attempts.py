"""Find a fit's earlier attempt: among the fits on one folder, and where each launch gets a newly dated folder."""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import fsspec

from lightning_ckpt_hooks.directory import manifest
from lightning_ckpt_hooks.filesystems.locate import is_local, store_at
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.relaunch.dates import any_date, is_alike, undated
from lightning_ckpt_hooks.relaunch.earlier import latest_of
from lightning_ckpt_hooks.relaunch.job import Job

Notes = dict[str, Any]


def folder_of_fit(base: str, number: int) -> str:
    return base if number == 1 else f"{base.rstrip('/')}/fit-{number}"


def next_number(taken: set[int]) -> int:
    return next(each for each in count(1) if each not in taken)


def number_of_fit(base: str, taken: set[int], job: Job, is_own: Callable[[Notes], bool]) -> int:
    """That of its earlier attempt, or else the next in order, where `on_change` then decides.

    A scheduler's restart is never refused. It would go on from another trial's fit, so it gets a new number.
    """
    others: dict[int, Notes] = {}
    while notes := _latest_notes(folder_of_fit(base, number := next_number(taken | others.keys()))):
        if is_own(notes):
            return number
        others[number] = notes
    first = max(taken, default=0) + 1
    is_the_only_one = not taken and len(others) == 1 and "ended" not in others[first]
    if first not in others or is_the_only_one or not job.restarts(Job.from_stored(others[first].get("job"))):
        return first
    warn(f"No fit in {base} had these hyperparameters and this data, so this one starts afresh, as number {number}.")
    return number


def earlier_attempt(url: str, job: Job, fit: int, is_own: Callable[[Notes], bool]) -> str | None:
    """The folder in which the same command of the same job has made the same fit, if exactly one can be meant."""
    if undated(url) == url or _latest_notes(url):
        return None
    fs, root = fsspec.core.url_to_fs(url)
    found: dict[tuple[int, ...], list[str]] = {}
    for folder in map(posixpath.dirname, fs.glob(f"{any_date(root)}/{manifest.NAME}")):
        other = folder if is_local(url) else url.rstrip("/").removesuffix(root) + folder
        notes = _latest_notes(other) if is_alike(folder, root) else {}
        earlier = Job.from_stored(notes.get("job"))
        is_same_fit = job.restarts(earlier) and (job.command, fit) == (earlier.command, notes.get("fit"))
        # Settings may be drawn anew in each launch. But a finished fit with others is a fold that came before this one.
        if is_same_fit and (is_own(notes) or "ended" not in notes):
            found.setdefault((is_own(notes), earlier.requeues, sum(earlier.agents.values())), []).append(other)
    likeliest = found[max(found)] if found else []
    return likeliest[0] if len(likeliest) == 1 else None


def _latest_notes(url: str) -> Notes:
    with suppress(OSError, RuntimeError):  # It may be someone else's. Faults of ours are the resume's to report.
        return latest_of(manifest.read(store_at(url)).launches.values())
    return {}
