import numbers
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from lightning_ckpt_hooks.bridge.base import OnRequest
from lightning_ckpt_hooks.bridge.lazy_sync import reads_finished
from lightning_ckpt_hooks.bridge.random_state import RandomState
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.bridge.weights import refuse_sharded
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every, Moment


class PeriodicEvaluation(OnRequest):
    """Run your own evaluation every so many epochs, and log its result for monitors and loggers.

    >>> evaluation = PeriodicEvaluation(lambda module: 0.5, name="probe_acc", every_n_epochs=2)

    Args:
        fn: Gets the LightningModule, in eval mode and without gradients. Returns a number, or a dict of
            numbers, which are logged as `<name>/<key>`.
        name: The name under which the result is logged.
        every_n_epochs: 0 runs it on `request()` only.
        after_epochs: How many epochs are finished at the first run.
        rank_zero_only: False runs `fn` on every rank and takes the mean.
    """

    _needs_values = True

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

    def _begin(self, fit: Fit) -> None:
        fit.spelling.promised.add(self._name)
        if self._rank_zero_only:
            refuse_sharded(fit.trainer, "PeriodicEvaluation(rank_zero_only=True)")

    def _on(self, fit: Fit, moment: Moment) -> None:
        if self._take_request(moment):
            self._evaluate(fit)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this before the hooks of its own monitors, whatever the order of callbacks.
        if isinstance(fit := self._run, Fit) and fit.epoch_finished and self._every.due_after(trainer.current_epoch):
            self._evaluate(fit)

    def _evaluate(self, fit: Fit) -> None:
        def work() -> dict[str, float]:
            return self._call(fit)

        with reads_finished(fit.trainer, fit.ranks):
            results = [fit.ranks.on_rank_zero(work)] if self._rank_zero_only else fit.ranks.on_each(work)
        names = dict.fromkeys(name for result in results for name in result)
        values = {name: fmean(result[name] for result in results if name in result) for name in names}
        if fit.ranks.is_global_zero:
            figures = ", ".join(f"{name}={value:.6g}" for name, value in values.items())
            log.info(f"Evaluation at epoch {fit.trainer.current_epoch}, step {fit.trainer.global_step}: {figures}")
        fit.report(self._name, values)

    def _call(self, fit: Fit) -> dict[str, float]:
        module = fit.trainer.lightning_module
        random = RandomState(fit.trainer.strategy.root_device, fit.loaders.train + fit.loaders.validation)
        state, modes = random.get(), [(each, each.training) for each in module.modules()]
        # A metric that syncs on rank 0 alone would wait for ever.
        synced = {each: each.distributed_available_fn for each in module.modules() if isinstance(each, Metric)}
        for metric in synced if self._rank_zero_only else ():
            metric.distributed_available_fn = bool
        module.eval()
        try:
            with torch.no_grad():
                result = self._fn(module)
        finally:
            random.set(state)
            for metric, available in synced.items():
                metric.distributed_available_fn = available
            for each, training in modes:
                each.train(training)  # Parents come first, so each child has the last word.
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
