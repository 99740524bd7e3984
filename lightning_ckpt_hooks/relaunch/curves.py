"""One curve: the loggers go on with their runs, and lose the steps that this launch trains again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ckpt_hooks.bridge import loggers
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.relaunch.launch import Launch
from lightning_ckpt_hooks.relaunch.log_files import LogFiles
from lightning_ckpt_hooks.relaunch.logger_runs import IN_FOLDERS, identity_of, paired
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part
from lightning_ckpt_hooks.saving.folders import Folders


class Curves:
    """`Launch` has pointed the loggers at their runs. A logger's failure here is never more than a warning."""

    def __init__(self, run: Run, launch: Launch) -> None:
        self._run, self._launch, self._patches = run, launch, Patches()
        self._loggers = run.trainer.loggers if run.is_global_zero else []
        self._identities: list[dict[str, Any]] = []
        self._files: dict[int, LogFiles] = {}
        self._stored: list[dict[str, Any]] = []
        with self._trying("name the loggers' runs"):
            self._identities = list(map(identity_of, self._loggers))
        run.use(Folders).note(loggers=self._identities)
        run.keep("loggers", Part(self._capture, self._restore))
        run.on(Event.RESTORED, self._start, Order.EXIT)  # Once the folders are locked.
        run.on_close(self._patches.undo)

    def _capture(self) -> list[dict[str, Any]] | None:
        marks = {}
        for number, files in list(self._files.items()):
            with self._trying("note how far the logs have come", number):
                marks[number] = files.mark()
        return [{**each, "mark": marks.get(number)} for number, each in enumerate(self._identities)] or None

    def _restore(self, stored: list[dict[str, Any]] | None) -> None:
        self._stored = stored or []

    def _start(self) -> None:
        run, launch = self._run, self._launch
        launch.save_configs()
        if run.use(Folders).read_only:
            return
        goes_on = launch.goes_on_with == run.state.id
        # What was logged after the end of training, as by `test`, is no lost step.
        has_lost_steps = goes_on and launch.notes.get("ended") != run.trainer.global_step
        for number, (logger, stored) in enumerate(zip(self._loggers, paired(self._loggers, self._stored), strict=True)):
            if loggers.kind_of(logger) not in IN_FOLDERS:
                continue
            with self._trying(f"keep track of the logs in {logger.log_dir}", number):
                files = self._files[number] = LogFiles(logger, run.state.id, self._patches)
                if has_lost_steps and number in launch.reopened:
                    files.go_back_to(stored and stored["mark"], run.progress.logging_step)
                files.follow()
        is_missed = self._loggers and self._stored and not (goes_on or launch.is_copy)
        if is_missed and run.is_first_fit and run.load_request.alias == "last":
            warn(
                f"The loggers have started new runs, since {run.state.source} was not in a saver's folder when `fit` "
                "began. For one curve, set `dirpath` before `fit`, and import this package before it."
            )

    @contextmanager
    def _trying(self, what: str, number: int | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._files.pop(-1 if number is None else number, None)
            warn(
                f"Could not {what}: {type(error).__name__}: {error}. After a relaunch, some steps may be logged twice."
            )
