"""State that a module keeps in plain attributes, which no checkpoint holds unless the user's code puts it there.

State that training reads back, such as a replay buffer, only gets a warning: we cannot tell what else belongs with it.
State that training only accumulates for the epoch-end hook cannot affect training, so we save and restore it.
"""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_ckpt_hooks.bridge.callbacks import may_save_state
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.exact_resume.data.field_forms import is_iterator
from lightning_ckpt_hooks.exact_resume.fingerprints import fingerprint
from lightning_ckpt_hooks.exact_resume.packing import pack, unpack
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState, owners_of
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attribute_use import AttributeUse
from lightning_ckpt_hooks.torch_state.attributes import (
    ATOMS,
    fields_of,
    holders,
    is_a,
    is_installed,
    is_users,
    own_fields,
)
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch
from lightning_ckpt_hooks.torch_state.loader_parts import parts
from lightning_ckpt_hooks.torch_state.skipping import has_indices

_STEP_HOOKS = """
    training_step forward backward optimizer_step configure_gradient_clipping on_before_batch_transfer
    on_after_batch_transfer
"""
_VALIDATION_HOOKS = "on_validation_start on_validation_epoch_start validation_step on_validation_epoch_end"
_CONTAINERS = list, dict, set, deque, np.ndarray, torch.Tensor
_LOST = (
    "training changes {}, which no checkpoint holds. Save it in `on_save_checkpoint` and put it back in "
    "`on_load_checkpoint`"
)


class _Watched(NamedTuple):
    holder: Any
    name: str
    first: Any
    mark: Any

    @classmethod
    def of(cls, holder: Any, name: str) -> "_Watched":
        value = fields_of(holder).get(name)
        return cls(holder, name, value, _mark(value))

    @property
    def value(self) -> Any:
        return fields_of(self.holder).get(self.name)

    def has_changed(self) -> bool:
        value = self.value
        if is_iterator(value):  # Its position cannot be read, so assume that it has moved.
            return True
        return (value is not self.first or type(value) not in ATOMS) and _mark(value) != self.mark


class PlainAttributes(ResumePart):
    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._read: dict[str, _Watched] = {}
        self._added_to: dict[str, _Watched] = {}
        self._set_by_epoch: set[str] = set()
        self._batches = -1
        run.on(Event.EPOCH_START, self._start, Order.TRACK)
        run.on(Event.BATCH_LOGGED, self._after_batch, Order.TRACK)

    def _use(self, hooks: str, *more: Any) -> AttributeUse:
        roots = [*(getattr(self._module, name) for name in hooks.split()), *more]
        return AttributeUse(CodeSearch(roots, (), forwards=True).functions)

    def _start(self) -> None:
        """After `on_train_start`, which runs in every launch."""
        if self._batches >= 0:
            return
        self._batches = 0
        in_step, at_end = self._use(_STEP_HOOKS), self._use("on_train_epoch_end")
        before, after = self._use("on_train_batch_start"), self._use("on_train_batch_end")
        set_anew = in_step.set_anew | before.set_anew
        added_to = ((in_step.added_to | after.added_to) - in_step.read - after.read) & at_end.read
        self._set_by_epoch = self._use("on_train_epoch_start").set_anew
        streams = [each for each in self._run.loaders.train if not has_indices(each)]
        in_streams, held = self._use("", *parts(*streams)), set(map(id, holders({"streams": streams}).values()))
        streamed = in_streams.read - in_streams.set_anew - set_anew
        read = (in_step.read | (after.read & self._use(_VALIDATION_HOOKS).read)) - set_anew
        for path, holder, name in self._attributes(read | streamed | added_to):
            if _describes_a_cache(holder, name, in_step):
                continue
            if name in read or (name in streamed and id(holder) in held):
                self._read[path] = _Watched.of(holder, name)
            elif name in added_to:
                self._added_to[path] = _Watched.of(holder, name)

    def _attributes(self, names: set[str]) -> Iterator[tuple[str, Any, str]]:
        for path, holder in holders(owners_of(self._run), _may_hold_state).items():
            # torch's hooks, as for pruning, compute `weight` from parameters such as `weight_orig`.
            derived = {name.rpartition("_")[0] for name in fields_of(holder).get("_parameters", ())}
            for name in sorted((names & own_fields(holder).keys()) - derived):
                if "cache" not in name.casefold() and not _goes_with_buffers(holder, name):
                    yield f"{path}.{name}".removeprefix("model."), holder, name

    def _after_batch(self) -> None:
        """Ignore lazy initialization: a None or a flag that only the first batch changes is set again in any launch."""
        self._batches += 1
        if self._batches == 1:
            for path, each in self._read.items():
                if each.first is None or type(each.first) is bool:
                    self._read[path] = _Watched.of(each.holder, each.name)

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        return {"attributes": phase in AFTER_EPOCH}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        passed = self._set_by_epoch if captured["attributes"] else ()
        read, added_to = (
            {path: each.value for path, each in watched.items() if each.name not in passed and each.has_changed()}
            for watched in (self._read, self._added_to)
        )
        packed = {path: _packed(value) for path, value in added_to.items()}
        lost = {**read, **{path: added_to[path] for path in packed if packed[path] is None}}
        prints = {path: None if is_iterator(value) else fingerprint(value) for path, value in lost.items()}
        return {"attributes": {"prints": prints, "sums": {path: each for path, each in packed.items() if each}}}

    def predict_problems(self, stored: dict[str, Any]) -> list[str]:
        """Warn ahead only of containers and iterators. A number may be a mere counter for printing."""
        changed = ((path, mark) for path, mark in stored["attributes"]["prints"].items() if path in self._read)
        lost = [path for path, mark in changed if mark is None or isinstance(self._read[path].value, _CONTAINERS)]
        return [_LOST.format(listed(lost, limit=3))] if lost and not self._may_be_saved else []

    @cached_property
    def _may_be_saved(self) -> bool:
        return may_save_state(self._run.trainer)

    def restore(self, saved: SavedState) -> None:
        self._start()
        stored, watched = saved.own["attributes"], {**self._read, **self._added_to}
        for path, (packed, is_stacked) in stored["sums"].items():
            if (attribute := self._added_to.get(path)) and _is_blank(attribute.value) and not saved.is_new_rank:
                value = unpack(packed, self._run.trainer.strategy.root_device)
                if isinstance(attribute.value, list):
                    attribute.value.extend(value.unbind() if is_stacked else value)
                else:
                    object.__setattr__(attribute.holder, attribute.name, value)
        prints = [(path, then) for path, then in stored["prints"].items() if then is not None or not self._may_be_saved]
        if lost := [path for path, then in prints if path in watched and fingerprint(watched[path].value) != then]:
            saved.inexact(_LOST.format(listed(lost, limit=3)))


