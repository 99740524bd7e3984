"""Find the folder of a job's earlier attempt, where each launch is given one with a new date."""

import posixpath
from contextlib import suppress

import fsspec

from lightning_ckpt_hooks.directory import manifest
from lightning_ckpt_hooks.filesystems.locate import is_local, store_at
from lightning_ckpt_hooks.relaunch.dates import any_date, undated
from lightning_ckpt_hooks.relaunch.job import Job


def earlier_attempt(url: str, job: Job, fit: int) -> str | None:
    """The latest folder in which the same command of the same job has made the same fit."""
    if undated(url) == url:
        return None
    fs, root = fsspec.core.url_to_fs(url)
    found = []
    for folder in map(posixpath.dirname, fs.glob(f"{any_date(root)}/{manifest.NAME}")):
        if undated(folder) != undated(root):
            continue
        other = folder if is_local(url) else url.rstrip("/").removesuffix(root) + folder
        with suppress(OSError):  # It may be someone else's.
            for notes in manifest.read(store_at(other)).launches.values():
                earlier = Job.from_stored(notes.get("job"))
                if job.restarts(earlier) and (job.command, fit) == (earlier.command, notes.get("fit")):
                    found.append((earlier.requeues, sum(earlier.agents.values()), other))
    return max(found)[-1] if found else None
