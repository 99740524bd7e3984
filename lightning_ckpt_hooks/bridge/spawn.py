"""`ddp_spawn` trains copies of our callbacks in other processes, and calls no hook in the user's own."""

import os
import pickle
import signal
import threading
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException

from lightning_ckpt_hooks.bridge.compat import is_ours, package_of, wrap_class
from lightning_ckpt_hooks.storage.metadata import KEY


def _hooks(trainer: Any) -> list[Any]:
    return [each for each in getattr(trainer, "callbacks", ()) if is_ours(each)]


def _send_results(original: Any, launcher: Any, trainer: Any) -> dict[str, Any]:
    extra: dict[str, Any] = original(launcher, trainer)
    if hooks := _hooks(trainer):
        results = [(hook._kind, {name: getattr(hook, name) for name in ("_run_id", *hook._results)}) for hook in hooks]
        extra[KEY] = pickle.dumps(results)  # As bytes: a tensor's shared memory would die with the rank.
    return extra


def _take_results(original: Any, launcher: Any, trainer: Any, extra: dict[str, Any]) -> None:
    original(launcher, trainer, extra)
    results = pickle.loads(extra[KEY]) if KEY in extra else []
    for hook, (kind, values) in zip(_hooks(trainer), results, strict=False):
        if hook._kind == kind:
            vars(hook).update(values)
            hook._meet(_hooks(trainer))


def _launch(original: Any, launcher: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Pass a signal on to the ranks, and exit as they do."""
    wanted = {each for hook in _hooks(trainer) for each in hook._signals}
    if not wanted or trainer.state.fn != "fit" or threading.current_thread() is not threading.main_thread():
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
        if error.exit_code - 128 not in wanted:
            raise
        raise package_of(trainer).utilities.exceptions.SIGTERMException(error.exit_code) from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


_MODULE = "strategies.launchers.multiprocessing"
wrap_class(_MODULE, "_MultiProcessingLauncher.get_extra_results", _send_results)
wrap_class(_MODULE, "_MultiProcessingLauncher.update_main_process_results", _take_results)
wrap_class(_MODULE, "_MultiProcessingLauncher.launch", _launch)
