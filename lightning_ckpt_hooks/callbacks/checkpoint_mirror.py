import os
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.mirror.mirrors import MirrorOptions, Mirrors
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import SaveDriver


class CheckpointMirror(RunCallback):
    """Copy the savers' folder to a bucket in the background, and let `"last"` and `"best"` look there too.

    >>> mirror = CheckpointMirror("s3://bucket/run-1", timeout="5m")

    Args:
        url: An fsspec URL or a folder.
        dirpath: The folder to copy. Needed only where the savers use several.
        timeout: How long to wait for the mirror at the end and on a signal. A timedelta, seconds, or such as "5m".
    """

    _moves: Mapping[str, str] = {}
    _of_a_run = _spawn_results = ("_moves",)

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        dirpath: str | os.PathLike[str] | None = None,
        timeout: float | str | timedelta = "10m",
    ) -> None:
        self._url = arguments.location("url", url)
        self._dirpath = None if dirpath is None else arguments.location("dirpath", dirpath)
        self._timeout = arguments.duration("timeout", timeout)

    def _arguments(self) -> dict[str, Any]:
        return {"url": self._url, "dirpath": self._dirpath, "timeout": self._timeout}

    def _base_in(self, trainer: Trainer) -> str:
        return self._url

    def _move(self, moves: dict[str, str]) -> None:
        self._moves = moves

    def _moved(self, place: str) -> str:
        return self._moves.get(place, place)

    def _attach(self, run: Run) -> None:
        dirpath = self._dirpath and self._moved(self._dirpath)
        run.use(Mirrors).add(MirrorOptions(self._moved(self._url), dirpath, self._timeout))
        if run.writes:
            run.on(Event.ATTACHED, partial(_require_saver, run))


def _require_saver(run: Run) -> None:
    if run.find(SaveDriver) is None:
        raise ValueError(
            "CheckpointMirror has nothing to copy. Add an IntervalCheckpoint, a BestCheckpoint or a SubmoduleSaver."
        )
