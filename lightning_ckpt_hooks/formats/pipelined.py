"""Serialize on a second thread while this one writes. Checksums take over half as long as a fast disk's write."""

import threading
from bisect import bisect_right
from queue import SimpleQueue
from typing import IO, Any

import numpy as np
import torch

from lightning_ckpt_hooks.filesystems.base import Fill

_COPIED_BYTES = 16 << 20


def write_pipelined(fill: Fill, tensors: list[torch.Tensor], stream: IO[bytes]) -> None:
    """What `fill` writes from the memory of `tensors` is passed on without a copy."""
    if torch.cuda.is_initialized():  # The serializer thread may use another CUDA stream.
        torch.cuda.current_stream().synchronize()
    pipe = _Pipe(tensors)
    thread = threading.Thread(target=pipe.feed, args=(fill,), name="ckpt-hooks-serializer")
    thread.start()
    try:
        while (piece := pipe.pieces.get()) is not None:
            stream.write(piece)
            pipe.written.put(len(piece) if isinstance(piece, bytes) else 0)
    finally:
        pipe.close()
        thread.join()
    if pipe.error:
        raise pipe.error


class _Pipe:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        storages = (each.untyped_storage() for each in tensors if each.is_cpu and each.layout == torch.strided)
        self._lasting = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        self.pieces: SimpleQueue[Any] = SimpleQueue()
        self.written: SimpleQueue[int] = SimpleQueue()
        self._copied = 0
        self.is_closed = False
        self.error: BaseException | None = None

    def feed(self, fill: Fill) -> None:
        try:
            fill(self)  # type: ignore[arg-type]
        except BaseException as error:
            self.error = error
        finally:
            self.pieces.put(None)

    def close(self) -> None:
        self.is_closed = True
        self.written.put(0)

    def write(self, data: bytes) -> int:
        while self._copied > _COPIED_BYTES and not self.is_closed:
            self._copied -= self.written.get()
        if self.is_closed:
            raise BrokenPipeError("the write has ended")
        view = memoryview(data).cast("B")
        if self._lasts(view):
            self.pieces.put(view)
        else:  # torch may free it once this returns.
            self._copied += len(view)
            self.pieces.put(bytes(view))
        return len(view)

    def _lasts(self, view: memoryview) -> bool:
        start = np.frombuffer(view, np.uint8).ctypes.data
        after = bisect_right(self._lasting, start, key=lambda each: each[0])
        return bool(after and start + len(view) <= self._lasting[after - 1][1])
