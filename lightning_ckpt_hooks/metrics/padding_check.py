"""Warn once where a sampler's padding has a noticeable part in a monitored value."""

from typing import Any

from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.metrics.evaluation import EvaluationValues
from lightning_ckpt_hooks.metrics.unpadded import UnpaddedEvaluation
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.padding import Padding

_NOTICEABLE = 1 / 1000


class PaddingCheck:
    def __init__(self, run: Run) -> None:
        self._run, self._table = run, run.use(EvaluationValues).recorder.epochs
        self._done = not run.is_global_zero or run.ranks.size == 1

    def check(self, who: str, name: str) -> None:
        """After a validation."""
        if self._done or self._run.find(UnpaddedEvaluation) is not None:
            return
        uses: Any = self._table.notes
        sources = {key.loader for key, use in uses.items() if name in (use.name, key.label)}
        loaders = self._run.loaders
        for index, loader in enumerate(loaders.evaluation):
            padding = Padding.of(loader) if sources & {index, None} and loaders.evaluates_all_of(index) else None
            if padding and not padding.drops_samples and padding.repeats > _NOTICEABLE * padding.samples:
                self._done = True
                warn(
                    f"{who} monitors {name!r}, which includes the distributed sampler's padding: it adds "
                    f"{padding.repeats} to {padding.samples} samples. Add `ExactValidation()` to leave that out."
                )
                return
