"""What this launch's scores are taken on, as far as the Trainer shows it."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DistributedSampler

from lightning_ckpt_hooks.formats.metadata import Measure
from lightning_ckpt_hooks.metrics.training import TrainingValues
from lightning_ckpt_hooks.policy.scores import Observation
from lightning_ckpt_hooks.run.run import Run


def measure_of(run: Run, name: str, seen: Observation) -> Measure:
    """Another world size or batch size leaves it as it is."""
    trainer, loaders = run.trainer, run.loaders
    if seen.kind == "validation":
        is_whole = all(map(loaders.evaluates_all_of, range(len(loaders.evaluation))))
        sizes = [_samples(each, trainer.world_size) for each in loaders.evaluation]
        is_fixed = all(sizes) and not trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return Measure(None if is_whole else trainer.limit_val_batches, sum(sizes) if is_fixed else None)
    recorder = run.use(TrainingValues).recorder
    if name in recorder.names_over_batches() and seen.kind == "epoch":
        return Measure(_limit(trainer.limit_train_batches))
    if seen.kind == "batch" or name in seen.counters or name in recorder.names():
        return Measure()
    return Measure(_limit(trainer.limit_val_batches))  # A hook may have worked it out from the validation's outputs.


def _limit(batches: float) -> float | None:
    return None if not batches or (isinstance(batches, float) and batches == 1) else batches


def _samples(loader: Any, world_size: int) -> int:
    """0 where a rank sees only its own share."""
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        return sized_len(sampler.dataset) or 0
    return (sized_len(sampler) or 0) if world_size == 1 else 0
