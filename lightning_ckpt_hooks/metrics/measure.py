"""What this launch's scores are taken on, as far as the Trainer shows it."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DistributedSampler

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.restart import batches_last_validated
from lightning_ckpt_hooks.formats.metadata import KEY, Measure
from lightning_ckpt_hooks.metrics.training import TrainingValues
from lightning_ckpt_hooks.policy.scores import Observation
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part


class Measures:
    """Another world size or batch size leaves a measure as it is, unless it changes what a limit lets through."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._unnoted: float | None = None
        """The limit under which 0.1 or 0.2 has scored this run's files, which they did not note."""
        self._batches_then: int | None = None
        run.keep("unnoted limit", Part(lambda: self._unnoted, self._restore))
        run.on(Event.STATE_LOADED, self._note_batches)

    def of(self, name: str, seen: Observation) -> Measure:
        trainer, recorder = self._trainer, self._run.use(TrainingValues).recorder
        if seen.kind == "validation":
            measure = self._of_validation()
        elif name in recorder.names_over_batches():
            return Measure(_limit(trainer.limit_train_batches) if seen.kind == "epoch" else None)
        elif seen.kind == "batch" or name in seen.counters or name in recorder.step_names():
            return Measure()
        else:  # A hook has worked it out, from the validation's outputs or from training's.
            measure = Measure(_limit(trainer.limit_val_batches) or _limit(trainer.limit_train_batches))
        if self._batches_then == sum(trainer.num_val_batches):
            self._unnoted = measure.limit
        return Measure() if measure.limit and measure.limit == self._unnoted else measure

    def _of_validation(self) -> Measure:
        trainer, loaders = self._trainer, self._run.loaders
        is_whole = all(map(loaders.evaluates_all_of, range(len(loaders.evaluation))))
        limit = None if is_whole else trainer.limit_val_batches
        sizes = [_samples(each, trainer.world_size, limit) for each in loaders.evaluation]
        is_fixed = all(sizes) and not trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return Measure(limit, sum(sizes) if is_fixed else None)

    def _restore(self, limit: float | None) -> None:
        self._unnoted = limit

    def _note_batches(self, checkpoint: dict[str, Any]) -> None:
        if "line" not in checkpoint.get(KEY, {"line": ()}):
            self._batches_then = batches_last_validated(checkpoint)


def _limit(batches: float) -> float | None:
    return None if not batches or (isinstance(batches, float) and batches == 1) else batches


def _samples(loader: Any, world_size: int, limit: float | None) -> int:
    """0 where a rank sees only its own share."""
    sampler, batch_size = getattr(loader, "sampler", None), getattr(loader, "batch_size", None)
    is_shared_out = isinstance(sampler, DistributedSampler)
    size = sized_len(sampler.dataset if is_shared_out else sampler) or 0  # type: ignore[union-attr]
    if world_size > 1 and not is_shared_out:
        return 0
    return int(min(size, limit * batch_size * world_size)) if batch_size and isinstance(limit, int) else size
