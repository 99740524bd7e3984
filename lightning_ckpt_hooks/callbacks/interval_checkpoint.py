import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks, callbacks_of
from lightning_ckpt_hooks.bridge.strategies import refuse_sharded
from lightning_ckpt_hooks.callbacks.exact_resume import bring_exact_resume
from lightning_ckpt_hooks.callbacks.saver_base import CheckpointCallback
from lightning_ckpt_hooks.control.control import Control
from lightning_ckpt_hooks.directory.retention import KeepLatest
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.preemption.crashes import Crashes
from lightning_ckpt_hooks.preemption.hangs import Hangs
from lightning_ckpt_hooks.preemption.preemption import TIME_IS_UP, Preemption
from lightning_ckpt_hooks.run.flags import Request
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.as_model_checkpoint import derived
from lightning_ckpt_hooks.saving.savers.interval import IntervalSaver, Triggers


class IntervalCheckpoint(CheckpointCallback):
    """Save every so many epochs, optimizer steps or minutes, at the end, and when the job is pre-empted.

    A file is written once a batch or an epoch is wholly over, after all hooks and any validation that names or ranks
    it, so that one step is written once. `last_model_path` waits for a pending write. `fast_dev_run` and the Tuner
    write nothing.

    >>> saver = IntervalCheckpoint("ckpts", every_n_train_steps=500, train_time_interval="30m", keep_last=3)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        every_n_epochs: With no trigger given, this is 1. 0 turns a trigger off.
        every_n_train_steps: Counted in optimizer steps.
        train_time_interval: A timedelta, seconds, or a text such as "1h30m" or "01:30:00".
        keep_last: How many of the newest files to keep. None keeps all.
        keep_every_n_steps: Files whose step is a multiple of this are kept as well.
        save_final: Also save the end of training, unless that step is saved.
        save_last: True keeps `last.ckpt` as a copy of the newest file, "link" as a symbolic link, and False not at all.
        save_optimizer: False leaves out the optimizer state. Such a file cannot be resumed.
        filename: A template in Lightning's syntax, by default `{epoch}-{step}`. A metric is 0 until it has a value.
        background: Write while training goes on.
        signals: On one of these, all ranks save and exit with 128 plus its number. `()` leaves them to Lightning.
        stop_after: Save and exit with status 75 within this time from the start of `fit`, such as "3h50m".
        save_on_exception: Save the last whole optimizer step after an exception or Ctrl-C.
        save_frozen: False leaves out the parameters that are frozen, and unchanged since the run began.
        auto_insert_metric_name: False gives `3` for `{epoch}` in a file's name, and not `epoch=3`.
        verbose: Print a line for each save, with its size and its cost.
        auto_resume: A `fit` without `ckpt_path` means "last". For libraries that call `fit` themselves.
        on_change: What "last" does if the hyperparameters or the optimizers' settings differ from the file's:
            "error", "apply" the new ones, or "ignore" that as Lightning does.
        hang_timeout: Print all stacks and exit with status 1 after this long without progress, such as "10m".
    """

    _saves_regularly = True
    _exit_status = TIME_IS_UP

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: float | str | timedelta | None = None,
        keep_last: int | None = None,
        keep_every_n_steps: int | None = None,
        save_final: bool = True,
        save_last: bool | str = True,
        save_optimizer: bool = True,
        filename: str | None = None,
        background: bool = True,
        signals: Sequence[str | int] = ("SIGTERM",),
        stop_after: float | str | timedelta | None = None,
        save_on_exception: bool = False,
        save_frozen: bool = True,
        auto_insert_metric_name: bool = True,
        verbose: bool = False,
        auto_resume: bool = False,
        on_change: str = "error",
        hang_timeout: float | str | timedelta | None = None,
    ) -> None:
        super().__init__(dirpath, filename, save_optimizer, save_frozen, background, auto_insert_metric_name, verbose)
        if every_n_epochs is None and every_n_train_steps is None and train_time_interval is None:
            every_n_epochs = 1
        self._every = Every(
            steps=arguments.optional_count("every_n_train_steps", every_n_train_steps) or 0,
            epochs=arguments.optional_count("every_n_epochs", every_n_epochs) or 0,
        )
        self._seconds = (
            0 if train_time_interval is None else arguments.duration("train_time_interval", train_time_interval)
        )
        self._retention = KeepLatest(
            arguments.optional_count("keep_last", keep_last, least=1),
            arguments.optional_count("keep_every_n_steps", keep_every_n_steps),
        )
        self._save_final = arguments.flag("save_final", save_final)
        if save_last != "link" and not isinstance(save_last, bool):
            raise ValueError(f"`save_last` must be True, False or 'link', not {save_last!r}.")
        self.save_last = save_last
        self._signals = arguments.signals("signals", signals)
        self._stop_after = arguments.time_limit("stop_after", stop_after)
        self._hang_timeout = arguments.time_limit("hang_timeout", hang_timeout)
        self._auto_resume = arguments.flag("auto_resume", auto_resume)
        self._on_change = arguments.choice("on_change", on_change, "error", "apply", "ignore")
        self.save_on_exception = arguments.flag("save_on_exception", save_on_exception)
        self._stored_arguments = self._stored(
            self._every.steps, self._every.epochs, self._seconds, keep_last, filename, save_optimizer
        )
        self.save_top_k = keep_last or -1
        self._request = Request()
        self._ranking: Any = None
        self._show_only("monitor", "mode", "save_top_k")
        self._wrap_classes()

    def request(self) -> None:
        """Save at the next optimizer step, on all ranks. Call it on any one rank, from any thread."""
        self._request.make()

    def _arguments(self) -> dict[str, Any]:
        return {
            **super()._arguments(),
            "every_n_epochs": self._every.epochs,
            "every_n_train_steps": self._every.steps,
            "train_time_interval": self._seconds or None,
            "keep_last": self._retention.last,
            "keep_every_n_steps": self._retention.milestone,
            "save_final": self._save_final,
            "save_last": self.save_last,
            "signals": [each.name for each in self._signals],
            "stop_after": self._stop_after,
            "save_on_exception": self.save_on_exception,
            "auto_resume": self._auto_resume,
            "on_change": self._on_change,
            "hang_timeout": self._hang_timeout,
        }

    def _attach(self, run: Run) -> None:
        super()._attach(run)
        if self._hang_timeout:
            run.use(Hangs).end_after(self._hang_timeout)
        if not run.writes:
            return
        saver = IntervalSaver(
            run,
            replace(self._options(run, "interval", self._stored_arguments), on_exception=self.save_on_exception),
            self._files,
            triggers=Triggers(self._every, self._seconds, self._save_final, self._signals, self._request),
            keep=self._retention,
            template=self._template(),
            save_last=self.save_last,
        )
        self._start_saving(run, saver)
        run.use(Preemption).watch(self._signals)
        run.use(Control).serve(saver)
        bring_exact_resume(run)
        if self._stop_after:
            run.use(Preemption).stop_after(self._stop_after)
        if self.save_on_exception:
            refuse_sharded(run.trainer, "IntervalCheckpoint(save_on_exception=True)")
            run.use(Crashes).save_on_exception()

    def _save_final_too(self) -> None:
        """For a foreign config whose periodic hook and final hook are merged into this callback."""
        self._save_final = True

    def _see_others(self, trainer: Trainer) -> None:
        super()._see_others(trainer)
        ours = [each for each in callbacks_of(trainer) if isinstance(each, CheckpointCallback)]
        self._ranking = next((e for e in (*ours, *builtin_callbacks(trainer, "ModelCheckpoint")) if e.monitor), None)

    @derived
    def every_n_epochs(self) -> int:
        return self._every.epochs

    @property
    def best_model_path(self) -> str:
        """The best path of the saver that has a monitor, since `trainer.checkpoint_callback` may be this callback.

        If no saver has a monitor, this is the newest file, as in `ModelCheckpoint`.
        """
        return str(self._ranking.best_model_path) if self._ranking else super().best_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._files.assign(best_path=path)

    @derived
    def best_model_score(self) -> Any:
        return self._ranking.best_model_score if self._ranking else None
