"""Keep a mirror current, from a thread that nothing waits for."""

import threading
from typing import Any

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.lineage import is_on
from lightning_ckpt_hooks.filesystems import retry
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.mirror.pair import Pair
from lightning_ckpt_hooks.mirror.transfer import Stopped, Transfer


class Follower:
    """It compares the two folders after each commit, so it needs no queue, and skips what is obsolete by then."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._mirror = pair, pair.mirror
        self.error: Exception | None = None
        """Why the latest round has failed."""
        self._warned = self._finished = False
        self._changed, self._ending, self._stopped = threading.Event(), threading.Event(), threading.Event()
        pair.home.on_commit(self._changed.set)
        # A daemon, since a server that does not answer must not keep the process alive past the timeout.
        self._thread = threading.Thread(target=self._follow, name="ckpt-hooks-mirror", daemon=True)

    def start(self) -> None:
        self._mirror.stop_retrying()  # A round is tried again as a whole, since its files may be obsolete by then.
        self._thread.start()

    def end(self, timeout: float, *, finished: bool) -> list[str]:
        """Wait for the mirror to catch up, and stop. Returns the names that it lacks."""
        self._finished = finished
        self._ending.set()
        self._changed.set()
        try:
            with pulse.writing():
                self._thread.join(timeout)
        finally:
            self._stopped.set()
        if finished and (left := self._pair.downloads()):
            warn(
                f"Only the mirror {self._mirror.store.url} has {listed((each.name for each in left), limit=3)}: there "
                f"was no time or no room to copy that to {self._pair.home.store.url}. The next launch tries again."
            )
        return self._pair.lacking()

    def lag(self) -> dict[str, Any]:
        """Any thread may ask."""
        missing, here, there = self._pair.uploads(), _furthest_step(self._pair.home), _furthest_step(self._mirror)
        return {
            "missing": [each.name for each in missing],
            "steps_behind": max(here - there, 0),
            "error": str(self.error) if self.error and missing else None,
        }

    def _follow(self) -> None:
        failures = 0
        while not self._stopped.is_set():
            self._changed.clear()
            is_last_round = self._ending.is_set()
            try:
                obstacle = self._round(is_last=is_last_round)
            except Stopped:
                continue
            except Exception as error:
                self._note_failure(error)
                pauses, failures = retry.PAUSES, failures + 1
                (self._stopped if is_last_round else self._ending).wait(pauses[min(failures, len(pauses)) - 1])
                continue
            self.error, failures = None, 0
            if obstacle:
                self._note_failure(obstacle)
            if is_last_round:
                break
            self._changed.wait()
        self._mirror.close(finished=self._finished and self.error is None and not self._stopped.is_set())

    def _round(self, *, is_last: bool) -> Exception | None:
        if self.error:
            self._mirror.store.reconnect()
        if is_last:  # No save is under way now, so this thread may change the folder.
            self._pair.take_arrivals()
            self._pair.look_again()
        # The last round starts anew, with the most urgent file.
        obstacle = self._pair.push(Transfer(self._stopped.is_set), lambda: self._ending.is_set() != is_last)
        self._pair.pull(
            Transfer(self._is_exiting), lambda: self._is_exiting() or (self._changed.is_set() and not is_last)
        )
        if is_last and not self._stopped.is_set():
            self._pair.settle()
        return obstacle

    def _is_exiting(self) -> bool:
        return self._stopped.is_set() or (self._ending.is_set() and not self._finished)

    def _note_failure(self, error: Exception) -> None:
        self.error = error
        if not (self._warned or self._stopped.is_set()):
            self._warned = True
            warn(
                f"The mirror {self._mirror.store.url} has failed with {type(error).__name__}: {error}. "
                "Training and local saves go on, and it is tried again until they end."
            )


def _furthest_step(folder: Folder) -> int:
    usable = (each for each in folder.own_files() if each.resumable and each.is_good and is_on(folder.line, each))
    return max((each.step for each in usable), default=0)
