"""Lightning starts the collective of a `sync_dist` value or a metric object wherever that is first read.

A progress bar reads on rank 0 alone, and waits there until the other ranks read too. So they must do that
before they enter a collective of ours.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ckpt_hooks.distributed.ranks import Ranks


def compute_synced(results: Any) -> None:
    """Make the collectives that a read of the epoch's values would make, in Lightning's order."""
    for _, result in results.valid_items():
        if not result.is_tensor or result.meta.sync.should:
            results._get_cache(result, False)


@contextmanager
def reads_finished(trainer: Any, ranks: Ranks) -> Iterator[None]:
    """For collectives of ours inside a hook. Later hooks may still update a metric object."""
    if ranks.size == 1:
        yield
        return
    results, objects = trainer._results, []
    if results is not None and trainer._logger_connector._first_loop_iter is None:
        objects = [each for _, each in results.valid_items() if not each.is_tensor and each.meta.on_epoch]
        was_read = any(each._computed is not None for each in objects)
        compute_synced(results)
    was_read = ranks.any(bool(objects) and was_read)
    yield
    if not was_read:
        for each in objects:
            each._computed = each.value._computed = None
