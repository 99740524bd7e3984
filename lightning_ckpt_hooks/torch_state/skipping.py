"""See the indices that a loader draws, and make it start in mid-epoch without loading the samples before."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt_hooks.torch_state.loader_parts import is_warm, with_fields

END: Any = object()
Detour = Callable[[Iterator[Any], Callable[[], Iterator[Any]]], Iterator[Any]]
"""Gets a pass over the sampler, and a way to start another. Returns the draws that are to be loaded."""


def has_indices(loader: Any) -> bool:
    """Whether each batch comes from one draw of the loader's sampler."""
    if not isinstance(loader, DataLoader) or not {"dataset", "sampler", "batch_sampler"} <= vars(loader).keys():
        return False
    is_torchs = type(loader).__iter__.__module__.split(".")[0] in ("torch", "torchdata")
    return is_torchs and not isinstance(loader.dataset, IterableDataset)


def index_sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def give_persistent_workers(loader: Any, sampler: Any) -> None:
    """Their iterator keeps the sampler that it was made with."""
    if is_warm(loader):
        loader._iterator._index_sampler = sampler


def rest_of(items: Iterator[Any]) -> Iterator[Any]:
    """A `for` loop would call `iter` once more, and what is its own iterator may start again at that."""
    while (item := next(items, END)) is not END:
        yield item


class IndexTap:
    """Stands in for the sampler while a loader makes its iterator. The sampler gets the same calls as without it."""

    def __init__(self, loader: Any, on_draw: Callable[[Any], None]) -> None:
        self._loader, self._on_draw = loader, on_draw
        self._is_shut = False
        self.detour: Detour | None = None
        """For the next pass that is read."""
        self._draws: Iterator[Any] = iter(())

    @contextmanager
    def in_place(self) -> Iterator[None]:
        loader = self._loader
        self._sampler = index_sampler_of(loader)
        give_persistent_workers(loader, self)
        with with_fields(loader, {"sampler" if loader.batch_sampler is None else "batch_sampler": self}):
            yield

    @contextmanager
    def shut(self) -> Iterator[None]:
        """In the block it is empty, and the sampler is left alone."""
        self._is_shut = True
        try:
            yield
        finally:
            self._is_shut = False

    def plan_detour(self, detour: Detour) -> None:
        self.detour = detour

    def remove(self) -> None:
        if has_indices(self._loader):
            give_persistent_workers(self._loader, index_sampler_of(self._loader))
        self._draws, self._on_draw, self.detour = iter(()), lambda _: None, None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._is_shut:
            return iter(())
        self._draws = iter(self._sampler)
        return self._read()

    def take_detour(self) -> None:
        """Workers take it as they start. Without any, this does so ahead of the first batch."""
        if detour := self.detour:
            self.detour = None
            self._draws = detour(self._draws, lambda: iter(self._sampler))

    def _read(self) -> Iterator[Any]:
        self.take_detour()
        for draw in rest_of(self._draws):
            self._on_draw(draw)
            yield draw
