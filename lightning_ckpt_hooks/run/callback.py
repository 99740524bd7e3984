"""The base class of our callbacks. A callback's whole private contract is `_attach`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge import launcher
from lightning_ckpt_hooks.bridge.callbacks import OwnCallback, callbacks_of
from lightning_ckpt_hooks.bridge.ckpt_path import is_new_call
from lightning_ckpt_hooks.bridge.compat import version_of, warn_if_untested
from lightning_ckpt_hooks.bridge.customizing import why_not_listed
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.packages import filter_notes
from lightning_ckpt_hooks.bridge.patches import wrap_class
from lightning_ckpt_hooks.credentials import clear_record, clear_secrets
from lightning_ckpt_hooks.formats.metadata import HYPERPARAMETERS, KEY
from lightning_ckpt_hooks.run.copying import CopiedAsArguments, without_credentials
from lightning_ckpt_hooks.run.links import save_without_links
from lightning_ckpt_hooks.run.run import Run

_ALWAYS_RUN = "setup", "on_fit_start", "on_save_checkpoint", "on_load_checkpoint", "on_exception"
"""These run even where a subclass overrides them without `super()`, so each may be called twice."""


class RunCallback(CopiedAsArguments, OwnCallback):
    _run: Run | None = None
    _run_id: str | None = None
    _final_state: tuple[int, dict[str, Any]] | None = None
    """The last step of a `fit` that is over, and our state at it, for a `trainer.save_checkpoint` afterwards."""

    def _attach(self, run: Run) -> None:
        """Use the run's services and subscribe to its events. Called on all ranks, at the set-up of any stage."""

    def _wrap_classes(self) -> None:
        """Call this once the callback is built, if it needs seams outside a run."""
        if self._spawn_results:
            launcher.bring_results_back()
        if self._signals or self._exit_status:
            launcher.pass_signals_on()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _ALWAYS_RUN:
            if (method := getattr(cls, name)) is not (ours := getattr(RunCallback, name)):
                setattr(cls, name, _followed_by(method, ours))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self not in callbacks_of(trainer):
            raise ValueError(why_not_listed(self, trainer))
        run = self._run
        if run is None or run.trainer is not trainer or run.stage != stage or is_new_call(trainer):
            _start(trainer, getattr(stage, "value", stage))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_setup()

    def _require_setup(self) -> None:
        if self._run is None:
            raise RuntimeError(
                f"`{type(self).__name__}.setup` has not run, so the callback would do nothing. Add it before `fit`."
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # One key of our own, not `state_dict`: Lightning warns of callback state that it cannot place.
        if KEY in checkpoint:
            return
        for key in checkpoint.keys() & set(HYPERPARAMETERS):
            checkpoint[key] = without_credentials(checkpoint[key])
        if self._final_state and self._final_state[0] == trainer.global_step:
            checkpoint[KEY] = self._final_state[1]
        elif self._run and self._run.is_fit:
            checkpoint[KEY] = self._run.capture_state(alone=trainer.interrupted)
            self._run.emit(Event.STATE_SAVED, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run and self._run.is_fit:
            self._run.restore_state(checkpoint, str(trainer.ckpt_path))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        clear_secrets(exception)

    def _join(self, run: Run) -> None:
        self._run, self._final_state = run, None

    def _leave(self, outer: Run | None) -> None:
        self._run = outer

    def _remember_id(self, run: Run) -> None:
        if run.writes:
            self._run_id = run.state.id

    def _keep_final_state(self, step: int, state: dict[str, Any]) -> None:
        self._final_state = step, state


def _followed_by(method: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def both(*args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        ours(*args, **kwargs)

    return both


def _ours(callbacks: Any) -> list[RunCallback]:
    return [each for each in callbacks if isinstance(each, RunCallback)]


def _start(trainer: Trainer, stage: str) -> None:
    callbacks = _ours(callbacks_of(trainer))
    for each in callbacks:
        while stage == "fit" and each._run:  # It was left open: an earlier callback's `on_exception` has raised.
            each._run.emit(Event.EXCEPTION)
    if trainer.is_global_zero:
        warn_if_untested(version_of(trainer))
    outer_runs = [each._run for each in callbacks]
    for outer in dict.fromkeys(filter(None, outer_runs)):  # One of its hooks has called `validate` or `test`.
        outer.emit(Event.SUSPENDING, outer.trainer is trainer)
        outer.seams.suspend()
        for each in _ours(outer.callbacks):
            each._remember_id(outer)
    wrap_class(Event.SAVE_CHECKPOINT, save_without_links)
    run = Run(trainer, stage, callbacks, callbacks[0]._run_id)
    run.on_close(filter_notes(clear_record))  # Lightning names the file that it loads.
    for each in callbacks:
        each._join(run)
    for event in Event.TEARDOWN, Event.EXCEPTION:
        run.on(event, partial(_close, run, outer_runs))
    for each in callbacks if run.is_fit else []:
        each._prepare(trainer, run.load_request)  # Late, where this package was imported inside `fit`.
    for each in callbacks:
        each._see_others(trainer)
        each._attach(run)
    run.emit(Event.ATTACHED)
    if run.is_fit:
        run.on(Event.TRAIN_END, partial(_keep_final_state, run, alone=False), Order.SAVE)
    for each in callbacks:
        run.seams.mute_empty_hooks(each)


def _keep_final_state(run: Run, *, alone: bool) -> None:
    state = run.capture_state(alone=alone)
    for each in _ours(run.callbacks):
        each._keep_final_state(run.trainer.global_step, state)


def _close(run: Run, outer_runs: list[Run | None]) -> None:
    callbacks = _ours(run.callbacks)
    try:
        if run.is_fit and callbacks[0]._final_state is None:
            _keep_final_state(run, alone=True)
    finally:
        for each, outer in zip(callbacks, outer_runs, strict=True):
            each._remember_id(run)
            each._leave(outer)
            if outer:
                outer.seams.resume()
        run.close()
