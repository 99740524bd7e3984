"""Lightning starts the collective of a `sync_dist` value or a metric object wherever that is first read.

A progress bar reads on rank 0 alone, and waits there until the other ranks read too. So they must do that
before they enter a collective of ours.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.logging import Readers, Results
from lightning_ckpt_hooks.distributed.ranks import Ranks


class LazySyncs:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks, self._readers = trainer, ranks, Readers(trainer)
        self._results = {training: Results(trainer, training=training) for training in (True, False)}

    def finish(self) -> None:
        """Call this after hooks that may have read the epoch's values, and before a collective of ours."""
        with self.finished():
            pass

    @contextmanager
    def finished(self) -> Iterator[None]:
        """Put this around collectives of ours inside a hook."""
        if self._ranks.size == 1:
            yield
            return
        results, pending = self._results[self._trainer.training], self._readers.see_epoch_values
        was_read = pending and results.has_computed_objects()
        if pending:
            results.compute_synced()
        was_read = self._ranks.any(was_read)
        yield
        if pending and not was_read:
            results.forget_computed_objects()  # A later hook may still update them.
