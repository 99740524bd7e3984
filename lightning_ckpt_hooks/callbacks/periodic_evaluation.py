import numbers
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.bridge.strategies import refuse_sharded
from lightning_ckpt_hooks.exact_resume.parts.generators import random_state_of
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.metrics.evaluating import evaluating
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.flags import Request
from lightning_ckpt_hooks.run.position import Position
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.metric_objects import without_sync


class PeriodicEvaluation(RunCallback):
    """Run your own evaluation every so many epochs, and log its result for monitors and loggers.

    The modules' modes and the random state are restored afterwards. On rank 0 alone, `fn` must start no collective, so
    give its own torchmetrics `sync_on_compute=False`.

    >>> evaluation = PeriodicEvaluation(lambda module: 0.5, name="probe_acc", every_n_epochs=2)

    Args:
        fn: Gets the LightningModule, in eval mode and without gradients. Returns a number, or a dict of
            numbers, which are logged as `<name>/<key>`.
        name: The name under which the result is logged.
        every_n_epochs: 0 runs it on `request()` only.
        after_epochs: How many epochs are finished at the first run.
        rank_zero_only: False runs `fn` on every rank and takes the mean.
    """

    _passes_module = True

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str,
        every_n_epochs: int = 1,
        after_epochs: int = 1,
        rank_zero_only: bool = True,
    ) -> None:
        self._fn = arguments.function("fn", fn)
        self._name = arguments.text("name", name)
        self._every = Every(
            epochs=arguments.count("every_n_epochs", every_n_epochs),
            first_epoch=arguments.count("after_epochs", after_epochs),
        )
        self._rank_zero_only = arguments.flag("rank_zero_only", rank_zero_only)
        self._request = Request()

    def request(self) -> None:
        """Evaluate at the next optimizer step. Call it on any one rank, from any thread."""
        self._request.make()

    def _arguments(self) -> dict[str, Any]:
        return {
            "fn": self._fn,
            "name": self._name,
            "every_n_epochs": self._every.epochs,
            "after_epochs": self._every.first_epoch,
            "rank_zero_only": self._rank_zero_only,
        }

    def _attach(self, run: Run) -> None:
        if not run.is_fit:
            return
        if self._rank_zero_only:
            refuse_sharded(run.trainer, "PeriodicEvaluation(rank_zero_only=True)")
        run.use(GlobalMetrics).check.promise(self._name)
        run.on(Event.BATCH_END, partial(self._serve_request, run, self._request.grants(run)))

    def _call_without_module(self) -> None:
        """MindSpore's evaluation function is not given the module."""
        self._passes_module = False

    def _serve_request(self, run: Run, is_requested: Callable[[], bool]) -> None:
        if run.use(Position).new_steps and is_requested():
            self._evaluate(run)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this before the hooks of its own monitors, whatever the order of callbacks.
        if self._run and self._run.use(Position).epoch_is_due(self._every):
            self._evaluate(self._run)

    def _evaluate(self, run: Run) -> None:
        work = partial(self._call, run)
        with run.lazy_syncs.finished():
            results = [run.ranks.on_rank_zero(work)] if self._rank_zero_only else run.ranks.on_each(work)
        names = dict.fromkeys(name for result in results for name in result)
        values = {name: fmean(result[name] for result in results if name in result) for name in names}
        if run.is_global_zero:
            figures = ", ".join(f"{name}={value:.6g}" for name, value in values.items())
            log.info(f"Evaluation at epoch {run.trainer.current_epoch}, step {run.trainer.global_step}: {figures}")
        run.use(GlobalMetrics).report(self._name, values)

    def _call(self, run: Run) -> dict[str, float]:
        module = run.trainer.lightning_module
        alone = self._rank_zero_only and run.ranks.size > 1
        with evaluating(module, random_state_of(run)), without_sync(module) if alone else nullcontext():
            result = self._fn(module) if self._passes_module else self._fn()
        if isinstance(result, Mapping):
            return {f"{self._name}/{key}": self._number(value) for key, value in result.items()}
        return {self._name: self._number(result)}

    def _number(self, value: Any) -> float:
        if (
            isinstance(value, numbers.Real)
            or getattr(value, "size", None) == 1
            or (torch.is_tensor(value) and value.numel() == 1)
        ):
            return float(value.item() if hasattr(value, "item") else value)
        raise TypeError(f"The evaluation {self._name!r} must return a number or a dict of numbers, not {value!r}.")
