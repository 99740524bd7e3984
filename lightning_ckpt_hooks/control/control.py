"""Show the run to `ckpt-hooks status`, and carry out `ckpt-hooks save` and `stop`."""

import itertools
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.control.poller import Poller
from lightning_ckpt_hooks.control.status_file import COMMANDS, Status
from lightning_ckpt_hooks.distributed.flags import Flag
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.preemption.preemption import Preemption
from lightning_ckpt_hooks.run.flags import BatchFlags
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import SaveDriver
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.report import SavedFile, SaveReport
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver

_RECENT_SAVES = 5


class Control:
    """Requests are numbered. Rank 0's pollers find them, and the batch flags bring them to all ranks."""

    def __init__(self, run: Run) -> None:
        self._run, self._folders, self._pending = run, run.use(Folders), run.use(PendingSave)
        self._savers: list[Saver] = []
        """The savers that carry out `save` and `stop`."""
        self._pollers: list[Poller] = []
        self._status = Status(uuid.uuid4().hex)
        self._numbers, self._taken = itertools.count(1), 0
        self._found = dict.fromkeys(COMMANDS, 0)
        self._agreed = dict.fromkeys(COMMANDS, 0)
        self._flags: dict[str, Flag] = {}
        self._due = 0
        """The request that the next save point answers."""
        self._answer: dict[str, Any] = {}
        run.use(SaveDriver).add_control(self)
        self._pending.on_report(self._note_save)
        run.on(Event.RESTORED, self._open, Order.EXIT)

    def serve(self, saver: Saver) -> None:
        """This saver saves at a point that is `requested`."""
        if not self._savers:
            self._flags = {word: self._run.use(BatchFlags).flag(partial(self._new_request, word)) for word in COMMANDS}
        self._savers.append(saver)

    def add_requests(self, point: SavePoint) -> SavePoint:
        for word, flag in self._flags.items():
            if (number := flag.take()) > self._agreed[word]:
                self._agreed[word], self._due = number, max(self._due, number)
                if word == "stop":
                    self._run.use(Preemption).stop_on_request()
        return replace(point, requested=True) if self._due else point

    def answer(self, point: SavePoint) -> None:
        if self._due and point.stepped:
            number, self._due = self._due, 0
            if self._run.is_global_zero:
                self._pending.when_done(partial(self._answer_with, number))

    def close(self) -> None:
        self._status = replace(self._status, running=False)
        for each in self._pollers:
            each.close()

    def _open(self) -> None:
        if self._run.is_global_zero and not self._folders.read_only:
            self._status = replace(self._status, obeys=bool(self._savers), saved_step=self._run.trainer.global_step)
            urls = (store.url for store in self._folders.checkpoint_stores)
            self._pollers = [Poller(url, self._current, self._count, self._found.__setitem__) for url in urls]

    def _current(self) -> Status:
        trainer, lags = self._run.trainer, self._run.use(Mirrors).lags()
        progress: dict[str, Any] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        return replace(self._status, **progress, mirrors=lags, taken=self._taken, **self._answer)

    def _count(self) -> int:
        self._taken = number = next(self._numbers)
        return number

    def _new_request(self, word: str) -> int:
        number = self._found[word]
        return number if number > self._agreed[word] else 0

    def _answer_with(self, number: int, report: SaveReport | None) -> None:
        """Answer a request with the files just written, or else with those that the step already had."""
        files = dict(report.files) if report else {}
        for saver, folder in self._folders.of.items():
            if saver not in files and (saved := folder.series(saver.owner).up_to(self._run.trainer.global_step)):
                files[saver] = SavedFile.of(folder, saved[-1])
        own = [files[saver] for saver in self._savers if saver in files]
        self._answer = {
            "answered": number,
            "paths": [each.path for each in own],
            "resumable": any(each.resumable for each in own),
            "error": str(report.error) if report and report.error else None,
        }
        self._post_soon()

    def _note_save(self, report: SaveReport) -> None:
        cost = {"stall_seconds": report.cost.stall_seconds, "commit_seconds": report.cost.commit_seconds}
        saves = [*self._status.saves, *({**file._asdict(), **cost} for _, file in report.files)]
        saved_step = report.step if any(file.resumable for _, file in report.files) else self._status.saved_step
        self._status = replace(self._status, saves=saves[-_RECENT_SAVES:], saved_step=saved_step)
        self._post_soon()

    def _post_soon(self) -> None:
        for each in self._pollers:
            each.post_soon()
