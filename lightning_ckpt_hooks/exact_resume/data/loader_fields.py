"""The attributes that training changes in a loader's samplers and datasets, such as a count of epochs or a position."""

import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks.exact_resume.data.field_forms import (
    Forms,
    assign,
    forms_at,
    is_iterator,
    order_of,
    same,
    tag_of,
)
from lightning_ckpt_hooks.exact_resume.fingerprints import fingerprint
from lightning_ckpt_hooks.exact_resume.packing import pack, unpack
from lightning_ckpt_hooks.torch_state.attribute_use import AttributeUse
from lightning_ckpt_hooks.torch_state.attributes import ATOMS, fields_of, holders, is_a, is_users, own_fields
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch
from lightning_ckpt_hooks.torch_state.loader_parts import is_from
from lightning_ckpt_hooks.torch_state.random_state import is_generator
from lightning_ckpt_hooks.torch_state.skipping import has_indices, index_sampler_of

_ABSENT, _ITERATOR = ("absent", 0), ("iterator", 0)
_CONTAINERS = list, tuple, dict, set, deque, np.ndarray, torch.Tensor
_SHUFFLES = {"shuffle", "randperm", "permutation", "sample"}
_OWNERS = "LightningModule", "LightningDataModule", "Callback"
_LONGEST_ORDER, _SHORT = 100_000, 256


class _Holder(NamedTuple):
    thing: Any
    role: str
    """A "sampler", "stream" or "dataset" may be written to. An "other" object, such as an environment, is only read."""


