"""The one warning that says why a resumed run is not exact."""

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.draw_watch import DrawWatch

_WORKERS_DRAW = (
    "DataLoader workers draw random numbers, which differ from here on. The order of samples is exact. "
    "`ExactResume(replay=True)`, without persistent workers, is exact in all"
)


class InexactWarning:
    """Given after the first resumed batch, and for workers that draw only later, at that epoch's end."""

    def __init__(self, run: Run) -> None:
        self._ranks = run.ranks
        self._reasons: list[str] | None = None
        self._draws: list[DrawWatch] = []
        run.on(Event.BATCH_LOGGED, self._after_batch)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._after_epoch)

    def start(self, reasons: list[str], draws: list[DrawWatch]) -> None:
        self._reasons, self._draws = reasons, draws

    def _after_batch(self) -> None:
        if self._reasons is not None:
            self._report()

    def _after_epoch(self) -> None:
        if self._draws:
            self._report()
            self._draws = []

    def _report(self) -> None:
        own, self._reasons = self._reasons or [], None
        if any(each.seen for each in self._draws):
            own.append(_WORKERS_DRAW)
        reasons = list(dict.fromkeys(reason for theirs in self._ranks.gather(own) for reason in theirs))
        if _WORKERS_DRAW in reasons:
            self._draws = []
        if reasons and self._ranks.is_global_zero:
            warn(f"ExactResume cannot go on bit for bit: {'; '.join(reasons)}.")
