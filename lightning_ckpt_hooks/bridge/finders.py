"""`LearningRateFinder` and `BatchSizeFinder`, which search before a resume has restored the loops."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.compat import require


def tuned_names(trainer: Trainer) -> set[str]:
    """The hyperparameters that a finder sets. It has no accessor for them."""
    names = set()
    for finder in builtin_callbacks(trainer, "LearningRateFinder"):
        require(finder, "_attr_name")
        names |= {finder._attr_name} if finder._attr_name else {"lr", "learning_rate"}
    for finder in builtin_callbacks(trainer, "BatchSizeFinder"):
        require(finder, "_batch_arg_name")
        names.add(finder._batch_arg_name)
    return names


@contextmanager
def keeping_loaded_checkpoint(trainer: Trainer) -> Iterator[None]:
    """A search ends by loading a checkpoint of its own, which makes Lightning forget the one to resume from."""
    connector = trainer._checkpoint_connector
    require(connector, "_loaded_checkpoint _ckpt_path")
    kept = connector._loaded_checkpoint, connector._ckpt_path
    yield
    connector._loaded_checkpoint, connector._ckpt_path = kept
