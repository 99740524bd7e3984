"""Make a loader start in mid-epoch, without loading the samples before."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt_hooks.torch_state.loader_parts import set_warm, with_fields


def has_indices(loader: Any) -> bool:
    """Whether each batch comes from one draw of the loader's sampler."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__.__module__.split(".")[0] in ("torch", "torchdata")


class _Indices:
    """A sampler that, once, passes over its first `skip` draws. Until `skip` is set it is empty."""

    def __init__(self, sampler: Any) -> None:
        self.skip: int | None = None
        self.instead: list[Any] | None = None
        """The draws of that one pass, if they are not the sampler's."""
        self._sampler = sampler
        self._current: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.skip is None:
            return iter(())
        self._current = iter(self._sampler if self.instead is None else self.instead)
        return self._rest(self._current)

    def _rest(self, draws: Iterable[Any]) -> Iterator[Any]:
        self.catch_up()
        yield from draws

    def catch_up(self) -> None:
        deque(itertools.islice(self._current, self.skip), maxlen=0)
        self.skip, self.instead = 0, None


@contextmanager
def skipping(loader: Any, skips: bool) -> Iterator[_Indices]:
    name = "sampler" if getattr(loader, "batch_sampler", None) is None else "batch_sampler"
    indices = _Indices(getattr(loader, name, None))
    if skips:
        set_warm(loader, False)
    with with_fields(loader, {name: indices} if skips else {}):
        yield indices
