"""Which of a process's fits on one folder this is."""

import threading
from collections.abc import Callable

Fits = dict[str, dict[int, str | None]]
"""For each folder and each fit's number, the digest of its settings if that fit has failed, or else None."""
FITS: Fits = {}
_lock = threading.Lock()


def begin(folder: str, settings: str, choose: Callable[[set[int]], int]) -> int:
    """`choose` is given the numbers that are taken. A fit that is tried again after an exception keeps its own."""
    with _lock:
        fits = FITS.setdefault(folder, {})
        number = next((each for each in fits if fits[each] == settings), None) or choose(set(fits))
        fits[number] = None
        return number


def fail(folder: str, number: int, settings: str) -> None:
    FITS[folder][number] = settings


def take_over(fits: Fits) -> Fits:
    """Under `ddp_spawn`, a callback carries the count to the ranks and back. Returns this process's."""
    if fits is not FITS:
        FITS.update(fits)
    return FITS
