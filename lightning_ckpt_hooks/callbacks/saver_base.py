"""The base classes of the callbacks that write files."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import own_callbacks
from lightning_ckpt_hooks.bridge.ckpt_path import LoadRequest
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.finders import is_tuning
from lightning_ckpt_hooks.bridge.patches import wrap_class
from lightning_ckpt_hooks.bridge.strategies import require_own_backend
from lightning_ckpt_hooks.callbacks.checkpoint_mirror import CheckpointMirror
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.loading.aliases import Source
from lightning_ckpt_hooks.loading.resolver import Resolver
from lightning_ckpt_hooks.metrics.last_values import LastValues
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.preemption.crashes import Crashes
from lightning_ckpt_hooks.preemption.second_signal import SecondSignal
from lightning_ckpt_hooks.relaunch import fits
from lightning_ckpt_hooks.relaunch.launch import Launch
from lightning_ckpt_hooks.relaunch.relaunch import Relaunch
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.links import save_without_links
from lightning_ckpt_hooks.run.run import Run, ranks_of
from lightning_ckpt_hooks.saving.as_model_checkpoint import AsModelCheckpoint
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.save_points import SavePoints
from lightning_ckpt_hooks.saving.saved_files import SavedFiles
from lightning_ckpt_hooks.saving.savers.base import Saver, SaverOptions


class FolderCallback(RunCallback):
    _default_dirpath: str | None = None
    _moves: Mapping[str, str] = {}
    _of_a_run = ("_default_dirpath", "_moves")

    def __init__(self, dirpath: str | os.PathLike[str] | None, save_frozen: bool) -> None:
        self.dirpath = None if dirpath is None else arguments.location("dirpath", dirpath)
        self._save_frozen = arguments.flag("save_frozen", save_frozen)

    def _arguments(self) -> dict[str, Any]:
        return {"dirpath": self._given_dirpath, "save_frozen": self._save_frozen}

    def _attach(self, run: Run) -> None:
        self._dirpath_in(run.trainer)  # Users and loggers read `dirpath` from here on.
        if not self._save_frozen:
            run.use(FrozenWeights)

    def _start_saving(self, run: Run, saver: Saver) -> None:
        run.use(SecondSignal)  # These two come before the driver, so that they close after it.
        run.use(Crashes)
        run.use(SavePoints).add(saver)

    def _stored(self, *own_arguments: object) -> str:
        """The text that identifies a saver in its files. "slim" is added only when needed, so 0.1.0's text matches."""
        return repr(own_arguments if self._save_frozen else (*own_arguments, "slim"))

    @property
    def _given_dirpath(self) -> str | None:
        """What the user has passed or assigned. `dirpath` shows the folder that is in use."""
        base = next((base for base, to in self._moves.items() if to == self.dirpath), self.dirpath)
        return None if base == self._default_dirpath else base

    def _base_in(self, trainer: Trainer) -> str:
        if given := self._given_dirpath:
            return str(given)
        return arguments.location("default_root_dir", trainer.default_root_dir).rstrip("/") + "/checkpoints"

    def _dirpath_in(self, trainer: Trainer) -> str:
        base = self._base_in(trainer)
        if self._given_dirpath is None:
            self._default_dirpath = base
        self.dirpath = self._moves.get(base, base)
        return self.dirpath

    def _move(self, moves: dict[str, str]) -> None:
        self.dirpath, self._moves = self._given_dirpath, moves

    def _move_aside(self, trainer: Trainer, ending: str) -> bool:
        if is_default := self._given_dirpath is None:
            self._move({self._base_in(trainer): f"{self._base_in(trainer)}-{ending}"})
            self._dirpath_in(trainer)
        return is_default


