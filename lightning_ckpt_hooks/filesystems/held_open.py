"""On Windows, a file that anyone has open can be neither replaced nor removed."""

import time
from collections.abc import Callable

PAUSES = 0.01, 0.05, 0.2, 0.5
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32


class HeldOpen(PermissionError):
    pass


def when_closed(change: Callable[..., None], *paths: str) -> None:
    """Outwait a brief reader, such as a virus scanner. A longer one gives `HeldOpen`."""
    for pause in *PAUSES, None:
        try:
            return change(*paths)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in (_ACCESS_DENIED, _SHARING_VIOLATION):
                raise
            if pause is None:
                raise HeldOpen(error.errno, f"{paths[-1]} is open in some program, or read-only") from error
            time.sleep(pause)
