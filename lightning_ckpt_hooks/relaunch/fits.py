"""Which of a process's fits on one folder this is. A relaunch makes the same fits in the same order."""

import threading

Fits = dict[str, list[str | None]]
"""For each folder, the digest of each fit's settings if that fit has failed, or else None."""
FITS: Fits = {}
_lock = threading.Lock()


def begin(folder: str, settings: str) -> int:
    """The fit's number, from 1. A fit that is tried again after an exception keeps its number."""
    with _lock:
        fits = FITS.setdefault(folder, [])
        if settings not in fits:
            fits.append(settings)
        fits[number := fits.index(settings)] = None
        return number + 1


def fail(folder: str, number: int, settings: str) -> None:
    FITS[folder][number - 1] = settings


def take_over(fits: Fits) -> Fits:
    """Under `ddp_spawn`, a callback carries the count to the ranks and back. Returns this process's."""
    if fits is not FITS:
        FITS.update(fits)
    return FITS