class CheckpointCallback(FolderCallback, AsModelCheckpoint):
    _spawn_results = ("_files", "_run_id", "dirpath", "_default_dirpath", "_moves", "_fits")
    _saves_regularly = _auto_resume = False
    _on_change: str | None = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None,
        filename: str | None,
        save_optimizer: bool,
        save_frozen: bool,
        background: bool,
        auto_insert_metric_name: bool,
        verbose: bool,
    ) -> None:
        super().__init__(dirpath, save_frozen)
        self.filename = filename
        self.save_weights_only = not arguments.flag("save_optimizer", save_optimizer)
        self._background = arguments.flag("background", background)
        self.auto_insert_metric_name = arguments.flag("auto_insert_metric_name", auto_insert_metric_name)
        self.verbose = arguments.flag("verbose", verbose)
        if filename is not None:
            Template(filename)  # Raise for an invalid template now, not at the first save.
        self._files, self._fits = SavedFiles(), fits.FITS

    def _arguments(self) -> dict[str, Any]:
        return {
            **super()._arguments(),
            "filename": self.filename,
            "save_optimizer": not self.save_weights_only,
            "background": self._background,
            "auto_insert_metric_name": self.auto_insert_metric_name,
            "verbose": self.verbose,
        }

    def _wrap_classes(self) -> None:
        super()._wrap_classes()
        wrap_class(Event.SAVE_CHECKPOINT, save_without_links)  # The process that launches `ddp_spawn` has no set-up.

    def _see_others(self, trainer: Trainer) -> None:
        self._fits = fits.take_over(self._fits)

    def _prepare(self, trainer: Trainer, request: LoadRequest) -> None:
        """The first of the savers does this for all."""
        if request.launch or trainer.fast_dev_run or is_tuning(trainer):  # type: ignore[attr-defined]
            return
        self._see_others(trainer)
        ours = own_callbacks(trainer)
        savers = sorted((e for e in ours if isinstance(e, CheckpointCallback)), key=lambda e: not e._saves_regularly)
        exports = [each for each in ours if isinstance(each, FolderCallback) and each not in savers]
        mirrors = [each for each in ours if isinstance(each, CheckpointMirror)]
        launch = Launch(trainer, request, ranks_of(trainer), savers[0]._on_change)
        request.prepare_with(launch)
        try:
            launch.choose_places([*savers, *exports, *mirrors], auto_resume=any(each._auto_resume for each in savers))
            folders = dict.fromkeys(each._dirpath_in(trainer) for each in savers)
            launch.look_back(list(folders), [each._moved(each._base_in(trainer)) for each in mirrors])
        except BaseException:
            launch.close(failed=True)
            raise

    def _attach(self, run: Run) -> None:
        super()._attach(run)
        if run.is_first_fit:
            self._files = SavedFiles()
        if self.save_weights_only and run.is_fit:
            require_own_backend(run.trainer, f"{type(self).__name__}(save_optimizer=False)")
        if run.writes:
            run.use(LastValues)
            self._warn_of_unheeded(run.trainer)
        dirpath = partial(self._dirpath_in, run.trainer)
        source = Source(
            dirpath,
            self._saves_regularly,
            self.monitor,
            self.mode,
            self._run_id,
            self._files.view.measure,
            self._files.show_loaded,
        )
        run.use(Resolver).add_source(source)

    def _start_saving(self, run: Run, saver: Saver) -> None:
        super()._start_saving(run, saver)
        run.use(Relaunch)

    def _options(self, run: Run, kind: str, stored_arguments: str) -> SaverOptions:
        return SaverOptions(
            dirpath=lambda: self._dirpath_in(run.trainer),
            move_aside=partial(self._move_aside, run.trainer),
            kind=kind,
            arguments=stored_arguments,
            background=self._background,
            with_optimizer=not self.save_weights_only,
            with_frozen=self._save_frozen,
            verbose=self.verbose,
            model_checkpoint=self,
        )

    def _wait_for_write(self, *, copies: bool = False) -> None:
        if self._run and (pending := self._run.find(PendingSave)):
            pending.wait(copies=copies)
        self._files.catch_up(wait=True, copies=copies)
