"""The warning, given once per launch, that says why a resume is not exact, or will not be."""

from lightning_ckpt_hooks.bridge.events import Event
from lightning_ckpt_hooks.exact_resume.data.worker_draws import WorkerDraws
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run

_WORKERS_DRAW = (
    "DataLoader workers draw random numbers, which differ from here on. The order of samples is exact. "
    "`ExactResume(replay=True)`, without persistent workers, is exact in all"
)


class InexactWarning:
    """Warns after the first resumed batch, and at that epoch's end for causes that show only later."""

    def __init__(self, run: Run) -> None:
        self._ranks = run.ranks
        self._reasons: list[str] | None = None
        self._draws: list[WorkerDraws] = []
        self._as_stock, self._has_warned_ahead = "", False
        run.on(Event.BATCH_START, self._before_batch)
        run.on(Event.BATCH_LOGGED, self._after_batch)
        run.on(Event.BEFORE_EPOCH_HOOKS, self._after_epoch)

    def warn_ahead(self, reasons: list[str]) -> None:
        """On rank 0, at a save."""
        if reasons and not self._has_warned_ahead:
            self._has_warned_ahead = True
            warn(f"A resume from this run's checkpoints will not be bit for bit: {'; '.join(dict.fromkeys(reasons))}.")

    def start_as_stock(self, why: str) -> None:
        self._as_stock = why

    def _before_batch(self) -> None:
        """Warn only once a batch starts: a finished job trains no batch, and needs no warning."""
        why, self._as_stock = self._as_stock, ""
        if why and self._ranks.is_global_zero:
            warn(f"{why}, so training goes on as in stock Lightning, not bit for bit.")

    def start(self, reasons: list[str], draws: list[WorkerDraws]) -> None:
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
            self._has_warned_ahead = True
            warn(f"This resume works, but cannot go on bit for bit: {'; '.join(reasons)}.")
