"""Our dumps under ModelParallelStrategy. Its own would wait for a copy of each shard to the CPU.

torch's functions for sharded state dicts only rename keys here, but take longer than the copy of the shards.
So the first dump learns the names from them, and later ones use those while the model stays as it is.
"""

from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.dumper import Dumper
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


class DeviceDumps:
    def __init__(self, run: Run) -> None:
        self._trainer, self._dumper = run.trainer, run.use(Dumper)
        self._keys: tuple[list[str], list[str]] | None = None
        """The module's own keys, and torch's for them."""
        self._names: dict[int, tuple[list[list[int]], dict[int, str]]] = {}
        """By the id of an optimizer: the ids of its weights, and for each index in its state dict, a name."""
        run.on(Event.DUMP_WEIGHTS, self._weights)
        run.on(Event.DUMP_OPTIMIZER, self._optimizer)

    @property
    def _model(self) -> Any:
        return self._trainer.strategy.model

    def _weights(self, stock: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not self._dumper.is_dumping:
            return stock()
        own = self._model.state_dict()
        if self._keys and self._keys[0] == list(own):
            return dict(zip(self._keys[1], own.values(), strict=True))
        weights, plain = get_model_state_dict(self._model), list(map(uncompiled, own))
        self._keys = (list(own), plain) if sorted(plain) == sorted(weights) else None
        return weights

    def _optimizer(self, stock: Callable[[], dict[str, Any]], optimizer: Any) -> dict[str, Any]:
        if not self._dumper.is_dumping or isinstance(optimizer, lightning_classes("core.optimizer.LightningOptimizer")):
            return stock()
        own, weights = optimizer.state_dict(), [list(map(id, group["params"])) for group in optimizer.param_groups]
        known, names = self._names.get(id(optimizer), (None, {}))
        is_usual = own.keys() == {"state", "param_groups"} and own["state"] and own["state"].keys() <= names.keys()
        if known == weights and is_usual:
            groups = [{**group, "params": [names[each] for each in group["params"]]} for group in own["param_groups"]]
            return {"state": {names[each]: state for each, state in own["state"].items()}, "param_groups": groups}
        named: dict[str, Any] = get_optimizer_state_dict(self._model, optimizer)
        indices, found = ([each for group in dump["param_groups"] for each in group["params"]] for dump in (own, named))
        self._names[id(optimizer)] = weights, dict(zip(indices, found, strict=True))
        return named
