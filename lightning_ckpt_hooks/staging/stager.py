"""A copy of a checkpoint that training cannot change."""

import copy
import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _get_obj_state

from lightning_ckpt_hooks.staging.blocks import Buffer, Key
from lightning_ckpt_hooks.staging.collector import without_collections
from lightning_ckpt_hooks.staging.copies import Copies, Pair
from lightning_ckpt_hooks.staging.pool import Pool
from lightning_ckpt_hooks.torch_state.shards import is_shard

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_COMMON_DTYPES = frozenset(
    {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.int8}
)
SnapshotPart = Literal["whole", "first", "rest", "rest of unchanged", "more"]
"""A snapshot may be taken in parts. "rest" reuses the buffers of "first" where it meets their tensors, and
"rest of unchanged" also where it meets their sources. "more" adds to the last snapshot of any kind."""


class Stager:
    """Takes one snapshot at a time: the next one overwrites the tensors of the last."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._first: tuple[Any, dict[Key, Buffer]] | None = None
        """The source of a "first" part, kept alive so that its storage keys stay valid, and its buffers by key."""

    def warm_up(self, size: int, gpu: torch.device | None) -> None:
        """Make buffers for this many bytes in the background, and pin them for that GPU."""
        self._pool.warm_up(size, gpu)

    def release(self) -> None:
        """Give the buffers back to the system."""
        self._pool.stop_warming()
        self._pool, self._first = Pool(), None

    @without_collections()
    def lay_out(
        self, data: Any, *, part: SnapshotPart = "whole", instead: Mapping[int, Any] | None = None
    ) -> tuple[Any, Copies]:
        """A snapshot whose tensors are yet to be filled, and the copies that will do so.

        `instead` has, by the id of an object in `data`, what the snapshot is to hold in its place.
        """
        pool, first, self._first = self._pool, self._first, None
        staged = {}
        if first and part in ("rest", "rest of unchanged"):
            staged = {buffer.key: buffer for buffer in first[1].values()}
            if part == "rest of unchanged":
                staged.update(first[1])
        pool.begin(take_back=part in ("whole", "first"))
        while True:
            pool.rewind()
            walk = _Walk(pool, dict(staged), dict(instead or {}))
            with torch.inference_mode(False), torch.no_grad():
                snapshot = walk.copy(data)
            if not pool.lacking:
                break
            pool.grow()
        if part == "first":
            self._first = data, walk.staged
        return snapshot, Copies(walk.pairs, pool.blocks.copy())

    def take(self, data: Any) -> Any:
        """A snapshot that is complete."""
        snapshot, copies = self.lay_out(data)
        copies.start()
        copies.wait()
        return snapshot


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """A state dict that opens without a GPU. `.cpu()` on each tensor would untie those that share memory."""
    if all(each.is_cpu for each in weights.values() if isinstance(each, Tensor)):
        return weights
    return Stager().take(weights)  # type: ignore[no-any-return]


class _Walk:
    def __init__(self, pool: Pool, staged: dict[Key, Buffer], memo: dict[int, Any]) -> None:
        self.pool, self.staged, self.memo = pool, staged, memo
        self.refused: set[Key] = set()
        self.pairs: list[Pair] = []
        self.found: list[Any] = []
        """Kept alive, or their ids in the memo could come to mean other objects."""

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
            stage, copy_any = self._stage, self.copy
            for key, value in node.items():
                if (own := type(value)) is Tensor and not value.requires_grad and not value.__dict__:
                    result[key] = stage(value)
                else:
                    result[key] = value if own in _ATOMS else copy_any(value)
            if kind is OrderedDict:  # A state dict keeps its `_metadata` here.
                result.__dict__.update({key: self.copy(value) for key, value in vars(node).items()})
        elif kind is list:
            result = self.memo[id(node)] = []
            result.extend([item if type(item) in _ATOMS else self.copy(item) for item in node])
        elif kind is tuple:
            result = tuple([item if type(item) in _ATOMS else self.copy(item) for item in node])
        elif isinstance(node, Tensor):
            result = self.memo[id(node)] = self._stage_special(node)
        else:
            # deepcopy finds these in the memo, and does not clone them on their device.
            for tensor in _TensorFinder().search(node):
                self.found.append(tensor)
                self.memo[id(tensor)] = self.copy(tensor)
            try:
                result = copy.deepcopy(node, self.memo)
            except Exception:  # To be saved, it only has to be pickled.
                result = self.memo[id(node)] = pickle.loads(pickle.dumps(node))
        return result

    def _stage(self, tensor: Tensor) -> Tensor:
        """Nearly every tensor is where it was at the last snapshot, and goes where it went then."""
        try:
            signature = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
        except RuntimeError:  # It is sparse or nested.
            return self._stage_anew(tensor, None)
        if (place := self.pool.places.get(signature)) is not None:
            block, start, end, key, buffer, view = place
            if (staged := self.staged.get(key)) is buffer:
                return view
            if staged is None and block.carve_again(start, end):
                self.staged[key] = buffer
                self.pairs.append((view, tensor))
                return view
        return self._stage_anew(tensor, signature)

    def _stage_anew(self, tensor: Tensor, signature: Any) -> Tensor:
        if tensor.is_quantized:  # torch has no `copy_` for the packed ones.
            return copy.deepcopy(tensor) if tensor.is_cpu else tensor.cpu()
        special = tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        if special or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            return tensor.clone() if tensor.is_meta else tensor.to("cpu", copy=True)
        source = tensor.untyped_storage()
        key = source.data_ptr(), (size := source.nbytes())
        if size and (buffer := self.staged.get(key)) is not None:
            return buffer.as_tensor(tensor)
        if key in self.refused or (buffer := self.pool.lend(size)) is None:
            self.refused.add(key)
            return tensor  # The pool is full, so this walk only measures the size needed.
        self.staged[key] = buffer
        view = buffer.as_tensor(tensor)
        if tensor.nbytes == size and tensor.dtype in _COMMON_DTYPES and _has_no_gaps(tensor):
            self.pairs.append((view, tensor))
            if size:
                self.pool.remember(signature, key, buffer, view)
        else:
            self.pairs.append((_as_bytes(buffer.storage), _as_bytes(source)))
        return view

    def _stage_special(self, tensor: Tensor) -> Tensor:
        """A parameter, a subclass, or a tensor with attributes or a gradient."""
        kind = type(tensor)
        if nn.parameter.is_lazy(tensor):
            return kind(tensor.requires_grad)  # `deepcopy` refuses a lazy buffer.
        if is_shard(tensor, "DTensor"):
            shard: Any = tensor
            return type(shard)(self.copy(shard._local_tensor), shard._spec, requires_grad=False)  # type: ignore[no-any-return]
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # It wraps other tensors.
            return copy.deepcopy(tensor.detach()) if tensor.is_cpu else tensor.detach().cpu()
        with torch._C.DisableTorchFunctionSubclass():
            plain = self._stage(tensor.detach())
            result: Tensor = Tensor._make_subclass(kind, plain, tensor.requires_grad)
        self.found.append(state := _get_obj_state(tensor))  # As torch pickles it: with `__getstate__` and slots.
        return _rebuild_from_type_v2(lambda: result, kind, (), self.copy(state))  # type: ignore[no-any-return,no-untyped-call]


def _has_no_gaps(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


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