def _may_hold_state(thing: Any) -> bool:
    """`Cursor` covers loaders. Of third-party objects only modules and collections count: the rest are caches."""
    kind = type(thing)
    if issubclass(kind, DataLoader | Dataset | Sampler) or is_a(thing, "Callback") or not is_users(kind):
        return False
    return (
        not is_installed(kind)
        or issubclass(kind, nn.Module)
        or hasattr(kind, "__len__")
        or is_a(thing, "LightningDataModule")
    )


def _describes_a_cache(holder: Any, name: str, use: AttributeUse) -> bool:
    """Whether an int only describes a cache, such as the length of a table that a layer rebuilds on demand."""
    fields = own_fields(holder)
    if is_a(holder, "LightningModule") or type(fields[name]) is not int or name not in use.assigned - use.added_to:
        return False
    return any(fields[each] is None or torch.is_tensor(fields[each]) for each in use.assigned & fields.keys())


def _goes_with_buffers(holder: Any, name: str) -> bool:
    """Whether this is an int beside non-persistent buffers, which `unsaved_buffers.py` saves."""
    return type(fields_of(holder)[name]) is int and bool(fields_of(holder).get("_non_persistent_buffers_set"))


def _mark(value: Any) -> Any:
    """A signature that changes with the value. Most tensors here are constants, and this needs no device sync."""
    if torch.is_tensor(value):
        return None if value.requires_grad or value.is_inference() else (id(value), value._version)
    return fingerprint(value) if isinstance(value, (*_CONTAINERS, tuple, int, float, np.number)) else None


def _packed(value: Any) -> tuple[str, bool] | None:
    """A list of the steps' losses is stacked, and so leaves a device in one copy."""
    kinds = (
        {(each.shape, each.dtype, each.device) if torch.is_tensor(each) else None for each in value}
        if type(value) is list
        else ()
    )
    is_stacked = len(kinds) == 1 and None not in kinds and value[0].nbytes * len(value) < 1 << 20
    with torch.no_grad():
        packed = pack(torch.stack(value) if is_stacked else value)
    return None if packed is None else (packed, is_stacked)


def _is_blank(value: Any) -> bool:
    """Whether the value is still empty or zero, so that the user's code has not restored it."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return not value.any()
    return isinstance(value, (*_CONTAINERS, int, float)) and not value
