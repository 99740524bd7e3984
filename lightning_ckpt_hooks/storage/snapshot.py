"""A copy of a checkpoint that training cannot change, in host buffers that are used again and again."""

import copy
import mmap
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_OWN_MAPPING_BYTES = 64 << 10
_PARALLEL_ELEMENTS = 32768
"""torch copies a smaller tensor on one core."""


class _Buffer:
    """Host memory for one storage."""

    __slots__ = ("__weakref__", "layout", "pinned", "size", "storage", "view")

    def __init__(self, size: int, pinned: bool) -> None:
        self.size, self.pinned = size, pinned
        self.layout: tuple[object, ...] = ()
        self.view = torch.empty(0)
        if size >= _OWN_MAPPING_BYTES:
            # Unlike the heap, a shared mapping goes back to the system when it is freed, and does not
            # turn copy-on-write each time that DataLoader workers fork.
            memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            if pinned and _pin(memory):
                weakref.finalize(self, _unpin, memory).atexit = False
        else:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            with suppress(RuntimeError):
                memory = memory.pin_memory() if pinned else memory
        self.storage = memory.untyped_storage()

    def as_tensor(self, like: Tensor) -> Tensor:
        layout = (like.dtype, like.storage_offset(), like.shape, like.stride())
        if layout != self.layout:
            self.view = torch.empty(0, dtype=like.dtype, device="cpu").set_(self.storage, *layout[1:])  # type: ignore[call-overload]
            self.layout = layout
        return self.view


def _pin(memory: Tensor) -> bool:
    """Pin in place: torch's pinned allocator rounds up to a power of two and keeps what it is given back."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0)) == 0:  # type: ignore[no-untyped-call]
        return True
    with suppress(RuntimeError):  # CUDA reports the failure again at the next launch. Take it here.
        torch.zeros(1, device="cuda")
    return False


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())  # type: ignore[no-untyped-call]


class Snapshots:
    """Takes one snapshot at a time: the next one overwrites the tensors of the last."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def take(self, data: Any) -> tuple[Any, Callable[[], None]]:
        """The copy, and a function to call before its tensors are read."""
        walk = _Walk(self._buffers)
        with torch.inference_mode(False), torch.no_grad():
            snapshot = walk.copy(data)
            del self._buffers[len(walk.staged) :]
            events = walk.transfer()

        def wait() -> None:
            for event in events:
                event.synchronize()

        return snapshot, wait


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """A state dict that opens without a GPU. `.cpu()` on each tensor would untie those that share memory."""
    if all(each.is_cpu for each in weights.values() if isinstance(each, Tensor)):
        return weights
    moved, ready = Snapshots().take(weights)
    ready()
    return moved  # type: ignore[no-any-return]


class _Walk:
    def __init__(self, buffers: list[_Buffer]) -> None:
        self.buffers = buffers
        self.staged: dict[int, _Buffer] = {}
        self.large: list[tuple[torch.UntypedStorage, _Buffer]] = []
        self.small: list[tuple[Tensor, Tensor]] = []
        self.gpus: set[torch.device] = set()
        self.memo: dict[int, Any] = {}

    def transfer(self) -> list[Any]:
        # On the stream that training uses, so the copies come before the next change of the weights.
        for source, buffer in self.large:
            buffer.storage.copy_(source, buffer.pinned)
        _copy_in_threads(self.small)
        events = [torch.cuda.Event(blocking=True) for _ in self.gpus]  # type: ignore[no-untyped-call]
        for event, gpu in zip(events, self.gpus, strict=True):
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
            for tensor in _tensors_in(node):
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
        index, size, pinned = len(self.staged), source.nbytes(), tensor.is_cuda
        buffer = self.buffers[index] if index < len(self.buffers) else None
        if buffer is None or buffer.size != size or buffer.pinned != pinned:
            buffer = _Buffer(size, pinned)
            self.buffers[index : index + 1] = [buffer]
        self.staged[source._cdata] = buffer
        view = buffer.as_tensor(tensor)
        if not pinned and tensor.numel() < _PARALLEL_ELEMENTS and tensor.nbytes == size and tensor.is_contiguous():
            self.small.append((view, tensor))
        else:
            self.large.append((source, buffer))
            if pinned:
                self.gpus.add(tensor.device)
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


def _tensors_in(node: Any) -> list[Tensor]:
    if isinstance(node, nn.Module):
        loose = (each for module in node.modules() for each in vars(module).values() if isinstance(each, Tensor))
        return [*node.parameters(), *node.buffers(), *loose]
    inside = node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    return [each for each in (*inside, *getattr(node, "__dict__", {}).values()) if isinstance(each, Tensor)]
