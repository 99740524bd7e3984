"""The one write in flight, which only rank 0 has, and its outcome."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.distributed.tally import Tally
from lightning_ckpt_hooks.messages import as_size, log, warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.writing import PendingSave, SaveReport


class Flight:
    def __init__(self, run: Run, folders: Folders) -> None:
        self._trainer, self._folders, self._divergence = run.trainer, folders, run.use(Divergence)
        self.pending: PendingSave | None = None
        self._put_off: Exception | None = None
        self.longest_write: float | None = None
        self.on_report: list[Callable[[SaveReport], None]] = []
        self._is_global_zero, self._started = run.is_global_zero, 0
        self._ended = Tally(f"ckpt-hooks/{run.state.new_id}/saves") if run.ranks.size > 1 else None

    def count_save(self) -> None:
        """All ranks call this once a save has started, so that each can wait for its end."""
        self._started += 1
        if (ended := self._ended) and self._is_global_zero:
            if self.pending:
                self.pending.committed.add_done_callback(lambda _: ended.add_one())
            else:
                ended.add_one()

    def wait_on_any_rank(self) -> None:
        """For a reader of the savers' paths. No other rank waits with it."""
        if self._ended and not self._is_global_zero:
            self._ended.wait_for(self._started)
        else:
            self.wait()

    @property
    def is_writing(self) -> bool:
        """Any thread may ask."""
        pending = self.pending
        return pending is not None and not pending.committed.done()

    def wait(self) -> bool:
        """Afterwards the savers' paths name files that exist. Returns whether the plan has not come true."""
        committed = self.pending.committed if self.pending else None
        if committed is None:
            return False
        start = time.monotonic()
        if not committed.exception():
            committed.result().stall.seconds += time.monotonic() - start
            if not committed.result().revised:
                return False
        self._folders.roll_back()
        return True

    def has_news(self) -> bool:
        """Whether a write has ended in a way that all ranks must learn of. One that went as planned is reported."""
        return self.pending is not None and not self.is_writing and (self.wait() or self.collect())

    def collect(self) -> bool:
        """Wait, and report or raise. Returns whether the plan has not come true."""
        revised = self.wait()
        pending, self.pending, earlier, self._put_off = self.pending, None, self._put_off, None
        try:
            if pending:
                self._report(pending)
        finally:
            if earlier:
                raise earlier
        return revised

    def put_error_off(self) -> bool:
        """Collect, and leave any error for the next `collect` to raise. Returns whether there is one."""
        try:
            self.collect()
        except Exception as error:
            self._put_off = error
        return self._put_off is not None

    def collect_foreground(self) -> None:
        """Also a background write for which an earlier error has been put off."""
        if self.pending and (self._put_off or not self.pending.in_background):
            self._folders.show_on_rank_zero()  # The loggers read this.
            self.collect()

    def _report(self, pending: PendingSave) -> None:
        report = pending.committed.result()
        self.longest_write = max(self.longest_write or 0, report.seconds)
        for message in report.warnings:
            warn(message)
        if report.diverged:
            self._divergence.warn_once(str(report.diverged.diverged), report.diverged.step)
        for listener in self.on_report:
            listener(report)
        for saver, file in report.files:
            if saver.options.verbose:
                log.info(
                    f"Saved {file.path} ({as_size(file.size)}): training lost {report.stall.seconds:.3f} s, "
                    f"and it was committed after {report.seconds:.3f} s."
                )
        for saver in dict(report.files):
            if saver.options.model_checkpoint:
                callback: Any = weakref.proxy(saver.options.model_checkpoint)
                for logger in self._trainer.loggers:
                    logger.after_save_checkpoint(callback)
