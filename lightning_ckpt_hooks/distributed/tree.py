"""`reduce_tree`: all-reduce for nested containers."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from lightning_ckpt_hooks.distributed.ranks import collective_device, initialized

T = TypeVar("T")
MAX_DEPTH = 64


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    wide: torch.dtype
    """The dtype for the all-reduce. int64 keeps integers exact."""


def reduce_tree(data: T, op: str = "mean") -> T:
    """Reduce nested dicts, lists, tuples, tensors and numbers over all ranks.

    `op` is "mean", "sum", "min" or "max". Every rank must call this. Leaves pair by their place, and a
    place that only some ranks have is reduced over those. The result has the structure of this rank's
    `data`, which is left unchanged. The mean of integers is a float. Nesting is limited to 64 levels.

    >>> reduce_tree({"loss": 0.5, "seen": [3, 4]}, op="sum")  # One process: nothing to add.
    {'loss': 0.5, 'seen': [3, 4]}
    """
    leaves: dict[str, torch.Tensor] = {}
    problem: Exception | None = None
    try:
        if op not in ("mean", "sum", "min", "max"):
            raise ValueError(f"`op` must be 'mean', 'sum', 'min' or 'max', not {op!r}.")
        _map(data, lambda place, leaf: leaves.setdefault(place, _as_tensor(place, leaf)))
    except (TypeError, ValueError) as error:
        problem = error
    if not initialized():
        if problem:
            raise problem
        return data
    layout, holders = _agree(leaves, op, problem)
    totals = _reduce(leaves, layout, op)

    def result(place: str, leaf: Any) -> Any:
        total = totals[place]
        if op == "mean":
            total = total.double() / holders[place]
        if not isinstance(leaf, torch.Tensor):
            keeps_bool = isinstance(leaf, bool) and op in ("min", "max")
            return bool(total) if keeps_bool and not total.is_floating_point() else total.item()
        return total.to(leaf.device, _result_type(leaf, total, op), copy=True)

    reduced: T = _map(data, result)
    return reduced


def _map(node: Any, change: Callable[[str, Any], Any], place: str = "data", depth: int = 0) -> Any:
    if not isinstance(node, dict | list | tuple):
        return change(place, node)
    if depth == MAX_DEPTH:
        raise ValueError(f"reduce_tree: {place} is nested deeper than {MAX_DEPTH} levels.")
    items = node.items() if isinstance(node, dict) else enumerate(node)
    mapped = {key: _map(child, change, f"{place}[{key!r}]", depth + 1) for key, child in items}
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(list(mapped.values()))
    rebuilt = copy.copy(node)
    for key, child in mapped.items():
        rebuilt[key] = child
    return rebuilt


def _as_tensor(place: str, leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_complex() or leaf.is_quantized or leaf.layout != torch.strided:
            raise TypeError(f"reduce_tree: {place} is not a dense tensor of real numbers.")
        return leaf.detach()
    if isinstance(leaf, float):
        return torch.tensor(leaf, dtype=torch.float64)
    if not isinstance(leaf, int):
        raise TypeError(
            f"reduce_tree: {place} has type {type(leaf).__name__}. "
            "Only dicts, lists, tuples, tensors, ints and floats can be reduced."
        )
    if not -(2**63) <= leaf < 2**63:
        raise ValueError(f"reduce_tree: {place} does not fit in 64 bits.")
    return torch.tensor(leaf, dtype=torch.int64)


def _agree(
    leaves: dict[str, torch.Tensor], op: str, problem: Exception | None
) -> tuple[dict[str, _Leaf], dict[str, int]]:
    """The leaf paths of all ranks, and how many ranks have each. An error on one rank is raised on all."""
    own = {
        place: _Leaf(tuple(leaf.shape), torch.float64 if leaf.is_floating_point() else torch.int64)
        for place, leaf in leaves.items()
    }
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (own, str(op), problem))
    for rank, (_, _, fault) in enumerate(reports):
        if fault:
            raise type(fault)(f"{fault} (on rank {rank})")
    layout: dict[str, _Leaf] = {}
    holders: dict[str, int] = {}
    for rank, (theirs, their_op, _) in enumerate(reports):
        if their_op != reports[0][1]:
            raise ValueError(f"reduce_tree: `op` is {reports[0][1]!r} on rank 0 and {their_op!r} on rank {rank}.")
        for place, leaf in theirs.items():
            known = layout.get(place, leaf)
            if known.shape != leaf.shape:
                raise ValueError(
                    f"reduce_tree: {place} has shape {leaf.shape} on rank {rank} and {known.shape} on an earlier rank."
                )
            layout[place] = _Leaf(leaf.shape, torch.promote_types(known.wide, leaf.wide))
            holders[place] = holders.get(place, 0) + 1
    return layout, holders


def _reduce(leaves: dict[str, torch.Tensor], layout: dict[str, _Leaf], op: str) -> dict[str, torch.Tensor]:
    """One collective for all the floats and one for all the integers."""
    device, totals = collective_device(), {}
    for wide, low, high in (torch.float64, -torch.inf, torch.inf), (torch.int64, -(2**63), 2**63 - 1):
        shapes = {place: torch.Size(leaf.shape) for place, leaf in layout.items() if leaf.wide == wide}
        if not shapes:
            continue
        sizes = [shape.numel() for shape in shapes.values()]
        packed = torch.full((sum(sizes),), {"min": high, "max": low}.get(op, 0), dtype=wide, device=device)
        for (place, shape), part in zip(shapes.items(), packed.split(sizes), strict=True):
            totals[place] = part.view(shape)
            if place in leaves:
                totals[place].copy_(leaves[place])
        dist.all_reduce(packed, {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM))
    return totals


def _result_type(leaf: torch.Tensor, total: torch.Tensor, op: str) -> torch.dtype:
    if leaf.is_floating_point():
        return leaf.dtype
    # The wide type holds what a narrow integer cannot: a fraction, or a sum past its range.
    return total.dtype if total.is_floating_point() or op == "sum" else leaf.dtype
