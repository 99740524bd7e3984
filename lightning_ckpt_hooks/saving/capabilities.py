"""What the driver asks of the two capabilities that build on it. All ranks call these methods together."""

from typing import Protocol

from lightning_ckpt_hooks.saving.requests import SavePoint


class Control(Protocol):
    """See `control/control.py`."""

    def add_requests(self, point: SavePoint) -> SavePoint:
        """The point, with any `ckpt-hooks save` or `stop` that the ranks have agreed on."""

    def answer(self, point: SavePoint) -> None:
        """Answer any pending request. The point's files are being written, or already existed."""

    def close(self) -> None:
        """Nothing is being written any more, and the folders are still this run's. This is no collective."""


class Preemption(Protocol):
    """See `preemption/preemption.py`."""

    def add_stop(self, point: SavePoint) -> SavePoint:
        """The point, with any signal or time limit that the ranks have agreed on."""

    def exit_if_stopped(self, point: SavePoint) -> None: ...
