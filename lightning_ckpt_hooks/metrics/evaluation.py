"""The global values of a validation or test loop."""

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.metrics.recorder import LogRecorder
from lightning_ckpt_hooks.metrics.rounds import EvalRounds
from lightning_ckpt_hooks.run.run import Run


class EvaluationValues:
    def __init__(self, run: Run) -> None:
        rounds = run.use(EvalRounds)
        self.recorder = LogRecorder(run, training=False, tick=lambda: rounds.tick)
        self.values: dict[str, float] = {}
        rounds.on_loader_end.subscribe(self._reduce)
        run.on(Event.EVAL_HOOKS_DONE, self._reduce, Order.SYNC)

    def _reduce(self) -> None:
        self.values = self.recorder.reduce_epoch(complete=True)
