"""See the indices that a loader draws, and make it start in mid-epoch without loading the samples before."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt_hooks.torch_state.loader_parts import is_warm, with_fields

END: Any = object()
Skip = Callable[[Iterator[Any], Callable[[], Iterator[Any]]], Iterator[Any]]
"""Takes the sampler's iterator, and a function that starts a new one. Returns the indices that are to be loaded."""


def has_indices(loader: Any) -> bool:
    """Whether each batch comes from one draw of the loader's sampler."""
    if not isinstance(loader, DataLoader) or not {"dataset", "sampler", "batch_sampler"} <= vars(loader).keys():
        return False
    is_torchs = type(loader).__iter__.__module__.split(".")[0] in ("torch", "torchdata")
    return is_torchs and not isinstance(loader.dataset, IterableDataset)


def index_sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def give_persistent_workers(loader: Any, sampler: Any) -> None:
    """Replace the sampler in the persistent workers' iterator, which keeps the one that it was made with."""
    if is_warm(loader):
        loader._iterator._index_sampler = sampler


def rest_of(items: Iterator[Any]) -> Iterator[Any]:
    """Iterate without calling `iter` again, which restarts some objects that are their own iterator."""
    while (item := next(items, END)) is not END:
        yield item


class IndexTap:
    """Stands in for the sampler while a loader makes its iterator. The sampler gets the same calls as without it."""

    def __init__(self, loader: Any, on_draw: Callable[[Any], None]) -> None:
        self._loader, self._on_draw = loader, on_draw
        self._is_empty = False
        self.skip: Skip | None = None
        """Applied to the next pass that is read."""
        self._draws: Iterator[Any] = iter(())

    @contextmanager
    def in_place(self) -> Iterator[None]:
        loader = self._loader
        self._sampler = index_sampler_of(loader)
        give_persistent_workers(loader, self)
        with with_fields(loader, {"sampler" if loader.batch_sampler is None else "batch_sampler": self}):
            yield

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """In the block, the tap yields nothing and does not iterate the sampler."""
        self._is_empty = True
        try:
            yield
        finally:
            self._is_empty = False

    def plan_skip(self, skip: Skip) -> None:
        self.skip = skip

    def remove(self) -> None:
        if has_indices(self._loader):
            give_persistent_workers(self._loader, index_sampler_of(self._loader))
        self._draws, self._on_draw, self.skip = iter(()), lambda _: None, None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._is_empty:
            return iter(())
        self._draws = iter(self._sampler)
        return self._read()

    def apply_skip(self) -> None:
        """Workers trigger the skip as they start. Without workers, call this before the first batch."""
        if skip := self.skip:
            self.skip = None
            self._draws = skip(self._draws, lambda: iter(self._sampler))

    def _read(self) -> Iterator[Any]:
        self.apply_skip()
        for draw in rest_of(self._draws):
            self._on_draw(draw)
            yield draw