class LoaderFields:
    """Stores no samples: a sampler's containers are stored whole, and a stream's only as a permutation."""

    def __init__(self, loader: Any, *, epochs_only: bool) -> None:
        """`epochs_only` restores only epoch counters, for a loader whose `state_dict` has the rest."""
        self._loader, self.epochs_only = loader, epochs_only
        self._first_items: dict[str, list[Any]] = {}
        self._first_objects: dict[str, Any] = {}
        self._too_large: dict[str, int] = {}
        """The lengths of the containers that could not be packed."""
        self.find_holders()
        self._built = {path: self._form(path, role, value, is_new=True) for path, role, value in self._fields()}
        self._settings = {
            path: zlib.crc32(ascii(form).encode())
            for path, form in self._built.items()
            if self._role_of(path) == "sampler" and not re.search("seed|epoch|rank", path.rpartition(".")[2])
        }

    def find_holders(self) -> None:
        loader, found = self._loader, {}
        if has_indices(loader):
            own = holders({"sampler": index_sampler_of(loader)}, lambda each: each is not loader.dataset)
            owned = tuple(f"{path}." for path, each in own.items() if is_a(each, *_OWNERS))
            found = {p: _Holder(each, "other" if f"{p}.".startswith(owned) else "sampler") for p, each in own.items()}
            datasets = holders(
                {"dataset": loader.dataset, "collate": loader.collate_fn}, lambda each: not is_a(each, *_OWNERS)
            )
            found |= {path: _Holder(each, "dataset") for path, each in datasets.items()}
        else:
            for path, each in holders({"loader": loader}).items():
                is_stream = hasattr(type(each), "__iter__") and not is_a(each, *_OWNERS)
                found[path] = _Holder(each, "stream" if is_stream else "other")
        self._holders = {path: each for path, each in found.items() if not is_from(each.thing, "litdata")}

    @property
    def iterated(self) -> list[Any]:
        """The samplers or streams."""
        found = [each.thing for each in self._holders.values() if each.role in ("sampler", "stream")]
        # A dataset without attributes is not among the holders.
        return found if has_indices(self._loader) else [*found, fields_of(self._loader).get("dataset", self._loader)]

    def generator_ids(self) -> set[int]:
        """The ids of the random generators that may affect the order of samples."""
        self.find_holders()
        return {id(value) for _, role, value in self._fields() if role != "dataset" and is_generator(value)}

    def iterators(self) -> dict[str, Any]:
        fields = ("loader", "stream", self._loader), *self._fields()
        return {path: value for path, role, value in fields if role in ("sampler", "stream") and is_iterator(value)}

    def _fields(self) -> Iterator[tuple[str, str, Any]]:
        dataset = fields_of(self._loader).get("dataset")
        for path, (thing, role) in self._holders.items():
            for name, value in own_fields(thing).items():
                if (value is not dataset or value is None) and name != "_sampler_list":  # Lightning's copy of a pass.
                    yield f"{path}.{name}", role, value

    def _form(self, path: str, role: str, value: Any, *, is_new: bool = False) -> Any:
        kind = type(value)
        if kind in ATOMS and (kind is not str or role == "sampler"):
            return ("nan", 0) if value != value else value
        if kind is str:
            return "opaque", fingerprint(value)
        if issubclass(kind, np.number) or (torch.is_tensor(value) and not value.dim() and value.is_cpu):
            return ("number", packed) if (packed := pack(value)) else ("object", 0)
        if is_new:
            self._first_objects[path] = value
        place = "in place" if self._first_objects.get(path) is value else "new"
        if not issubclass(kind, _CONTAINERS):
            if is_iterator(value):
                return _ITERATOR
            if is_generator(value):
                return "generator", 0
            return "object", int(role == "dataset" and place == "new")  # Swapped, as a shard's open file is.
        size = len(value) if getattr(value, "ndim", 1) else 0
        if role == "sampler" and size < self._too_large.get(path, size + 1):
            if packed := pack(value):
                return f"packed {place}", packed
            if size > _SHORT:
                self._too_large[path] = size
        if role == "stream" and kind is list and len(value) <= _LONGEST_ORDER:
            if is_new:
                self._first_items[path] = list(value)
            if order := order_of(value, self._first_items.get(path, [])):
                return f"order {place}", order
        return f"opaque {place}", fingerprint(value)

    def changed(self) -> Forms:
        """The attributes that have changed since the loader was built."""
        forms = ((path, self._form(path, role, value)) for path, role, value in self._fields())
        return {path: form for path, form in forms if form != self._built.get(path, _ABSENT)}

    def stored(self, moments: Mapping[str, Forms]) -> dict[str, Any]:
        """What `changed` gave at some moments, and all that a later launch needs to compare with."""
        changed = dict.fromkeys(path for forms in moments.values() for path in forms)
        built = {path: self._built.get(path, _ABSENT) for path in changed}
        settings = {path: each for path, each in self._settings.items() if path not in built}
        numbers = {"constants": self._constants(but=built), "dataset": self._dataset_numbers(but=built)}
        return {**moments, "built": built, "settings": settings, **numbers}

    def _dataset_numbers(self, but: Forms) -> dict[str, int]:
        fields = (each for each in self._fields() if each[1] == "dataset" and each[0] not in but)
        return {path: value for path, _, value in fields if type(value) is int and not re.search("seed|epoch", path)}

    def has_other_dataset(self, stored: dict[str, Any]) -> bool:
        """Whether an int in a map-style dataset, which may be an offset, differs from the saved one."""
        now = self._dataset_numbers(but={})
        return any(now.get(path, then) != then for path, then in stored["dataset"].items())

    def _constants(self, but: Forms) -> dict[str, int]:
        """The ints in the user's sampler or stream, or in a datamodule that it reads. One may be a position."""
        return {
            path: value
            for path, role, value in self._fields()
            if type(value) is int and path not in but and "seed" not in path
            if is_users(type(holder := self._holder_of(path))) and not isinstance(holder, DataLoader)
            if role in ("sampler", "stream") or is_a(holder, "LightningDataModule")
        }

    def _holder_of(self, path: str) -> Any:
        return self._holders[path.rpartition(".")[0]].thing

    def _present(self) -> Forms:
        return {**self._built, **self.changed()}

    def has_other_constants(self, stored: dict[str, Any]) -> bool:
        """Whether one of the `_constants` now differs from both its first and its saved value."""
        now, saved = self._constants(but={}), forms_at(stored, "saved")
        then = {**stored["constants"], **stored["built"]}
        changed = (path for path in then.keys() & now.keys() if now[path] not in (then[path], saved.get(path)))
        return any("epoch" not in path.rpartition(".")[2] for path in changed)

    def was_restored(self, stored: dict[str, Any], since: str) -> bool:
        """Whether the user's code has restored an attribute that changed between the moment `since` and the save."""
        present, earlier, saved = self._present(), forms_at(stored, since), forms_at(stored, "saved")
        ordering = (path for path in saved if self._role_of(path) not in (None, "dataset"))
        return any(
            same(present.get(path), saved[path]) and not same(saved[path], earlier[path], stored["built"][path])
            for path in ordering
        )

    def lost(self, stored: dict[str, Any], by_hooks: set[str], *, after_epoch: bool) -> list[str]:
        """The paths of containers that differ from their saved state, and that the checkpoint does not hold.

        In a dataset, only names in `by_hooks` count, since the others are caches. In a sampler or stream, only an order
        that the next epoch shuffles again.
        """
        present, saved = self._present(), stored["saved"]
        opaque = (path for path, form in saved.items() if tag_of(form) in ("opaque in place", "opaque new"))
        differing = [path for path in opaque if path in present and not same(present[path], saved[path])]
        differing = [path for path in differing if not is_from(self._holder_of(path), "datasets")]  # It seeds by epoch.
        if not differing:
            return []
        search = CodeSearch(self.iterated, (), forwards=False)
        use = AttributeUse(search.functions)
        orders = use.read - use.set_anew if after_epoch and search.names & _SHUFFLES else set()
        by_role = {"dataset": by_hooks, "sampler": orders, "stream": orders}
        names = ((path, path.rpartition(".")[2]) for path in differing if not re.search("(?i)cache|state_dict", path))
        return [path for path, name in names if name in by_role.get(self._role_of(path) or "", ())]

    @property
    def datasets(self) -> list[Any]:
        """The map-style datasets, and the objects that they hold."""
        return [each.thing for path, each in self._holders.items() if path.startswith("dataset")]

    def _role_of(self, path: str) -> str | None:
        holder = self._holders.get(path.rpartition(".")[0])
        return holder and holder.role

    def rewind(self, stored: dict[str, Any], moment: str, *, earlier: str = "saved") -> Forms:
        """Set the attributes to their values at `moment`. Returns the previous values, which `write` can put back.

        An attribute that the user's code has set to some other value is left alone. An object is restored only if all
        its changed attributes can be: a count without the cache that it describes would be wrong.
        """
        present, saved, before = self._present(), forms_at(stored, "saved"), forms_at(stored, earlier)
        changes = (each for name in ("at_iter", "at_first", "saved") for each in stored.get(name, {}).items())
        unkept = [path for path, form in changes if tag_of(form).startswith(("opaque", "object"))]
        blocked = {path.rpartition(".")[0] for path in unkept}
        blocked_for_hooks = {path.rpartition(".")[0] for path in unkept if not self._changes_in_loading(path)}
        # A sampler may have worked its order out from settings that the user has since changed.
        is_stale = any(self._settings.get(path, then) != then for path, then in stored["settings"].items())
        forms = {}
        for path, form in forms_at(stored, moment).items():
            holder, _, name = path.rpartition(".")
            now, role = present.get(path, _ABSENT), self._role_of(path)
            is_number = type(form) in (int, float) or tag_of(form) == "number"
            if not path.startswith("dataset."):  # Skip flags: they often mean "file is open", which is false now.
                is_fit = holder not in blocked and (
                    is_number or not (role == "dataset" or type(form) is bool or is_stale)
                )
            elif self._changes_in_loading(path):  # Only counts: the rest tracks open shards or the like.
                is_fit = holder not in blocked and is_number and name in self._loading.added_to
            else:
                is_fit = holder not in blocked_for_hooks and (is_number or type(form) is bool)
            is_whole = is_fit and not self.epochs_only
            is_unset = same(now, stored["built"][path], saved[path], before[path])
            if role not in (None, "other") and is_unset and (is_whole or (is_number and "epoch" in name)):
                forms[path] = form
        return self.write(forms)

    @cached_property
    def _loading(self) -> AttributeUse:
        return AttributeUse(CodeSearch([self._loader.dataset], (), forwards=False).functions)

    def _changes_in_loading(self, path: str) -> bool:
        """Whether the map-style dataset changes this attribute itself while loading, rather than a hook."""
        name = path.rpartition(".")[2]
        return path.startswith("dataset.") and (
            "cache" in name or name in self._loading.assigned | self._loading.added_to
        )

    def write(self, forms: Forms) -> Forms:
        """Set these attributes. Returns the previous values of those that changed."""
        present, earlier = self._present(), {}
        for path, form in forms.items():
            tag = tag_of(form)
            if same(present.get(path, _ABSENT), form) or not (
                tag in ("", "number") or tag.startswith(("packed", "order"))
            ):
                continue
            if tag.startswith("order"):
                items, places = self._first_items.get(path, []), unpack(form[1])
                if len(items) != len(places):
                    continue
                value = [items[place] for place in places]
            else:
                value = unpack(form[1]) if tag else form
            earlier[path] = present.get(path, _ABSENT)
            assign(self._holder_of(path), path.rpartition(".")[2], value, in_place=not tag.endswith("new"))
        return earlier

    def snapshot(self) -> Forms:
        """The samplers' attributes now. Pass them to `write` to undo later changes."""
        return {path: form for path, form in self._present().items() if self._role_of(path) == "sampler"}
