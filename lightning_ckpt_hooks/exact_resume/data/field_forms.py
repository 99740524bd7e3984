"""The form in which a loader's attribute is compared and stored: a number as it is, and all else as a tagged pair."""

import io
from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_ckpt_hooks.exact_resume.packing import pack
from lightning_ckpt_hooks.torch_state.attributes import fields_of, is_a

Forms = dict[str, Any]
"""Attribute values in their stored form, by dotted path."""


def epochs_in(stored: dict[str, Any]) -> dict[str, Any]:
    """Only the epoch counters, which stay valid when the loader's batches have changed."""
    return {
        name: {p: each for p, each in forms.items() if "epoch" in p.rpartition(".")[2]}
        for name, forms in stored.items()
    }


def is_iterator(value: Any) -> bool:
    """Whether this is an iterator whose position cannot be read or set, such as a generator."""
    kind = type(value)
    is_opaque = not fields_of(value) or is_a(value, "_BaseDataLoaderIter") if hasattr(kind, "__next__") else False
    return is_opaque and not issubclass(kind, io.IOBase)


def order_of(items: list[Any], first: list[Any]) -> str | None:
    """If `items` is a permutation of `first`, the packed index of each item in `first`."""
    places = {id(each): place for place, each in enumerate(first)} if len(items) == len(first) else {}
    order = [places.get(id(each)) for each in items] if places else [None]
    return None if None in order else pack(order)


def forms_at(stored: dict[str, Any], moment: str) -> Forms:
    return {**stored["built"], **stored.get(moment, {})}


def tag_of(form: Any) -> str:
    return str(form[0]) if type(form) is tuple else ""


def same(form: Any, *others: Any) -> bool:
    """Whether `form` has the same content as one of `others`, ignoring object identity."""

    def content(each: Any) -> Any:
        return (tag_of(each).partition(" ")[0], each[1]) if type(each) is tuple else each

    return content(form) in map(content, others)


def assign(holder: Any, name: str, value: Any, *, in_place: bool) -> None:
    """Assign in place where possible: other objects may share the container, or the tensor's memory."""
    old = fields_of(holder).get(name)
    in_place = in_place and type(old) is type(value)
    if in_place and isinstance(old, np.ndarray | torch.Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
        old[...] = value
    elif in_place and isinstance(old, list | deque):
        old.clear()
        old.extend(value)
    elif in_place and isinstance(old, dict | set):
        old.clear()
        old.update(value)
    else:
        object.__setattr__(holder, name, value)
