"""Buffers with `persistent=False` that training changes, such as a memory bank. No state dict holds them."""

from collections.abc import Container, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.buffer_views import View, make_views, views_of
from lightning_ckpt_hooks.exact_resume.buffers import can_be_kept, set_buffer, size_of
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attributes import own_fields
from lightning_ckpt_hooks.torch_state.copies import plain
from lightning_ckpt_hooks.torch_state.digests import has_digest
from lightning_ckpt_hooks.torch_state.fingerprint import Mark, marks_of
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, modules_where


class UnsavedBuffers(ResumePart):
    """Rank 0 saves these buffers. `ModuleState` saves those of other ranks where they differ."""

    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._first: dict[str, Mark] = {}
        self._made: set[str] = set()
        """Those that had a value as training began."""
        self._first_views: dict[str, View] = {}
        self._first_fields: dict[str, dict[str, Any]] | None = None
        run.on(Event.EPOCH_START, self._start, Order.TRACK)

    def _start(self) -> None:
        """After `on_train_start`, which runs in every launch."""
        if self._first_fields is None:
            owners = _owners(self._module)
            buffers = _buffers_of(owners)
            self._first, self._first_views = self._marks(buffers), views_of(buffers, self._module)
            self._made = {key for key, each in buffers.items() if each is not None}
            self._first_fields = {path: own_fields(each) for path, each in owners}

    def _marks(self, buffers: dict[str, Any]) -> dict[str, Mark]:
        return marks_of(buffers) if self._run.is_global_zero else {}

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        return {}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        """The changed buffers, and their modules' int attributes, such as a queue's position or a cache's length."""
        owners = _owners(self._module)
        buffers = _buffers_of(owners)
        views = views_of(buffers, self._module)
        moved = {key: view for key, view in views.items() if view != self._first_views.get(key, {})}
        keys = [key for key, now in self._marks(buffers).items() if now != self._first.get(key) or key in moved]
        changed = {key: None if buffers[key] is None else plain(buffers[key]) for key in keys}
        is_kept = size_of(each for each in changed.values() if each is not None) <= MAX_BYTES
        numbers, settings = {}, {}
        for path, module in owners:
            now, first = own_fields(module), (self._first_fields or {}).get(path, {})
            new = {n: _as_int(each, first.get(n)) for n, each in now.items() if each is not first.get(n)}
            # Do not save a cache's length if part of that cache is a plain tensor, which is not saved.
            if module is self._module or not any(isinstance(each, torch.Tensor | tuple) for each in new.values()):
                numbers[path] = {name: each for name, each in new.items() if type(each) is int}
            if any(key.rpartition(".")[0] == path and key not in self._made for key in changed):
                settings[path] = {n: each for n, each in now.items() if type(each) in (int, float) and n not in new}
        numbers = {path: each for path, each in numbers.items() if each}
        stored: dict[str, Any] = {"buffer_numbers": numbers, "buffer_settings": settings, "buffer_views": moved}
        stored["unmoved_views"] = {key: view for key, view in views.items() if view and key not in moved}
        stored["unset_buffers"] = {key: key in self._made for key, each in buffers.items() if each is None}
        return {"unsaved_buffers": changed if is_kept else None, **stored}

    def restore(self, saved: SavedState) -> None:
        self._start()
        modules = by_uncompiled_name(self._module.named_modules())
        if (buffers := saved.shared["ranks"][0]["unsaved_buffers"]) is None:
            saved.inexact("the buffers with `persistent=False` were too large to keep. Make them persistent")
            return
        device, wanted = self._run.trainer.strategy.root_device, _still_valid(saved, modules)
        skipped = buffers.keys() - wanted.keys()
        views = {k: each for k, each in saved.own["buffer_views"].items() if k not in skipped and _has_room(modules, k)}
        make_views(self._unmade(saved.own["unmoved_views"], wanted) | views, self._module, device)
        own, unset = by_uncompiled_name(saved.own["module"]["buffers"].items()), saved.own["unset_buffers"]
        cleared = [key for key, had_value in unset.items() if (had_value or key in wanted) and _has_room(modules, key)]
        for key, buffer in (wanted | dict.fromkeys(cleared)).items():
            path, _, name = key.rpartition(".")
            if key.lstrip(".") in own and name in modules[path]._buffers and not unset.get(key):
                continue  # `ModuleState` has this rank's value. Rank 0's may not fit a view.
            if buffer is None:
                modules[path].register_buffer(name, None, persistent=False)
            else:
                set_buffer(modules[path], name, buffer, device)
        for path in {key.rpartition(".")[0] for key in (*wanted, *own)} & modules.keys():
            vars(modules[path]).update(saved.own["buffer_numbers"].get(path, {}))

    def _unmade(self, views: dict[str, View], changed: Container[str]) -> dict[str, View]:
        """The views of changed memory that the sanity check made. A resume in mid-epoch has none."""
        unset = {key for key, each in _buffers_of(_owners(self._module)).items() if each is None}
        return {
            key: each for key, each in views.items() if key in unset and (key in changed or each["base"] in changed)
        }


def _still_valid(saved: SavedState, modules: dict[str, nn.Module]) -> dict[str, Any]:
    """Rank 0's buffers. One created during training may be a cache of settings that the user has since changed."""
    stored, valid = saved.shared["ranks"][0], {}
    for key in (key for key in stored["unsaved_buffers"] if _has_room(modules, key)):
        path = key.rpartition(".")[0]
        settings = stored["buffer_settings"].get(path, {}).items()
        if other := [name for name, then in settings if vars(modules[path]).get(name) != then]:
            saved.inexact(f"the buffer {key.lstrip('.')!r} is made anew, since {listed(other)} has changed")
        else:
            valid[key] = stored["unsaved_buffers"][key]
    return valid


def _as_int(value: Any, first: Any) -> Any:
    """A length that began as an int may have become a tensor, as in the dynamic RoPE of transformers."""
    is_length = type(first) is int and has_digest(value) and not value.dim() and value.dtype == torch.int64
    return int(value) if is_length else value


def _has_room(modules: dict[str, nn.Module], key: str) -> bool:
    path, _, name = key.rpartition(".")
    return path in modules and (name in modules[path]._buffers or not hasattr(modules[path], name))


def _owners(root: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    return by_uncompiled_name(modules_where(root, attrgetter("_non_persistent_buffers_set")).items()).items()


def unsaved_buffers_of(root: nn.Module) -> dict[str, torch.Tensor]:
    """The dense ones."""
    return {key: each for key, each in _buffers_of(_owners(root)).items() if has_digest(each)}


def _buffers_of(owners: Iterable[tuple[str, nn.Module]]) -> dict[str, Any]:
    return {
        f"{path}.{name}": buffer
        for path, module in owners
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and (buffer is None or can_be_kept(buffer))
    }
