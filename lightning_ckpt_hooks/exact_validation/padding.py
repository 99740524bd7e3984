"""The samples that a `DistributedSampler` repeats so that all ranks get equally many, and a pass without them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_ckpt_hooks.torch_state.loader_parts import with_fields
from lightning_ckpt_hooks.torch_state.skipping import give_persistent_workers, has_indices

_DEEPEST_WRAPPING = 8
_KNOWN_PACKAGES = "torch", "torchdata", "lightning", "lightning_fabric"
"""The samplers of these packages put the padding last."""


@dataclass(frozen=True)
class Padding:
    loader: Any
    sampler: Any

    @classmethod
    def of(cls, loader: Any) -> "Padding | None":
        """None unless a `DistributedSampler` shares the loader's samples out."""
        if not isinstance(loader, DataLoader) or not hasattr(loader, "batch_sampler"):
            return None
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for _ in range(_DEEPEST_WRAPPING):  # Some batch samplers name themselves as their sampler.
            if isinstance(sampler, DistributedSampler):
                return cls(loader, sampler) if {"dataset", "total_size", "rank"} <= vars(sampler).keys() else None
            sampler = getattr(sampler, "sampler", None)
        return None

    @property
    def samples(self) -> int:
        return len(self.sampler.dataset)

    @property
    def own_samples(self) -> int:
        return len(range(self.sampler.rank, self.samples, self.sampler.num_replicas))

    @property
    def repeats(self) -> int:
        """Over all ranks."""
        return int(max(self.sampler.total_size - self.samples, 0))

    @property
    def drops_samples(self) -> bool:
        """Whether `drop_last` makes the ranks evaluate another number of samples than one process would."""
        batcher, ranks = self.loader.batch_sampler, self.sampler.num_replicas
        size = batcher.batch_size if type(batcher) is BatchSampler and batcher.drop_last else 1
        evaluated = self.sampler.total_size // ranks // size * size * ranks
        return bool(evaluated != self.samples // size * size and (size > 1 or evaluated < self.samples))

    @property
    def batch_size(self) -> int:
        return 1 if self.loader.batch_sampler is None else int(self.loader.batch_sampler.batch_size)

    @property
    def last_batch_size(self) -> int:
        return (len(self.sampler) - 1) % self.batch_size + 1

    def why_it_stays(self) -> str | None:
        """Why this loader's padding cannot be dropped, or None. The same on all ranks."""
        batcher = self.loader.batch_sampler
        direct: Any = self.loader.sampler if batcher is None else getattr(batcher, "sampler", None)
        if not has_indices(self.loader):
            return f"{type(self.loader).__name__} has its own way to iterate"
        for each in [direct] if batcher is None else [batcher, direct]:
            if each.__iter__.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
                return f"{type(each).__name__} has its own order of samples"
        if direct is not self.sampler:
            return "another sampler wraps the DistributedSampler"
        return "`drop_last` asks for batches of one size" if batcher is not None and batcher.drop_last else None

    def batches(self, may_drop: Callable[[], bool], on_short: Callable[[Callable[[], Any]], None]) -> Iterator[Any]:
        """One pass over the loader. `may_drop` is asked on all ranks, when the last batch is next.

        Before a batch that lacks its last sample, `on_short` gets a way to load the whole one. A rank that has no
        sample of its own keeps its repeat.
        """
        padded = self.own_samples > 0 and self.sampler.rank >= self.sampler.num_replicas - self.repeats
        if not padded or self.last_batch_size == 1:
            return self._choose_ending(iter(self.loader), may_drop, None, padded=padded)
        # Workers prefetch before `may_drop` is asked, so they load both versions of the last batch.
        loader, both = self.loader, _BothEndings(self.loader.batch_sampler)
        give_persistent_workers(loader, both)
        try:
            with with_fields(loader, {"batch_sampler": both}):
                return self._choose_ending(iter(loader), may_drop, on_short, padded=True)
        finally:
            give_persistent_workers(loader, loader.batch_sampler)

    def _choose_ending(
        self,
        batches: Iterator[Any],
        may_drop: Callable[[], bool],
        on_short: Callable[[Any], None] | None,
        *,
        padded: bool,
    ) -> Iterator[Any]:
        yield from itertools.islice(batches, len(self.loader) - 1)
        drops = may_drop() and padded
        short = [next(batches)] if on_short else []
        if drops and on_short:
            on_short(batches.__next__)
        yield from short if drops else batches


@dataclass
class _BothEndings:
    """The last batch comes without its last sample, and then whole."""

    batcher: Any

    def __len__(self) -> int:
        return len(self.batcher) + 1

    def __iter__(self) -> Iterator[list[Any]]:
        *earlier, last = self.batcher
        yield from (*earlier, last[:-1], last)
