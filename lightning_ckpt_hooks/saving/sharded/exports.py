"""Gather the whole tensors of the submodules that are to be exported, one at a time."""

from collections import OrderedDict
from typing import Any

from lightning_ckpt_hooks.formats.left_out import weights_without
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.torch_state.copies import copied_to
from lightning_ckpt_hooks.torch_state.shards import gathered, sharded_weights
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, uncompiled

Gathered = dict[tuple[str, bool], dict[str, Any]]
"""Each export's content, by its submodule and by whether it has the frozen weights."""


def gather_exports(run: Run, plan: SavePlan) -> Gathered:
    """All ranks call this."""
    wanted = dict.fromkeys((str(request.submodule), saver.options.with_frozen) for saver, request in plan.exports)
    return {(path, with_frozen): _gather(run, path, with_frozen=with_frozen) for path, with_frozen in wanted}


def _gather(run: Run, path: str, *, with_frozen: bool) -> dict[str, Any]:
    root = run.trainer.lightning_module
    prefix, own, _ = sharded_weights(run.trainer.strategy.model or root, root, path)
    note = {} if with_frozen else run.use(FrozenWeights).unchanged({prefix + key: own[key] for key in own}, {})
    module = find_submodule(root, path)[1]
    part: Any = OrderedDict()
    copies: dict[object, Any] = {}
    ties = {uncompiled(name): id(each) for name, each in module.named_parameters(remove_duplicate=False)}
    for key, value in own.items():
        if prefix + key in note:
            continue
        if (tie := ties.get(key, key)) not in copies:
            whole = gathered(value)
            copies[tie] = copied_to(whole, "cpu") if run.is_global_zero else None
        part[key] = copies[tie]
    # Some layers refuse a state dict without their version.
    part._metadata = {uncompiled(name): {"version": each._version} for name, each in module.named_modules()}
    return weights_without(part, {key.removeprefix(prefix): digest for key, digest in note.items()})
