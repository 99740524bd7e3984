import os
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.callbacks.exact_resume import bring_exact_resume
from lightning_ckpt_hooks.callbacks.exact_validation import bring_exact_validation
from lightning_ckpt_hooks.callbacks.saver_base import CheckpointCallback
from lightning_ckpt_hooks.control.control import Control
from lightning_ckpt_hooks.directory.retention import KeepBest
from lightning_ckpt_hooks.formats.metadata import KEY
from lightning_ckpt_hooks.loading.restore_best import restore_best_at_end
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.savers.best import BestSaver


class BestCheckpoint(CheckpointCallback):
    """Keep the checkpoints with the best value of a metric, taken over all ranks.

    `best_model_path`, `best_model_score` and `best_k_models` are the same on every rank. A path names a whole file:
    whoever reads one waits for a pending write.

    >>> saver = BestCheckpoint("ckpts", monitor="val/acc", mode="max", save_top_k=2)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        monitor: The name of a logged value.
        mode: "max" or "min".
        save_top_k: How many files to keep. -1 keeps all, and 0 none.
        min_delta: By how much a value must beat the one that it would push out.
        ties: Whether the "first" or the "last" of equal values wins.
        every_n_train_steps: Judge a value of `training_step` every so many optimizer steps.
        save_optimizer: False leaves out the optimizer state. Such a file cannot be resumed.
        filename: A template in Lightning's syntax. A fixed name is replaced in place.
        background: Write while training goes on.
        save_frozen: False leaves out the parameters that are frozen, and unchanged since the run began.
        auto_insert_metric_name: False gives `3` for `{epoch}` in a file's name, and not `epoch=3`.
        verbose: Print a line for each save, with its size and its cost.
        restore_best: Load the best weights into the module between `on_train_end` and `on_fit_end`. `last.ckpt` keeps
            the last ones.
    """

    _restored_at: int | None = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        monitor: str,
        mode: str,
        save_top_k: int = 1,
        min_delta: float = 0.0,
        ties: str = "first",
        every_n_train_steps: int | None = None,
        save_optimizer: bool = True,
        filename: str | None = None,
        background: bool = True,
        save_frozen: bool = True,
        auto_insert_metric_name: bool = True,
        verbose: bool = False,
        restore_best: bool = False,
    ) -> None:
        super().__init__(dirpath, filename, save_optimizer, save_frozen, background, auto_insert_metric_name, verbose)
        steps = arguments.optional_count("every_n_train_steps", every_n_train_steps)
        self._monitor = Monitor(monitor, mode, min_delta, ties, Every(steps) if steps else None)
        self.monitor, self.mode = monitor, mode
        self.save_top_k = arguments.count("save_top_k", save_top_k, least=-1)
        self._restores_best = arguments.flag("restore_best", restore_best)
        if restore_best and not save_top_k:
            raise ValueError("`restore_best=True` needs a file to restore, and `save_top_k=0` keeps none.")
        self._stored_arguments = self._stored(save_top_k, min_delta, ties, steps, filename, save_optimizer)
        self._show_only("save_last", "save_on_exception")
        self._wrap_classes()

    def _arguments(self) -> dict[str, Any]:
        return {
            **super()._arguments(),
            "monitor": self.monitor,
            "mode": self.mode,
            "save_top_k": self.save_top_k,
            "min_delta": float(self._monitor.min_delta),
            "ties": self._monitor.ties,
            "every_n_train_steps": self._monitor.every and self._monitor.every.steps,
            "restore_best": self._restores_best,
        }

    def _attach(self, run: Run) -> None:
        super()._attach(run)
        bring_exact_validation(run)
        if not run.writes:
            return
        self._restored_at = None
        self._monitor = replace(self._monitor, name=str(self.monitor), mode=self.mode)  # The user may have set these.
        run.use(GlobalMetrics).add_monitor(self, self._monitor)
        options = self._options(run, f"best {self.mode} {self.monitor}", self._stored_arguments)
        keep = KeepBest(self._monitor, self.save_top_k)
        self._start_saving(run, BestSaver(run, options, self._files, keep=keep, template=self._template()))
        run.use(Control)
        bring_exact_resume(run)
        if self._restores_best:
            restore_best_at_end(run, lambda: self.best_model_path, partial(self._note_restored, run.trainer))

    def _note_restored(self, trainer: Trainer) -> None:
        self._restored_at = trainer.global_step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if self._restored_at == trainer.global_step and KEY in checkpoint:  # So that "last" does not go on from it.
            checkpoint[KEY] = {**checkpoint[KEY], "swapped": True}

    def _template(self, filename: str | None = None) -> Template:
        if filename or self.filename:
            return super()._template(filename)
        return Template("best-{epoch}-{step}", labelled=self.auto_insert_metric_name, score=str(self.monitor))

    def _beats(self, score: float, other: float) -> bool:
        return self._monitor.beats(score, other)
