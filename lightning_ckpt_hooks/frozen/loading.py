"""Load a file that leaves out frozen parameters: the module must have them already."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.formats.left_out import note_in, sections_of
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.digests import digests, dtype_of, has_digest
from lightning_ckpt_hooks.torch_state.shards import whole_digests
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, uncompiled


def differing(note: Mapping[str, str], own: Mapping[str, Any]) -> list[str]:
    """The keys whose tensor in `own` is missing, or is not the one that was left out."""
    found: dict[str, str] = {}
    for dtype in set(map(dtype_of, note.values())):  # Lightning casts a module only after it has loaded it.
        alike = (key for key, digest in note.items() if dtype_of(digest) == dtype)
        found |= digests({key: own[key] for key in alike if has_digest(own.get(key))}, dtype)
    return [key for key, digest in note.items() if found.get(key) != digest]


def differing_shards(note: Mapping[str, str], own: Mapping[str, Any]) -> list[str]:
    """`differing`, for a sharded model. A collective."""
    found = whole_digests({key: own[key] for key in note if key in own}, {key: dtype_of(note[key]) for key in note})
    return [key for key, digest in note.items() if found.get(key) != digest]


def other_frozen_weights(source: str, keys: list[str]) -> ValueError:
    return ValueError(
        f"{source} was saved with `save_frozen=False`, and this model's frozen weights are not those that it left out: "
        f"{listed(keys)}. Load it into a model that is newly built as that run built its own: from the same "
        "pretrained weights, or with the same seed."
    )


class FrozenLoading:
    """Fills the module's own tensors in, so that Lightning and all hooks see a whole checkpoint."""

    def __init__(self, run: Run) -> None:
        self._run, self._module = run, run.trainer.lightning_module
        self._suppliers: list[Callable[[], object]] = []
        self._on_all_ranks = False
        run.on(Event.LOAD_CHECKPOINT, self._load, Order.SAVE)
        run.on(Event.READ_CHECKPOINT, self._read, Order.EXIT)

    def add_supplier(self, supply: Callable[[], object]) -> None:
        """`supply` loads the run's initial weights, which may include the frozen ones. All ranks call it."""
        self._suppliers.append(supply)

    def supply(self) -> bool:
        """Returns whether there was anything to load."""
        for supply in self._suppliers:
            supply()
        return bool(self._suppliers)

    def _load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        self._on_all_ranks = True
        try:
            load()
        finally:
            self._on_all_ranks = False

    def _read(self, read: Callable[[], Any], path: Any) -> Any:
        checkpoint = read()
        if not (note := note_in(checkpoint)):
            return checkpoint
        ranks = self._run.ranks if self._on_all_ranks else Ranks(1)
        compare = partial(ranks.on_each, lambda: self._differing(note))
        if (by_rank := compare())[0] and self._on_all_ranks and self.supply():
            by_rank = compare()
        if by_rank[0]:
            raise other_frozen_weights(str(path), by_rank[0])
        own = {key: each.detach() for key, each in self._own(note).items()}
        for key in sorted(set().union(*by_rank)):  # Ranks with seeds of their own have trained on rank 0's weights.
            own[key] = ranks.broadcast(own[key].cpu() if ranks.is_global_zero else None)
        for weights in sections_of(checkpoint).values():
            weights.update(own)
        return checkpoint

    def _own(self, note: Mapping[str, str]) -> dict[str, Any]:
        parameters = by_uncompiled_name(self._module.named_parameters(remove_duplicate=False))
        return {key: parameters[uncompiled(key)] for key in note if uncompiled(key) in parameters}

    def _differing(self, note: Mapping[str, str]) -> list[str]:
        own = self._own(note)
        return [key for key in differing(note, own) if key in own or self._module.strict_loading]
