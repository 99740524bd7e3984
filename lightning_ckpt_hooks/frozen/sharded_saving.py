"""Whether a sharded parameter is still as it was built, without gathering it at each save."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.shards import local_digests, sharded_weights, whole_digests

_as_built: "weakref.WeakKeyDictionary[nn.Module, dict[str, list[str]]]" = weakref.WeakKeyDictionary()
"""The digests of this rank's parts."""


class ShardsAsBuilt:
    """All ranks call its methods together."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._ranks, self._module = run.trainer, run.ranks, run.trainer.lightning_module

    def note(self, names: Collection[str]) -> dict[str, str]:
        """Record this rank's shards. Returns the unsharded digests, which do not depend on the world size."""
        weights = sharded_weights(self._trainer.strategy.model or self._module, self._module, None).own
        own = {name: value for name, value in weights.items() if name in names}
        _as_built.setdefault(self._module, {}).update(local_digests(own))
        return self._ranks.broadcast(whole_digests(own))

    def unchanged(self, weights: Mapping[str, Any]) -> set[str]:
        """Those of the names whose parts are unchanged on all ranks."""
        built = _as_built.get(self._module, {})
        own = {name for name, found in local_digests(weights).items() if found == built.get(name)}
        return own.intersection(*self._ranks.gather(own))
