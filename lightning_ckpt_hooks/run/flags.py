"""The flags that the ranks exchange during each batch, and a user's request as one of them."""

from dataclasses import dataclass

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.distributed.flags import SyncedFlags
from lightning_ckpt_hooks.run.run import Run


class BatchFlags(SyncedFlags):
    def __init__(self, run: Run) -> None:
        super().__init__(run.ranks)
        if run.ranks.size > 1:  # Starting only at the batch's end would cost a short step a tenth.
            run.on(Event.BATCH_START, self.start, Order.SYNC)
        run.on(Event.BATCH_END, self.finish, Order.SYNC)


@dataclass
class Request:
    """Made on any one rank, from any thread, and granted on all."""

    _made: bool = False
    granted: bool = False

    def make(self) -> None:
        self._made = True

    def attach(self, run: Run) -> None:
        run.use(BatchFlags).add(self._read, self._grant)

    def take(self) -> bool:
        """True once for each grant."""
        granted, self.granted = self.granted, False
        return granted

    def _read(self) -> bool:
        if not self._made:
            return False
        self._made = False
        return True

    def _grant(self, _: int) -> None:
        self.granted = True
