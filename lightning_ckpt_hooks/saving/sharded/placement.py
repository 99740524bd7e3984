"""Where shards can be saved: each rank writes its own into one folder on a disk."""

from contextlib import suppress
from functools import partial

from lightning_ckpt_hooks.bridge.strategies import takes_local_paths_only
from lightning_ckpt_hooks.filesystems.base import Store, temporary_name
from lightning_ckpt_hooks.filesystems.locate import is_local
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.run.run import Run


def require_disk(run: Run, dirpath: str) -> None:
    """The strategies would take "s3://bucket" for a local folder named "s3:"."""
    if takes_local_paths_only(run.trainer) and not is_local(dirpath):
        raise ValueError(
            f"{type(run.trainer.strategy).__name__} cannot save to {dirpath}. Give `dirpath` a folder that all ranks "
            f"share, and add `CheckpointMirror({dirpath!r})`, which uploads each checkpoint and resumes from there."
        )


def require_shared(run: Run, store: Store) -> None:
    """All ranks call this. Each writes a file, which rank 0 must see."""
    ranks = run.ranks
    names = [temporary_name(f"{run.state.launch_id}-{rank}") for rank in range(ranks.size)]
    try:
        ranks.on_each(partial(retrying, store, partial(store.write, names[ranks.rank], lambda stream: None)))
        unseen = ranks.on_rank_zero(lambda: [rank for rank, name in enumerate(names) if not store.stat(name)])
    finally:
        with suppress(OSError):
            store.remove(names[ranks.rank])
    if unseen:
        raise ValueError(
            f"{store.url} is another folder on rank {unseen[0]} than on rank 0, so no sharded checkpoint there would "
            "be whole. Give `dirpath` a folder that all ranks share."
        )
