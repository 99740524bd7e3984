"""A copy of a checkpoint that training cannot change."""

import copy
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_ckpt_hooks.storage.staging.buffers import Buffer, Pool

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_PARALLEL_ELEMENTS = 32768
"""torch copies a smaller tensor on one core."""
SnapshotPart = Literal["whole", "first", "rest", "rest of unchanged"]
"""A snapshot may be taken in two parts. The rest does not copy the first part's copies again, nor, if they are
unchanged, their originals."""


class Stager:
    """Takes one snapshot at a time: the next one overwrites the tensors of the last."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._first: tuple[Any, dict[int, Buffer]] | None = None
        """The data of a first part, kept alive so that its keys stay its own, and its buffers by those keys."""

    def release(self) -> None:
        """Give the buffers back to the system."""
        self._pool, self._first = Pool(), None

    def take(self, data: Any, *, part: SnapshotPart = "whole") -> tuple[Any, Callable[[], None]]:
        """The copy, and a function to call before its tensors are read."""
        walk, first, self._first = _Walk(self._pool), self._first, None
        adds = part in ("rest", "rest of unchanged")
        if adds and first:
            walk.staged = {buffer.key: buffer for buffer in first[1].values()}
            if part == "rest of unchanged":
                walk.staged.update(first[1])
        with torch.inference_mode(False), torch.no_grad():
            with self._pool.lending(take_back=not adds):
                snapshot = walk.copy(data)
            events = walk.finish()
        if part == "first":
            self._first = data, walk.staged

        def wait() -> None:
            for gpu, event in events.items():
                with torch.cuda.device(gpu):  # A new thread is on GPU 0, and would open a context there.
                    event.synchronize()

        return snapshot, wait


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """A state dict that opens without a GPU. `.cpu()` on each tensor would untie those that share memory."""
    if all(each.is_cpu for each in weights.values() if isinstance(each, Tensor)):
        return weights
    moved, ready = Stager().take(weights)
    ready()
    return moved  # type: ignore[no-any-return]


class _Walk:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.staged: dict[int, Buffer] = {}
        self.new: list[tuple[torch.UntypedStorage, Buffer]] = []
        self.small: list[tuple[Tensor, Tensor]] = []
        self.gpus: set[torch.device] = set()
        self.memo: dict[int, Any] = {}
        self.found: list[Tensor] = []
        """Kept alive, or their ids in the memo could come to mean other objects."""

    def finish(self) -> dict[torch.device, Any]:
        """The copies that have waited, and for each GPU an event that follows all of its own."""
        for source, buffer in self.new:
            buffer.fill(source)
        _copy_in_threads(self.small)
        events = {gpu: torch.cuda.Event(blocking=True) for gpu in self.gpus}  # type: ignore[no-untyped-call]
        for gpu, event in events.items():
            event.record(torch.cuda.current_stream(gpu))
        return events

    def copy(self, node: Any) -> Any:
        kind = type(node)
        if kind in _ATOMS:
            return node
        if kind is Tensor and not node.requires_grad and not node.__dict__:
            return self._stage(node)
        if id(node) in self.memo:
            return self.memo[id(node)]
        result: Any
        if kind is dict or kind is OrderedDict:
            result = self.memo[id(node)] = kind()
            for key, value in node.items():
                result[key] = value if type(value) in _ATOMS else self.copy(value)
            if kind is OrderedDict:  # A state dict keeps its `_metadata` here.
                result.__dict__.update({key: self.copy(value) for key, value in vars(node).items()})
        elif kind is list:
            result = self.memo[id(node)] = []
            result.extend([item if type(item) in _ATOMS else self.copy(item) for item in node])
        elif kind is tuple:
            result = tuple([item if type(item) in _ATOMS else self.copy(item) for item in node])
        elif isinstance(node, Tensor):
            result = self.memo[id(node)] = self._dressed(node)
        else:
            # deepcopy finds these in the memo, and does not clone them on their device.
            for tensor in _TensorFinder().search(node):
                self.found.append(tensor)
                self.memo[id(tensor)] = self.copy(tensor)
            result = copy.deepcopy(node, self.memo)
        return result

    def _stage(self, tensor: Tensor) -> Tensor:
        special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        if special or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            return tensor.clone() if tensor.is_meta else tensor.to("cpu", copy=True)
        source = tensor.untyped_storage()
        buffer = self.staged.get(source._cdata)  # The key by which torch.save shares storages.
        if buffer is not None:
            return buffer.as_tensor(tensor)
        size, from_gpu = source.nbytes(), tensor.is_cuda
        buffer = self.staged[source._cdata] = self.pool.lend(size, from_gpu)
        view = buffer.as_tensor(tensor)
        if from_gpu:
            self.gpus.add(tensor.device)
        if not from_gpu and tensor.numel() < _PARALLEL_ELEMENTS and tensor.nbytes == size and tensor.is_contiguous():
            self.small.append((view, tensor))
        elif buffer.is_new:  # It takes memory once it is filled, so the pool first frees what it replaces.
            self.new.append((source, buffer))
        else:
            buffer.fill(source)  # A GPU copies while the walk goes on.
        return view

    def _dressed(self, tensor: Tensor) -> Tensor:
        """A parameter, a subclass, or a tensor with attributes or a gradient."""
        kind = type(tensor)
        if nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # It wraps other tensors.
            return copy.deepcopy(tensor.detach()) if tensor.is_cpu else tensor.detach().cpu()
        with torch._C.DisableTorchFunctionSubclass():
            plain = self._stage(tensor.detach())
            result: Tensor = Tensor._make_subclass(kind, plain, tensor.requires_grad)
        result.__dict__.update({key: self.copy(value) for key, value in vars(tensor).items()})
        return result


def _copy_in_threads(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """A list at a time, which lets go of the GIL once and not once for each tensor."""

    def copy_share(share: int) -> None:
        targets, sources = zip(*pairs[share::threads], strict=True)
        torch._foreach_copy_(targets, sources)

    threads = min(torch.get_num_threads(), 1 + len(pairs) // 256, 8)
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy_share, range(threads)))
    elif pairs:
        copy_share(0)


class _TensorFinder(pickle.Pickler):
    """Finds the tensors that saving an object would reach, however deep they lie, and no others."""

    def __init__(self) -> None:
        # Protocol 5 hands arrays to the callback, and does not copy them.
        super().__init__(io.BytesIO(), 5, buffer_callback=lambda buffer: None)
        self._found: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        self._found.append(value)
        return int, ()

    def search(self, node: Any) -> list[Tensor]:
        with suppress(Exception):  # The write will report what cannot be pickled.
            self.dump(node)
        return self._found
