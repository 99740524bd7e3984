"""The flags that the ranks exchange during each batch, and a user's request as one of them."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.distributed.flags import Flag, SyncedFlags
from lightning_ckpt_hooks.run.run import Run


class BatchFlags(SyncedFlags):
    """Whoever acts on a flag calls `agree` first. What a rank learns inside a batch is acted on after the next."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.ranks)
        if run.ranks.size > 1:  # Starting at the batch's end would slow a short step by 10%.
            run.on(Event.BATCH_START, self.start, Order.SYNC)
            run.on(Event.BEFORE_TRAIN_END, self.agree, Order.SYNC)  # No exchange may outlast training.


@dataclass
class Request:
    """Made on any one rank, from any thread, and granted on all. It belongs to a callback, and outlives a run."""

    _is_made: bool = False

    def make(self) -> None:
        self._is_made = True

    def flag_in(self, run: Run) -> Flag:
        flag = run.use(BatchFlags).flag(self._take)
        run.on_close(lambda: self.make() if flag.value else None)  # It came too late, so the next `fit` grants it.
        return flag

    def grants(self, run: Run) -> Callable[[], bool]:
        """A function that is True once for each request. All ranks call it together."""
        flags, flag = run.use(BatchFlags), self.flag_in(run)

        def is_granted() -> bool:
            flags.agree()
            return bool(flag.take())

        return is_granted

    def _take(self) -> bool:
        if not self._is_made:
            return False
        self._is_made = False
        return True
