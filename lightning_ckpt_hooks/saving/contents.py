"""What each file of a plan holds, and the fewest writes that serve them all."""

from typing import Any

from lightning_ckpt_hooks.directory.commit import Output
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.validated.kept import validated_weights
from lightning_ckpt_hooks.torch_state.digests import Known
from lightning_ckpt_hooks.torch_state.submodules import select


def outputs_of(run: Run, plan: SavePlan, checkpoint: dict[str, Any]) -> list[Output]:
    weights = validated_weights(run.trainer) if plan.exports and not plan.gathered else {}
    outputs: list[Output] = []
    shared: dict[tuple[bool, bool, int], Output] = {}
    known_now: Known = {}
    # Whole files first: after a kill, a name that is missing gets the content of one that is there.
    for saver, request, target in sorted(plan.files, key=lambda each: not each.saver.options.with_frozen):
        options, kept = saver.options, plan.kept if plan.kept and plan.kept.serve(request) else None
        known = kept.known if kept else known_now
        if (path := request.submodule) is not None and plan.gathered:
            outputs.append(Output(plan.gathered[path, options.with_frozen], [target]))
            continue
        if path is not None:
            part = select(run.trainer.lightning_module, path, kept.snapshot if kept else weights)
            part = part if options.with_frozen else run.use(FrozenWeights).slim_export(part, path, known)
            outputs.append(Output(part, [target]))
            continue
        content = plan.kept_checkpoint if kept and plan.kept_checkpoint else checkpoint
        variant = options.with_optimizer, options.with_frozen, id(content)
        if variant not in shared:
            content = content if options.with_optimizer else without_optimizer(content)
            if not (options.with_frozen or target.entry.delegated):
                content = run.use(FrozenWeights).slim_checkpoint(content, known)
            shared[variant] = Output(None if target.entry.delegated else content, [])
            outputs.append(shared[variant])
        shared[variant].targets.append(target)
    return outputs


def without_optimizer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
