"""An epoch's order of samples over all ranks, for loaders where it does not depend on the number of ranks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_ckpt_hooks.torch_state.loader_parts import length_of
from lightning_ckpt_hooks.torch_state.skipping import has_indices


class GlobalOrder:
    """The ranks take samples round-robin, so together they have always seen a prefix of this order."""

    def __init__(self, loader: Any) -> None:
        batcher = loader.batch_sampler
        self._loader, self._batcher = loader, batcher
        self._sampler: Any = batcher.sampler
        self._distributed = isinstance(self._sampler, DistributedSampler)
        self._rank: int = self._sampler.rank if self._distributed else 0
        self._ranks: int = self._sampler.num_replicas if self._distributed else 1
        self.samples = len(self._sampler.dataset if self._distributed else self._sampler)
        self.batch_size: int = batcher.batch_size * self._ranks

    @classmethod
    def of(cls, loader: Any, world_size: int) -> "GlobalOrder | None":
        batcher: Any = loader.batch_sampler if has_indices(loader) else None
        if type(batcher) is not BatchSampler:
            return None
        sampler: Any = batcher.sampler
        kind = type(sampler)
        if kind is DistributedSampler:
            return cls(loader) if length_of(sampler.dataset) is not None else None
        each_once = kind is SequentialSampler or (kind is RandomSampler and not sampler.replacement)
        return (
            cls(loader)
            if each_once and world_size == 1 and length_of(sampler) == length_of(loader.dataset) is not None
            else None
        )

    def recipe(self, start: dict[str, Any]) -> dict[str, Any] | None:
        """Plain data from which any loader can make this epoch's order. `start` has the random states at its start."""
        if self._distributed:
            sampler = self._sampler
            return {"shuffle": bool(sampler.shuffle), "seed": int(sampler.seed), "epoch": int(sampler.epoch)}
        if isinstance(self._sampler, SequentialSampler):
            return {"shuffle": False, "seed": 0, "epoch": 0}
        if self._sampler.generator is not None or "at_first" not in start or type(self._loader) is not DataLoader:
            return None
        return {"shuffle": True, "seed": self._seed_drawn(start), "epoch": 0}

    def _seed_drawn(self, start: dict[str, Any]) -> int:
        """The seed that a `RandomSampler` draws at its first read.

        With workers, that read happens in `iter(loader)`, and new workers draw their base seed before it.
        """
        workers, draws = self._loader.num_workers > 0, torch.Generator()
        draws.set_state(start["at_iter" if workers else "at_first"]["torch"])
        seed = torch.empty((), dtype=torch.int64, device="cpu")
        if workers and not start["warm"] and self._loader.generator is None:
            seed.random_(generator=draws)
        return int(seed.random_(generator=draws))

    def count_batches_after(self, seen: int) -> int:
        return len(self._batched(range(self._share_after(seen))))

    def batches_after(self, seen: int, recipe: dict[str, Any]) -> list[list[int]]:
        """This rank's batches of the samples that are left, padded as the sampler pads."""
        indices: Any = range(self.samples)
        whole: Any = DistributedSampler(indices, num_replicas=1, rank=0, shuffle=recipe["shuffle"], seed=recipe["seed"])
        whole.set_epoch(recipe["epoch"])
        rest = list(whole)[seen:]
        own = (rest[(self._rank + self._ranks * turn) % len(rest)] for turn in range(self._share_after(seen)))
        return list(self._batched(own))

    def _share_after(self, seen: int) -> int:
        share: float = max(self.samples - seen, 0) / self._ranks
        return math.floor(share) if self._distributed and self._sampler.drop_last else math.ceil(share)

    def _batched(self, indices: Iterable[int]) -> BatchSampler:
        return BatchSampler(indices, self._batcher.batch_size, self._batcher.drop_last)
