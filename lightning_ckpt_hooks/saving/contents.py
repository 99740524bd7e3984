"""What each file of a plan holds, and the fewest writes that serve them all."""

from dataclasses import replace
from typing import Any

from lightning_ckpt_hooks.directory.commit import NewFile, Output
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.dumper import Dump
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.plan import PlannedFile, SavePlan
from lightning_ckpt_hooks.saving.pretrained import StandIn
from lightning_ckpt_hooks.saving.validated.kept import validated_weights
from lightning_ckpt_hooks.torch_state.digests import Known
from lightning_ckpt_hooks.torch_state.submodules import find_submodule, select


def outputs_of(run: Run, plan: SavePlan, files: list[PlannedFile], dump: Dump) -> list[Output]:
    """On rank 0."""
    weights = validated_weights(run.trainer) if plan.exports and not dump.gathered else {}
    contents: dict[object, Any] = {}
    names: dict[object, list[NewFile]] = {}
    digests_now: Known = {}
    # Whole files first: after a kill, a name that is missing gets the content of one that is there.
    for file in sorted(files, key=lambda each: not each.saver.options.with_frozen):
        options, path = file.saver.options, file.request.submodule
        kept = dump.kept if dump.kept and file.request.earned_by in dump.kept.scores else None
        digests, has_own_dump = kept.digests if kept else digests_now, bool(kept and dump.kept_checkpoint)
        key = file if path is not None else (options.with_optimizer, options.with_frozen, has_own_dump)
        names.setdefault(key, []).append(plan.new_file(file, run.use(Folders), has_training_weights=not has_own_dump))
        if key in contents:
            continue
        if path is not None and dump.gathered:
            contents[key] = dump.gathered[path, options.with_frozen]
        elif path is not None:
            part = select(run.trainer.lightning_module, path, kept.snapshot if kept else weights)
            contents[key] = part if options.with_frozen else run.use(FrozenWeights).strip_export(part, path, digests)
        elif plan.is_delegated:
            contents[key] = None
        else:
            whole = dump.kept_checkpoint if has_own_dump else dump.checkpoint
            whole = whole if options.with_optimizer else without_optimizer(whole)
            contents[key] = whole if options.with_frozen else run.use(FrozenWeights).strip_checkpoint(whole, digests)
    outputs = {key: Output(content, names[key]) for key, content in contents.items()}
    return [_as_export(run, key, each) if isinstance(key, PlannedFile) else each for key, each in outputs.items()]


def _as_export(run: Run, file: PlannedFile, output: Output) -> Output:
    options, (_, module) = file.saver.options, find_submodule(run.trainer.lightning_module, str(file.request.submodule))
    return replace(output, dtype=options.dtype, save_pretrained=StandIn(module).save if options.as_pretrained else None)


def without_optimizer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
