"""The part of a snapshot that is copied while training continues."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import torch

from lightning_ckpt_hooks.staging.collector import without_collections
from lightning_ckpt_hooks.staging.copies import Copies
from lightning_ckpt_hooks.staging.stager import Stager

Part = tuple[dict[Any, Any], dict[Any, Any]]
"""A dict in the snapshot, and the items that it has yet to get."""
_HEAD_START_SECONDS = 0.005
"""Time for training to queue its next step on the device, before the writer takes the GIL."""


class Deferred:
    """Copied by the writer thread, or by the training thread if that needs the sources first.

    On the CPU the copy is made at once. On a GPU it is queued on a side stream.
    """

    def __init__(self, stager: Stager, parts: list[Part], gpus: Iterable[torch.device]) -> None:
        self._stager, self._parts = stager, parts
        self._streams = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
        self._events = {gpu: stream.record_event() for gpu, stream in self._streams.items()}
        self._copies: Copies | None = None
        self._error: Exception | None = None
        self._taken, self._lock, self._process = threading.Event(), threading.RLock(), os.getpid()

    def fence(self) -> None:
        """After this, the sources may be changed. The host waits for no GPU: the training stream does."""
        if os.getpid() != self._process:  # A forked worker has sources of its own, and no writer.
            return
        self._take()
        if self._copies:
            for gpu, event in self._copies.events.items():
                for stream in {self._streams[gpu], torch.cuda.current_stream(gpu)}:
                    stream.wait_event(event)

    def wait(self) -> None:
        """Call this before the snapshot's tensors are read."""
        self._taken.wait(_HEAD_START_SECONDS)
        self._take()
        if self._error:
            raise self._error
        assert self._copies is not None
        self._copies.wait()

    def _take(self) -> None:
        with self._lock, without_collections():
            if self._taken.is_set():
                return
            try:
                staged, self._copies = self._stager.lay_out([items for _, items in self._parts], part="more")
                self._copies.start(after=self._events)
                for (target, _), items in zip(self._parts, staged, strict=True):
                    target.update(items)
            except Exception as error:  # Raise it in the writer, not in the code that touched the sources.
                self._error = error
            self._parts = []
            self._taken.set()
