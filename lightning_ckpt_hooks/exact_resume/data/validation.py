"""The validation loaders. Starting persistent workers draws a seed, so a resumed run starts them as before."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.restart import Phase, Restart
from lightning_ckpt_hooks.exact_resume.data.worker_draws import WorkerDraws
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.data_libraries import passes_of, set_passes
from lightning_ckpt_hooks.torch_state.loader_parts import is_warm, set_warm


class ValidationData(ResumePart):
    def __init__(self, run: Run, restart: Restart) -> None:
        self._run, self._restart = run, restart
        self.draws: list[WorkerDraws] = []
        self._built_in: int | None = None
        run.on(Event.SET_UP_VAL_DATA, self._set_up)

    def prepare_resume(self, saved: SavedState) -> None:
        """A resume is coming, and `val_dataloader()` may read the epoch."""
        if saved.own["validation_warm"]:
            self._built_in = max(saved.own["reloads"][1], 0)

    def _set_up(self, set_up: Callable[[], None]) -> None:
        with nullcontext() if self._built_in is None else self._run.progress.as_epoch(self._built_in):
            set_up()

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        warm = [is_warm(each) for each in self._run.loaders.evaluation]
        passes = [passes_of(each) for each in self._run.loaders.evaluation]
        return {"validation_warm": warm, "validation_passes": passes, "reloads": self._restart.reload_epochs}

    def restore(self, saved: SavedState) -> None:
        loaders = self._run.loaders
        if saved.own["validation_warm"] and not loaders.evaluation and self._run.trainer.enable_validation:
            self._restart.make_validation_loaders()
        self._run.emit(Event.BEFORE_WORKERS, loaders.evaluation)
        for loader, warm in zip(loaders.evaluation, saved.own["validation_warm"], strict=False):
            self.draws.append(WorkerDraws())
            set_warm(loader, False)
            with self.draws[-1].watching(loader, warm):
                set_warm(loader, warm)
        for loader, passes in zip(loaders.evaluation, saved.own["validation_passes"], strict=False):
            set_passes(loader, passes)
        self._restart.restore_reload_epochs(saved.own["reloads"])
        self._built_in = None
