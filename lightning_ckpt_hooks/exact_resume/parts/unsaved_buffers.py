"""Buffers with `persistent=False` that training changes, such as a memory bank. No state dict holds them."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.buffers import set_buffer, views_among
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attributes import own_fields
from lightning_ckpt_hooks.torch_state.digests import digests, has_digest
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, modules_where


class UnsavedBuffers(ResumePart):
    """Rank 0 saves these buffers. `ModuleState` saves those of other ranks where they differ."""

    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._first: dict[str, str] = {}
        self._first_views: set[str] = set()
        self._first_fields: dict[str, dict[str, Any]] | None = None
        run.on(Event.EPOCH_START, self._start, Order.TRACK)

    def _start(self) -> None:
        """After `on_train_start`, which runs in every launch."""
        if self._first_fields is None:
            self._first = digests(unsaved_buffers_of(self._module)) if self._run.is_global_zero else {}
            self._first_views = self._views()
            self._first_fields = {path: own_fields(each) for path, each in _owners(self._module)}

    def _views(self) -> set[str]:
        return views_among(unsaved_buffers_of(self._module), self._module)

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        return {}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        """The changed buffers, and their modules' int attributes, such as a queue's position or a cache's length."""
        owners = _owners(self._module)
        buffers = _buffers_of(owners) if self._run.is_global_zero else {}
        # Views that training has given memory of their own. A new launch builds them as views again.
        parted = self._first_views - self._views() if self._first_views else set()
        names = (name for name, now in digests(buffers).items() if now != self._first.get(name) or name in parted)
        changed = {name: buffers[name].detach() for name in names}
        is_kept = sum(each.nbytes for each in changed.values()) <= MAX_BYTES
        numbers, settings = {}, {}
        for path, module in owners:
            now, first = own_fields(module), (self._first_fields or {}).get(path, {})
            new = {name: each for name, each in now.items() if each is not first.get(name)}
            # Do not save a cache's length if part of that cache is a plain tensor, which is not saved.
            if module is self._module or not any(isinstance(each, torch.Tensor | tuple) for each in new.values()):
                numbers[path] = {name: each for name, each in new.items() if type(each) is int}
            if any(key.rpartition(".")[0] == path and key not in self._first for key in changed):
                settings[path] = {n: each for n, each in now.items() if type(each) in (int, float) and n not in new}
        numbers = {path: each for path, each in numbers.items() if each}
        stored = {"buffer_numbers": numbers, "buffer_settings": settings, "parted_buffers": sorted(parted)}
        return {"unsaved_buffers": changed if is_kept else None, **stored}

    def restore(self, saved: SavedState) -> None:
        self._start()
        stored, modules = saved.shared["ranks"][0], by_uncompiled_name(self._module.named_modules())
        for key in self._first_views.intersection(saved.own["parted_buffers"]):
            path, _, name = key.rpartition(".")
            setattr(modules[path], name, getattr(modules[path], name).clone(memory_format=torch.contiguous_format))
        if (buffers := stored["unsaved_buffers"]) is None:
            saved.inexact("the buffers with `persistent=False` were too large to keep. Make them persistent")
            return
        device, restored = self._run.trainer.strategy.root_device, set()
        for key, buffer in buffers.items():
            path, _, name = key.rpartition(".")
            if path not in modules or (name not in modules[path]._buffers and hasattr(modules[path], name)):
                continue
            # A buffer created during training may be a cache of settings that the user has since changed.
            settings = stored["buffer_settings"].get(path, {}).items()
            if other := [name for name, then in settings if vars(modules[path]).get(name) != then]:
                saved.inexact(f"the buffer {key.lstrip('.')!r} is made anew, since {listed(other)} has changed")
                continue
            set_buffer(modules[path], name, buffer, device)
            restored.add(path)
        for path, numbers in saved.own["buffer_numbers"].items():
            if path in restored:
                vars(modules[path]).update(numbers)


def _owners(root: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    return by_uncompiled_name(modules_where(root, attrgetter("_non_persistent_buffers_set")).items()).items()


def unsaved_buffers_of(root: nn.Module) -> dict[str, torch.Tensor]:
    return _buffers_of(_owners(root))


def _buffers_of(owners: Iterable[tuple[str, nn.Module]]) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": buffer
        for path, module in owners
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None and has_digest(buffer)
    }
