"""The base classes of our callbacks. They work in both of Lightning's packages.

A callback joins a `Run` and answers the underscored methods below, which all ranks call unless they say
otherwise. Those are the contract between `callbacks/` and `bridge/`, and not for users.
"""

import os
import signal
from typing import TYPE_CHECKING, Any

import lightning.pytorch.callbacks as unified
import pytorch_lightning.callbacks as standalone
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge import spawn  # noqa: F401  It wraps Lightning's launcher.
from lightning_ckpt_hooks.bridge.run import Fit, Run
from lightning_ckpt_hooks.bridge.weights import refuse_sharded
from lightning_ckpt_hooks.bridge.wishes import Occasion, Wish
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.policy.schedule import Every, Moment
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.storage.folder import Folder
from lightning_ckpt_hooks.storage.metadata import KEY, FileMetadata

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback

    class _ModelCheckpoint(_Callback): ...

else:

    class _Callback(unified.Callback, standalone.Callback):
        pass

    class _ModelCheckpoint(unified.ModelCheckpoint, standalone.ModelCheckpoint):
        """Loggers and tools look for this class. All its hooks are put back to doing nothing."""

        def __init__(self):
            pass

        def _find_last_checkpoints(self, trainer):
            return set()  # `resolve` answers for us.

    for _name in vars(unified.ModelCheckpoint).keys() & vars(unified.Callback).keys():
        if not _name.startswith("_"):
            setattr(_ModelCheckpoint, _name, vars(unified.Callback)[_name])


class Hook(_Callback):
    _run: Run | None = None
    _run_id: str | None = None
    _farewell: tuple[int, dict[str, Any]] | None = None
    """The last step of a finished `fit` and its stamp, for a `trainer.save_checkpoint` after it."""

    _monitor: Monitor | None = None
    _signals: tuple[signal.Signals, ...] = ()
    _saves = _exports = _is_checkpoint = _names_metrics = _takes_requests = _shows_global_values = False
    _results: tuple[str, ...] = ()
    """Attributes that `ddp_spawn` must bring back to the user's process."""

    @property
    def _needs_values(self) -> bool:
        return self._monitor is not None or self._names_metrics

    @property
    def _kind(self) -> str:
        """Names this callback's files and state across runs."""
        return type(self).__name__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is None:
            run = Fit(trainer) if stage == "fit" else Run(trainer, getattr(stage, "value", stage))
            for hook in run.hooks:
                hook._run, hook._farewell = run, None
            run.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run and self._run.stage == stage:
            self._run.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._run:
            self._run.close()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # One key of our own, not `state_dict`: Lightning warns of callback state that it cannot place.
        if self._farewell and self._farewell[0] == trainer.global_step:
            checkpoint[KEY] = self._farewell[1]
        elif isinstance(self._run, Fit) and self is self._run.hooks[0] and not trainer.interrupted:
            checkpoint[KEY] = self._run.stamp()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if isinstance(self._run, Fit) and self is self._run.hooks[0]:
            self._run.load(checkpoint, str(trainer.ckpt_path))

    def _meet(self, hooks: list["Hook"]) -> None:
        """All our callbacks in the Trainer. Under `ddp_spawn`, also called in the user's process."""

    def _reset(self) -> None:
        """A new `fit` starts: forget the last."""

    def _join(self, run: Run) -> None:
        """Set-up, in any stage."""

    def _restore(self, fit: Fit, state: Any, checkpoint: dict[str, Any]) -> None:
        """`fit` resumes. `state` is what `_state` gave, or None."""

    def _begin(self, fit: Fit) -> None:
        """All is restored, and training is about to start unless it is finished."""

    def _on(self, fit: Fit, moment: Moment) -> None:
        """Training has reached a moment."""

    def _state(self, fit: Fit) -> Any:
        """Plain data for a checkpoint, or None."""

    def _end(self, fit: Fit) -> None:
        """Training is over, and all files are on disk."""

    def _leave(self) -> None:
        """The `fit` is closed, perhaps by an error on this rank alone."""

    def _asks(self) -> int:
        """What this rank asks of all the others. The highest answer goes to `_grant`."""
        return 0

    def _grant(self, asked: int) -> None:
        """Some rank has asked."""


