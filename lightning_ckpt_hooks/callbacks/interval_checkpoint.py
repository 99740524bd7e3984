import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from lightning_ckpt_hooks.bridge.base import CheckpointSaver, Hook, OnRequest
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.bridge.wishes import Occasion, Wish
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.schedule import Every, Moment
from lightning_ckpt_hooks.storage.folder import Folder
from lightning_ckpt_hooks.storage.metadata import LAST, FileMetadata

_DEFAULT_NAME = Template("{epoch}-{step}")
_TIME_IS_UP = 2


class IntervalCheckpoint(OnRequest, CheckpointSaver):
    """Save every so many epochs, optimizer steps or minutes, at the end, and when the job is pre-empted.

    >>> saver = IntervalCheckpoint("ckpts", every_n_train_steps=500, train_time_interval="30m", keep_last=3)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        every_n_epochs: With no trigger given, this is 1. 0 turns a trigger off.
        every_n_train_steps: Counted in optimizer steps.
        train_time_interval: A timedelta, seconds, or a text such as "1h30m" or "01:30:00".
        keep_last: How many of the newest files to keep. None keeps all.
        keep_every_n_steps: Files whose step is a multiple of this are kept as well.
        save_final: Also save the end of training, unless that step is saved.
        save_optimizer: False leaves out the optimizer state. Such a file cannot be resumed.
        filename: A template in Lightning's syntax.
        background: Write while training goes on.
        signals: On one of these, all ranks save and exit with 128 plus its number.
    """

    _kind = "interval"
    _commit_order = 2
    save_last = True

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: float | str | timedelta | None = None,
        keep_last: int | None = None,
        keep_every_n_steps: int | None = None,
        save_final: bool = True,
        save_optimizer: bool = True,
        filename: str | None = None,
        background: bool = True,
        signals: Sequence[str | int] = ("SIGTERM",),
    ) -> None:
        super().__init__(dirpath, filename, save_optimizer, background)
        if every_n_epochs is None and every_n_train_steps is None and train_time_interval is None:
            every_n_epochs = 1
        self._every = Every(
            steps=arguments.optional_count("every_n_train_steps", every_n_train_steps) or 0,
            epochs=arguments.optional_count("every_n_epochs", every_n_epochs) or 0,
        )
        self._seconds = (
            0 if train_time_interval is None else arguments.duration("train_time_interval", train_time_interval)
        )
        self._retention = Retention(
            arguments.optional_count("keep_last", keep_last, least=1),
            arguments.optional_count("keep_every_n_steps", keep_every_n_steps),
        )
        self._save_final = arguments.flag("save_final", save_final)
        self._signals = arguments.signals("signals", signals)
        self._arguments = repr(
            (self._every.steps, self._every.epochs, self._seconds, keep_last, filename, save_optimizer)
        )
        self.save_top_k = keep_last or -1
        self._ranking: CheckpointSaver | None = None

    def _reset(self) -> None:
        self._forget_files()

    def _meet(self, hooks: list[Hook]) -> None:
        self._ranking = next((each for each in hooks if isinstance(each, CheckpointSaver) and each.monitor), None)

    def _begin(self, fit: Fit) -> None:
        self._due, self._clock = False, time.monotonic()

    def _asks(self) -> int:
        time_is_up = 0 < self._seconds <= time.monotonic() - self._clock
        return max(super()._asks(), _TIME_IS_UP * time_is_up)

    def _grant(self, asked: int) -> None:
        super()._grant(asked)
        if asked == _TIME_IS_UP:
            self._clock = time.monotonic()

    def _on(self, fit: Fit, moment: Moment) -> None:
        self._due |= self._every.due(moment)
        if moment.step - moment.previous_step > self._retention.stride:
            self._retention = replace(self._retention, stride=moment.step - moment.previous_step)

    def _is_due(self, at: Occasion) -> bool:
        asked = self._granted or at.signal in self._signals
        return self._due or (asked and at.stepped) or (at.final and self._save_final)

    def _wishes(self, folder: Folder, at: Occasion) -> list[Wish]:
        owned = folder.owned(self._owner)
        newest = owned.newest
        if not self._due and newest and newest.step == at.step and folder.exists(newest):
            return []
        redone = owned.at(at.epoch, at.step)  # After a resume from an older file.
        expired = self._retention.expired(owned.without(redone), folder.exists, pruned=owned.extended)
        stem = (self._template or _DEFAULT_NAME).render(at.epoch, at.step, at.values)
        return [
            Wish(self._owner, stem, obsolete=redone + expired, with_optimizer=not self.save_weights_only, is_last=True)
        ]

    def _served(self, at: Occasion) -> None:
        self._due, self._granted = False, self._granted and not at.stepped

    def _inspect(self, folder: Folder) -> FileMetadata | None:
        return folder.owned(self._owner).newest

    def _view(self, folder: Folder) -> dict[str, Any]:
        newest = folder.owned(self._owner).newest
        path = folder.store.path(newest.name) if newest else ""
        last = folder.store.path(LAST) if newest else ""
        return {"_best_path": path, "last_model_path": last, "_scores": {path: None} if newest else {}}

    @property
    def best_model_path(self) -> str:
        """That of the Trainer's BestCheckpoint, since `trainer.checkpoint_callback` may be this one.

        Without one it is the newest file, as for a `ModelCheckpoint` without a monitor.
        """
        return self._ranking.best_model_path if self._ranking else super().best_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_path = path

    @property
    def best_model_score(self) -> Any:
        return self._ranking.best_model_score if self._ranking else None
