"""The global values of the training loop. Steps are reduced only when something asks for them."""

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.distributed.fused import Total
from lightning_ckpt_hooks.metrics.recorder import Key, LogRecorder, by_name
from lightning_ckpt_hooks.run.run import Run


class TrainingValues:
    def __init__(self, run: Run) -> None:
        self._progress = run.progress
        self.recorder = LogRecorder(run, training=True, tick=lambda: self._progress.batches_done)
        self._steps: dict[Key, Total] = {}
        self._settled = -1

    def reduce_steps(self) -> None:
        self._steps = self.recorder.reduce_steps()

    def settle_steps(self) -> None:
        """Reduce the finished batch's values, unless they are reduced already."""
        if self._settled != self._progress.batches_done:
            self._settled = self._progress.batches_done
            self.reduce_steps()

    def step_values(self, *, this_batch: bool) -> dict[str, float]:
        """The latest values of this epoch, or only those of this batch."""
        self.settle_steps()
        totals = {key: total for key, total in self._steps.items() if total.tick == self._settled or not this_batch}
        return by_name(totals, self.recorder.steps)


class EpochValues:
    """Reduced once the hooks at the epoch's end have logged, and before stock monitors read."""

    def __init__(self, run: Run) -> None:
        self._recorder = run.use(TrainingValues).recorder
        self.values: dict[str, float] = {}
        self._after_monitors_too = self._reduced = False
        run.on(Event.BEFORE_MONITORS, self._before_monitors, Order.SYNC)
        run.on(Event.EPOCH_HOOKS_DONE, self._after_hooks, Order.SYNC)

    def reduce_after_monitors_too(self) -> None:
        """A monitor may log as well."""
        self._after_monitors_too = True

    def _before_monitors(self) -> None:
        self.values, self._reduced = self._recorder.reduce_epoch(complete=True), True

    def _after_hooks(self) -> None:
        if self._after_monitors_too or not self._reduced:
            self.values = self._recorder.reduce_epoch(complete=True)
        self._reduced = False
