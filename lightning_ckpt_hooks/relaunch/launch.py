"""The start of a `fit`, before Lightning sets up the loggers: which folder, and which earlier launch."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge import loggers
from lightning_ckpt_hooks.bridge.ckpt_path import LoadRequest
from lightning_ckpt_hooks.bridge.patches import Patches, Transient
from lightning_ckpt_hooks.bridge.signals import exit_exception
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.filesystems.locate import is_local, store_at
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.relaunch import fits
from lightning_ckpt_hooks.relaunch.attempts import earlier_attempt, folder_of_fit, next_number, number_of_fit
from lightning_ckpt_hooks.relaunch.dates import undated
from lightning_ckpt_hooks.relaunch.earlier import Earlier, look_back
from lightning_ckpt_hooks.relaunch.hyperparameters import text_of
from lightning_ckpt_hooks.relaunch.identity import Identity
from lightning_ckpt_hooks.relaunch.job import Job
from lightning_ckpt_hooks.relaunch.logger_runs import IN_FOLDERS, failure, go_on, identity_of, paired, place


class Place(Protocol):
    """A callback that has a folder or a mirror."""

    def _base_in(self, trainer: Trainer) -> str:
        """Where its arguments put it."""

    def _move(self, moves: dict[str, str]) -> None:
        """Use these places for those that the arguments give, until the next `fit`."""


def refusal(source: str, changes: list[str]) -> ValueError:
    return ValueError(
        f"{source} was saved with other settings: {'; '.join(changes)}. For a new run, give the savers another "
        '`dirpath`. To go on with the new settings, pass `on_change="apply"` to IntervalCheckpoint. To go on as '
        'stock Lightning does, with the optimizers\' old settings, pass `on_change="ignore"`.'
    )


class Launch(Transient):
    """All ranks make it, and call its methods, together."""

    def __init__(self, trainer: Trainer, request: LoadRequest, ranks: Ranks, on_change: str | None) -> None:
        """`on_change` is None for a Trainer with no `IntervalCheckpoint`, which only warns."""
        self._trainer, self._request, self._ranks, self.on_change = trainer, request, ranks, on_change
        self.job, self.identity = Job.of_this_launch(ranks), Identity.of(trainer)
        self._settings = str(text_of([self.identity.module, self.identity.hyperparameters]))
        self._folder, self.number = "", 0
        self._earlier, self._patches = Earlier(), Patches()
        self.goes_on_with: str | None = None
        """The run whose loggers' runs this launch goes on with."""
        self.reopened: set[int] = set()
        """The indices of the loggers that add to what an earlier launch has written."""
        self.is_copy = False
        """The folder is a copy of one that is still there, and whose curves those are."""
        self._config_savers: list[tuple[Any, bool]] = []

    @property
    def notes(self) -> dict[str, Any]:
        """Those of the earlier launch. Rank 0 alone has them."""
        return self._earlier.notes

    def own_notes(self) -> dict[str, Any]:
        return {"job": self.job.to_stored(), "fit": self.number, "began": time.time(), **self.identity._asdict()}

    def restarts(self, job: Job) -> bool:
        """Whether the scheduler has restarted that job, or the one that has last gone on with this run."""
        return self.job.restarts(job) or self.job.restarts(Job.from_stored(self.notes.get("job")))

    def choose_places(self, places: Sequence[Place], *, auto_resume: bool) -> None:
        """The first of `places` is a saver of checkpoints."""
        bases, request = [each._base_in(self._trainer) for each in places], self._request
        self._folder = undated(bases[0])
        if auto_resume and request.implied and not request.path:
            request.mean_last()
        self.number = fits.begin(self._folder, self._settings, partial(self._number_for, bases[0]))
        chosen = self._ranks.on_rank_zero(lambda: [self._place_for(each) for each in bases])
        moves = {base: to for base, to in zip(bases, chosen, strict=True) if to}
        if request.is_automatic or self._trainer.global_step == 0:
            for each in places:
                each._move(moves)

    def look_back(self, folders: list[str], mirrors: list[str]) -> None:
        """Raises where this launch is not to train."""
        status, wants_more = self._ranks.on_rank_zero(lambda: self._look_back(folders, mirrors))
        if status is not None:
            raise exit_exception(self._trainer, status)
        if not wants_more:
            return
        self._config_savers = [(each, each.overwrite) for each in loggers.config_savers(self._trainer)]
        for each, _ in self._config_savers:
            each.already_saved = True  # Until the settings have been checked.
        if any(loggers.kind_of(each) in IN_FOLDERS for each in self._trainer.loggers) and self._ranks.size > 1:
            own = self._trainer.loggers
            for number, identity in self._ranks.broadcast(self._reopened_folders()).items():
                place(own[number], identity)

    def save_configs(self) -> None:
        """LightningCLI refuses to replace the config that the earlier launch has saved."""
        savers, self._config_savers = self._config_savers, []
        for each, overwrite in savers:
            each.already_saved, each.overwrite = False, True
            each.setup(self._trainer, self._trainer.lightning_module, "fit")
            each.overwrite = overwrite

    def close(self, *, failed: bool) -> None:
        self._patches.undo()
        if failed and self.number:
            fits.fail(self._folder, self.number, self._settings)

    def _is_own(self, notes: dict[str, Any]) -> bool:
        return self.identity.is_in(notes, self._trainer)

    def _number_for(self, base: str, taken: set[int]) -> int:
        if not self._request.is_automatic:
            return next_number(taken)
        return self._ranks.on_rank_zero(lambda: number_of_fit(base, taken, self.job, self._is_own))

    def _place_for(self, base: str) -> str | None:
        own = folder_of_fit(base, self.number) if self._request.is_automatic else base
        if self._request.alias == "last" and self.job.is_restart:
            with suppress(OSError):  # The folder's own faults are for the resume to report.
                own = earlier_attempt(own, self.job, self.number, self._is_own) or own
        return None if own == base else own

    def _look_back(self, folders: list[str], mirrors: list[str]) -> tuple[int | None, bool]:
        """Returns a status to exit with, and whether this launch goes on with an earlier one."""
        request, has_trained = self._request, self._trainer.global_step > 0
        if not (request.alias == "last" or request.path or any(self.job.agents.values())):
            return None, False
        earlier = self._earlier = look_back(list(map(store_at, folders)), list(map(store_at, mirrors)))
        if self.job.torchrun_restarts(Job.from_stored(earlier.stopped.get("job"))):
            log.info(f"{earlier.stopped['stopped']['cause']}, which torchrun has taken for a failure. Exiting again.")
            return earlier.stopped["stopped"]["status"], False
        if earlier.run is None or earlier.is_live:
            return None, False
        if request.alias == "last":
            self._check_hyperparameters(earlier)
        elif not (request.path and earlier.is_named_by(request.path)):
            return None, False
        if (origin := earlier.notes.get("folder")) and is_local(origin) and os.path.isdir(origin):
            self.is_copy = origin not in [store_at(each).identity for each in folders]
        if not (self.is_copy or has_trained):
            self.goes_on_with = earlier.run
            self._reopen_loggers(earlier)
        return None, True

    def _check_hyperparameters(self, earlier: Earlier) -> None:
        """Now, so that a launch which is refused leaves the logs alone."""
        if self.on_change != "error" or not earlier.file or self._is_own(earlier.notes):
            return
        if (stored := earlier.state("settings")) and not self.restarts(Job.from_stored(stored["job"])):
            changes = self.identity.changes_since(stored["asked"]["hyperparameters"], self._trainer)
            # Data may be drawn anew in each launch, so it stops only a fit that would return another's result at once.
            if self._request.is_automatic and "ended" in earlier.notes and earlier.notes["data"] != self.identity.data:
                changes.append("the training data")
            if changes:
                raise refusal(earlier.file[0].path(earlier.file[1].name), changes)

    def _reopen_loggers(self, earlier: Earlier) -> None:
        own = self._trainer.loggers
        stored = earlier.notes.get("loggers") if earlier.notes or not own else earlier.state("loggers")
        for number, (logger, pair) in enumerate(zip(own, paired(own, stored or []), strict=True)):
            try:
                obstacle = go_on(logger, pair, str(earlier.run), self._patches)
                if loggers.kind_of(logger) in IN_FOLDERS and not obstacle and loggers.given_id(logger) is not None:
                    self.reopened.add(number)
                if number in self.reopened and loggers.kind_of(logger) == "tensorboard" and earlier.file:
                    loggers.skip_hp_metric(logger)
            except Exception as error:
                obstacle = failure(error)
            if obstacle:
                name, was = type(logger).__name__, f" {pair['id']!r}" if pair else ""
                warn(f"{name} starts a new run, and does not go on with its earlier one{was}. {obstacle}")

    def _reopened_folders(self) -> dict[int, dict[str, Any]]:
        return {number: identity_of(self._trainer.loggers[number]) for number in self.reopened}
