"""Show the run to `ckpt-hooks status`, and carry out `ckpt-hooks save` and `stop`."""

import itertools
import uuid
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.control import status_file
from lightning_ckpt_hooks.control.poller import Poller
from lightning_ckpt_hooks.preemption.preemption import Preemption
from lightning_ckpt_hooks.run.flags import BatchFlags, Request
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import Checkpointer
from lightning_ckpt_hooks.saving.requests import SavePoint
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.writing import SavedFile, SaveReport

_RECENT_SAVES = 5


class Control:
    """Orders are numbered. Rank 0's attendants take them, and the batch flags bring them to all ranks."""

    def __init__(self, run: Run) -> None:
        self._run, self._checkpointer = run, run.use(Checkpointer)
        self._requests: dict[Saver, Request] = {}
        self._attendants: list[Poller] = []
        self._notice = status_file.Status(uuid.uuid4().hex)
        self._numbers = itertools.count(1)
        self._waiting = dict.fromkeys(status_file.ORDERS, 0)
        self._agreed = dict.fromkeys(status_file.ORDERS, 0)
        self._due = 0
        """The number that the next save point answers."""
        self._answer: dict[str, Any] = {}
        self._checkpointer.flight.on_report.append(self._note_save)
        self._checkpointer.before_unlocking.append(self._close)
        run.on(Event.RESTORED, self._open, Order.EXIT)

    def serve(self, saver: Saver, request: Request) -> None:
        """Let orders make this saver save."""
        if not self._requests:
            self._notice.obeys = True
            for word in status_file.ORDERS:
                self._run.use(BatchFlags).add(partial(self._unheard, word), partial(self._agree, word), first=True)
            self._run.on(Event.SAVE_POINT, self._after_save_point, Order.SAVE)
        self._requests[saver] = request

    def _open(self) -> None:
        folders = self._checkpointer.folders
        if self._run.is_global_zero and not folders.read_only:
            self._notice.saved_step = self._run.trainer.global_step
            urls = dict.fromkeys(own.store.url for saver, own in folders.of.items() if saver.options.model_checkpoint)
            self._attendants = [Poller(url, self._current, self._count, self._waiting.__setitem__) for url in urls]

    def _current(self) -> status_file.Status:
        trainer, lags = self._run.trainer, self._checkpointer.folders.mirrors.lags()
        return replace(
            self._notice, epoch=trainer.current_epoch, step=trainer.global_step, mirrors=lags, **self._answer
        )

    def _count(self) -> int:
        self._notice.taken = number = next(self._numbers)
        return number

    def _unheard(self, word: str) -> int:
        number = self._waiting[word]
        return number if number > self._agreed[word] else 0

    def _agree(self, word: str, number: int) -> None:
        self._agreed[word], self._due = number, max(self._due, number)
        for request in self._requests.values():
            request.granted = True
        if word == "stop":
            self._run.use(Preemption).stop_on_order()

    def _after_save_point(self, at: SavePoint) -> None:
        if not (self._due and at.stepped and self._run.is_global_zero):
            return
        number, self._due = self._due, 0
        pending, folders = self._checkpointer.flight.pending, self._checkpointer.folders.of
        newest = {saver: folders[saver].owned(saver.owner).newest for saver in self._requests}
        planned = {saver: SavedFile.of(folders[saver], entry) for saver, entry in newest.items() if entry}
        if pending:
            pending.committed.add_done_callback(partial(self._answer_with, number, planned))
        else:
            self._answer_with(number, planned, None)

    def _answer_with(
        self, number: int, planned: dict[Saver, SavedFile], committed: "Future[SaveReport] | None"
    ) -> None:
        """A commit may give a file another name than was planned."""
        error = committed and committed.exception()
        written = committed.result().files if committed and not error else []
        files = (planned | {saver: file for saver, file in written if saver in self._requests}).values()
        self._answer = {
            "answered": number,
            "paths": [each.path for each in files],
            "resumable": any(each.resumable for each in files),
            "error": str(error) if error else None,
        }
        self._post_soon()

    def _note_save(self, report: SaveReport) -> None:
        cost = {"stall_seconds": report.stall.seconds, "commit_seconds": report.seconds}
        saves = [{**file._asdict(), **cost} for _, file in report.files]
        if any(file.resumable for _, file in report.files):
            self._notice.saved_step = report.files[0][1].step
        self._notice.saves = [*self._notice.saves, *saves][-_RECENT_SAVES:]
        self._post_soon()

    def _post_soon(self) -> None:
        for each in self._attendants:
            each.post_soon()

    def _close(self) -> None:
        self._notice.running = False
        for each in self._attendants:
            each.close()