class OnRequest(Hook):
    _takes_requests = True
    _requested = _granted = False

    def request(self) -> None:
        """Act at the next optimizer step, on all ranks. Call it on any one rank, from any thread."""
        self._requested = True

    def _asks(self) -> int:
        if not self._requested:
            return 0
        self._requested = False
        return 1

    def _grant(self, asked: int) -> None:
        self._granted = True

    def _take_request(self, moment: Moment) -> bool:
        """True once for each request, at an optimizer step."""
        due = self._granted and moment.kind == "batch" and moment.step != moment.previous_step
        self._granted &= not due
        return due


class Saver(Hook):
    """Writes files through the Trainer's one save path."""

    _saves = _background = True
    _commit_order = 0
    _owner = ""
    _paths: tuple[str, ...] = ("",)
    """The parts of the module that it saves."""
    _arguments = ""
    """Tells two savers of one kind apart, where they share a folder."""

    def __init__(self, dirpath: str | os.PathLike[str] | None) -> None:
        self.dirpath = None if dirpath is None else arguments.location("dirpath", dirpath)

    def _dirpath_in(self, trainer: Trainer) -> str:
        if self.dirpath is not None and self.dirpath != getattr(self, "_default_dirpath", None):
            return str(self.dirpath)
        root = arguments.location("default_root_dir", trainer.default_root_dir)
        self.dirpath = self._default_dirpath = root.rstrip("/") + "/checkpoints"
        return self.dirpath

    def _inspect(self, folder: Folder) -> FileMetadata | None:
        """On rank 0, once the folder is open. Returns the file that `last.ckpt` should be, if any."""

    def _is_due(self, at: Occasion) -> bool:
        raise NotImplementedError

    def _wishes(self, folder: Folder, at: Occasion) -> list[Wish]:
        """On rank 0, when due. This must change nothing."""
        raise NotImplementedError

    def _served(self, at: Occasion) -> None:
        raise NotImplementedError

    def _view(self, folder: Folder) -> dict[str, Any]:
        """On rank 0: what every rank should `_show`."""
        return {}

    def _show(self, view: dict[str, Any]) -> None:
        vars(self).update(view)


class CheckpointSaver(Saver, _ModelCheckpoint):
    """Has the attributes of a `ModelCheckpoint` that loggers read."""

    _is_checkpoint = True
    _results = ("_best_path", "_scores", "_newest_score", "last_model_path", "dirpath")
    monitor: str | None = None
    mode = "min"
    save_last = False
    _every = Every()

    def __init__(
        self, dirpath: str | os.PathLike[str] | None, filename: str | None, save_optimizer: bool, background: bool
    ) -> None:
        super().__init__(dirpath)
        self.filename = filename
        self.save_weights_only = not arguments.flag("save_optimizer", save_optimizer)
        self._background = arguments.flag("background", background)
        self._template = None if filename is None else Template(filename)
        self._names_metrics = bool(self._template and self._template.metrics)
        self._forget_files()

    def _forget_files(self) -> None:
        self._best_path = self.last_model_path = ""
        self._scores: dict[str, float | None] = {}
        self._newest_score: float | None = None

    def _show_best(self, path: str, score: float | None) -> None:
        self._best_path, self._scores[path] = path, score

    @property
    def every_n_epochs(self) -> int:
        return self._every.epochs

    @property
    def best_model_score(self) -> torch.Tensor | None:
        return _tensor(self._scores.get(self._best_path))

    @property
    def current_score(self) -> torch.Tensor | None:
        return _tensor(self._newest_score)

    @property
    def best_k_models(self) -> dict[str, torch.Tensor | None]:
        return {path: _tensor(score) for path, score in self._scores.items()}

    def _join(self, run: Run) -> None:
        self._dirpath_in(run.trainer)
        if self.save_weights_only and isinstance(run, Fit):
            refuse_sharded(run.trainer, f"{type(self).__name__}(save_optimizer=False)")

    @property
    def best_model_path(self) -> str:
        """On rank 0, reading this waits for a write in flight, so that it names a file that exists."""
        if isinstance(self._run, Fit):
            self._run.saving.wait()
        return self._best_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_path = path


def _tensor(score: float | None) -> torch.Tensor | None:
    return None if score is None else torch.tensor(score, device="cpu")
