"""Keep `trainer.save_checkpoint` from writing through one of our links."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import own_callbacks
from lightning_ckpt_hooks.filesystems.local import LocalStore
from lightning_ckpt_hooks.filesystems.locate import is_local, split


def save_without_links(original: Any, trainer: Trainer, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning may write into an existing file, which would change it under its other names too."""
    if own_callbacks(trainer) and trainer.is_global_zero and is_local(str(filepath)):
        store, name = split(filepath)
        if isinstance(store, LocalStore):
            store.detach(name)
    return original(trainer, filepath, *args, **kwargs)
