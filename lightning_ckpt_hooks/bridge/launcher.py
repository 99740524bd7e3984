"""`ddp_spawn` trains copies of our callbacks in other processes, and calls no hook in the launching one."""

import os
import pickle
import signal
import threading
from typing import Any

from lightning.pytorch import Trainer
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks, own_callbacks
from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.patches import wrap_class
from lightning_ckpt_hooks.bridge.signals import exit_exception, note_sigterm
from lightning_ckpt_hooks.formats.metadata import KEY


def bring_results_back() -> None:
    wrap_class(Event.SEND_RESULTS, _send_results)
    wrap_class(Event.RECEIVE_RESULTS, _receive_results)


def pass_signals_on() -> None:
    wrap_class(Event.LAUNCH, _launch)


def is_spawned(trainer: Trainer) -> bool:
    """Lightning calls no `on_exception` in such a rank."""
    return isinstance(trainer.strategy.launcher, lightning_classes("strategies.launchers._MultiProcessingLauncher"))


def note_interruption(trainer: Trainer) -> None:
    trainer.state.status = type(trainer.state.status).INTERRUPTED


def _send_results(original: Any, launcher: Any, trainer: Trainer) -> dict[str, Any]:
    extra: dict[str, Any] = original(launcher, trainer)
    if ours := own_callbacks(trainer):
        results = [(type(each).__name__, {name: getattr(each, name) for name in each._spawn_results}) for each in ours]
        # Lightning brings back the path of the first saver only, and ours may have taken that place.
        paths = [each.best_model_path for each in builtin_callbacks(trainer, "ModelCheckpoint")[:1]]
        extra[KEY] = pickle.dumps((results, paths))  # As bytes: a tensor's shared memory would die with the rank.
    return extra


def _receive_results(original: Any, launcher: Any, trainer: Trainer, extra: dict[str, Any]) -> None:
    original(launcher, trainer, extra)
    if KEY not in extra:
        return
    results, paths = pickle.loads(extra[KEY])
    for callback, (class_name, values) in zip(own_callbacks(trainer), results, strict=False):
        if type(callback).__name__ == class_name:
            vars(callback).update(values)
            callback._see_others(trainer)
    for saver, path in zip(builtin_callbacks(trainer, "ModelCheckpoint"), paths, strict=False):
        saver.best_model_path = path


def _launch(original: Any, launcher: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Pass a signal on to the ranks, and exit as they do."""
    wanted = {number for each in own_callbacks(trainer) for number in each._signals} if trainer else set()
    statuses = {each._exit_status for each in own_callbacks(trainer) if each._exit_status} if trainer else set()
    if (
        not (wanted or statuses)
        or trainer.state.fn != "fit"
        or threading.current_thread() is not threading.main_thread()
    ):
        return original(launcher, *args, trainer=trainer, **kwargs)
    earlier = {number: signal.getsignal(number) for number in wanted}
    parent = os.getpid()

    def pass_on(number: int, frame: Any) -> None:
        if os.getpid() == parent:  # A forked rank inherits this handler.
            launcher.kill(number)
        if callable(handler := earlier[signal.Signals(number)]) and handler is not signal.default_int_handler:
            handler(number, frame)

    for number in wanted:
        signal.signal(number, pass_on)
    try:
        return original(launcher, *args, trainer=trainer, **kwargs)
    except ProcessExitedException as error:
        if error.exit_code - 128 not in wanted and error.exit_code not in statuses:
            raise
        if error.exit_code - 128 == signal.SIGTERM:
            note_sigterm(trainer)
        raise exit_exception(trainer, error.exit_code) from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
