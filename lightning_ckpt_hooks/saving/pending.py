"""The one save that may be under way. Rank 0 has its write, and all ranks learn its outcome."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.distributed.mailbox import Mailbox
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving import writer
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.report import SavedFile, SaveReport
from lightning_ckpt_hooks.saving.saved_files import SharedViews, View
from lightning_ckpt_hooks.saving.writer import Write

T = TypeVar("T")


class PendingSave:
    def __init__(self, run: Run) -> None:
        self._trainer, self._ranks = run.trainer, run.ranks
        self._folders, self._divergence = run.use(Folders), run.use(Divergence)
        mailbox = Mailbox(f"ckpt-hooks/{run.state.launch_id}/views") if run.ranks.size > 1 else None
        self._views = SharedViews(mailbox, self._show)
        self._future: Future[SaveReport] | None = None
        self._cost = SaveCost()
        self._error: Exception | None = None
        self._went_wrong = False
        self._changed: dict[Folder, set[str]] = {}
        self._listeners: list[Callable[[SaveReport], None]] = []
        self.longest_write: float | None = None

    # Collectives: all ranks call these together.

    def show_folders(self, first: Callable[[], None] = lambda: None) -> None:
        """Let rank 0 do something to the folders, and then send their files to the savers of all ranks."""
        number = self._views.count_save()

        def work() -> None:
            try:
                first()
            finally:
                self._post(number)

        self.on_rank_zero(work)

    def start(self, plan: SavePlan, write: Write | None, cost: SaveCost) -> None:
        """Only rank 0 has a `write`."""
        number, self._changed = self._views.count_save(), {}  # The plan has brought them to all ranks.
        for saver, request in plan.files:
            saver.expect(request)
        if write:
            (saver, request), self._cost = plan.files[0], cost
            path = self._folders.store_of[saver].path(request.name)
            work = partial(self._write, number, plan, write, cost)
            self._future = writer.start(work, path, background=plan.in_background, cancel=write.cancel)

    def finish(self) -> None:
        """Wait for the write and its `last.ckpt`, and raise their error."""
        self.on_rank_zero(self._finish)

    def end(self, last: Callable[[], None]) -> None:
        """`finish`, and let rank 0 do a `last` thing to the folders, also after an error."""

        def work() -> None:
            try:
                self._finish()
            finally:
                last()
            self._finish()

        self.show_folders(work)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Like `Ranks.on_rank_zero`, and also updates every rank's savers with the committed files."""
        try:
            result, posted = self._ranks.on_rank_zero(lambda: (work(), self._views.latest))
        except Exception:
            self._views.show(self._ranks.broadcast(self._views.latest))
            raise
        self._views.show(posted)
        return result

    # No collectives: any one rank may call these.

    def wait(self, *, copies: bool = False) -> None:
        """Afterwards the savers' paths name files that exist. No other rank waits with this one.

        Only with `copies` is `last.ckpt` among them.
        """
        if not self._ranks.is_global_zero:
            self._views.fetch(copies=copies)
            return
        with self._cost.stalling():
            if self._future:
                self._future.exception()
            if copies:
                self._folders.copier.wait()
        self._views.show(self._views.latest)

    def went_wrong(self) -> bool:
        """Whether a save has failed, or has lost a score to divergence. All ranks must then `finish`."""
        return self._went_wrong or self._folders.copy_error is not None

    def close(self) -> None:
        """Let the write finish. Its error is only a warning, so that it does not hide the one that ends the run."""
        if not self._ranks.is_global_zero:
            self._views.fetch(wait=False)  # Rank 0 may be dead, so only a reader of the paths waits for it.
            for saver in self._folders.savers:
                if saver.files and self._views.is_behind(copies=True):
                    saver.files.catch_up_later(self._views)
            return
        self.wait(copies=True)
        self.collect()
        if self._views.latest.number < self._views.number and self._folders.of:  # Ctrl-C kept the write from starting.
            self._post(self._views.number)
        self._views.show(self._views.latest)
        self._views.close()
        error, self._error = self._error or self._folders.take_copy_error(), None
        if error:
            warn(str(error))

    # No collectives, and for rank 0 alone.

    @property
    def is_writing(self) -> bool:
        """Any thread may ask."""
        future = self._future
        return future is not None and not future.done()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def on_report(self, listener: Callable[[SaveReport], None]) -> None:
        """It hears of each save that has succeeded, on the training thread."""
        self._listeners.append(listener)

    def when_done(self, callback: Callable[[SaveReport | None], None]) -> None:
        """It is called on any thread, or at once with None if no save is pending."""
        if self._future:
            self._future.add_done_callback(lambda future: callback(future.result()))
        else:
            callback(None)

    def is_needed_after_write(self, is_needed: Callable[[], bool]) -> bool:
        """Whether something that depends on the committed files is still needed once the write has ended.

        A commit only ever makes a file less needed, so a first "no" spares the wait.
        """
        if self.is_writing and not is_needed():
            return False
        self.wait()
        return is_needed()

    def poll(self) -> None:
        if self._future and self._future.done():
            self.collect()

    def collect(self) -> None:
        """Wait for the write, and report it. An error is kept for `raise_error`."""
        self.wait()
        future, self._future = self._future, None
        try:
            if future:
                self._report(future.result())
        except Exception as error:
            self._error, self._went_wrong = self._error or error, True

    def raise_error(self) -> None:
        error, self._error = self._error or self._folders.take_copy_error(), None
        if error:
            raise error

    def _finish(self) -> None:
        self.wait(copies=True)
        self.collect()
        self._went_wrong = False
        self.raise_error()

    def _write(self, number: int, plan: SavePlan, write: Write, cost: SaveCost) -> SaveReport:
        commit, errors = write.commit, []
        try:
            write.run()
        except Exception as error:
            errors.append(error)
        finally:  # Also after Ctrl-C in the foreground.
            cost.note_commit()
            self._post(number)
            self._folders.copier.then(partial(self._note_duration, cost))
        written = {(each.folder, each.entry.owner): SavedFile.of(each.folder, each.entry) for each in commit.committed}
        planned = ((saver, (self._folders.of[saver], request.owner)) for saver, request in plan.files)
        files = [(saver, written[key]) for saver, key in planned if key in written]
        if len(files) < len(plan.files):
            self._went_wrong = True
        failure = next(iter([*errors, *commit.errors]), None)
        return SaveReport(plan.point.step, files, failure, commit.warnings, commit.diverged, cost)

    def _report(self, report: SaveReport) -> None:
        if report.error:
            raise report.error
        for message in report.warnings:
            warn(message)
        if report.diverged:
            self._divergence.warn_once(report.diverged, report.step)
        for listener in self._listeners:
            listener(report)
        report.tell_user_and_loggers(self._trainer)

    def _note_duration(self, cost: SaveCost) -> None:
        self.longest_write = max(self.longest_write or 0, cost.seconds_so_far())

    def _post(self, number: int) -> None:
        self._changed = {e: self._changed.get(e, set()) | e.index.take_changes() for e in self._folders.distinct}
        self._views.post(number, [saver.view(each, self._changed[each]) for saver, each in self._folders.of.items()])
        self._folders.copier.then(partial(self._views.post_copied, number))

    def _show(self, views: list[View | None]) -> None:
        for saver, view in zip(self._folders.savers, views, strict=True):
            saver.show(view)
