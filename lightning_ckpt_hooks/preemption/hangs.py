"""`hang_timeout`: end a job that makes no progress, so that its scheduler starts it again."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.distributed.mailbox import Counter
from lightning_ckpt_hooks.run.run import Run

_SIGNS = Event.BATCH_START, Event.BATCH_END, Event.EVAL_BATCH_END, Event.VALIDATION_DONE, Event.EPOCH_DONE
_STDERR, _STATUS = 2, 1


class Hangs:
    """A rank that waits for another is not hung while that one moves, so any rank's progress counts for all."""

    def __init__(self, run: Run) -> None:
        self._run, self._seconds, self._closed = run, float("inf"), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ckpt-hooks-watchdog", daemon=True)
        self._shared: Counter | None = None
        for event in _SIGNS if run.is_fit else [Event.EVAL_BATCH_END]:  # A hook of `fit` may call `validate`.
            run.on(event, pulse.beat, Order.TRACK)
        if run.is_fit:
            run.on(Event.RESTORED, self._start, Order.EXIT)
            run.on_close(self._close)

    def end_after(self, seconds: float) -> None:
        self._seconds = min(self._seconds, seconds)

    def _start(self) -> None:
        if self._run.ranks.size > 1:
            self._shared = Counter("ckpt-hooks/progress")
        pulse.beat()
        self._thread.start()

    def _close(self) -> None:
        self._closed.set()
        if self._thread.ident:
            self._thread.join(1)
            faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        pause, heard_at, count = min(self._seconds / 10, 30), time.monotonic(), 0
        while not self._closed.is_set():
            # This timer needs no GIL. It fires if this thread cannot run, and then no write could finish either.
            faulthandler.dump_traceback_later(self._seconds + 2 * pause, exit=True, file=_STDERR)
            silence = pulse.silence()
            if self._shared and (now := self._shared.add(int(silence <= 1.5 * pause))) != count:
                heard_at, count = time.monotonic(), now
            if min(silence, time.monotonic() - heard_at) > self._seconds:
                self._exit()
            self._closed.wait(pause)

    def _exit(self) -> None:
        rank, step = self._run.ranks.rank, self._run.trainer.global_step
        names = {each.ident: each.name for each in threading.enumerate()}
        text = f"Rank {rank} has made no progress for {self._seconds:g} s, at step {step}. Exiting.\n"
        for thread, frame in sys._current_frames().items():
            text += f"Rank {rank}, thread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frame))}"
        # In one piece, since all ranks write. And not through `logging`, whose lock the main thread may hold.
        with suppress(OSError):
            os.write(_STDERR, text.encode(errors="replace"))
        if self._shared:
            time.sleep(min(self._seconds / 5, 60))  # The launcher would end the other ranks before they have printed.
        os._exit(_STATUS)
