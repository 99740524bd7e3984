"""`LearningRateFinder` and `BatchSizeFinder`, which search before a resume has restored the loops."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.compat import require

_tuned: "weakref.WeakKeyDictionary[Trainer, set[str]]" = weakref.WeakKeyDictionary()


def tuned_names(trainer: Trainer) -> set[str]:
    """The hyperparameters that a finder sets or has set, with "lr" for any rate. It has no accessor for them."""
    names = _tuned.setdefault(trainer, set())
    for finder in builtin_callbacks(trainer, "LearningRateFinder"):
        require(finder, "_attr_name")
        names |= {"lr", finder._attr_name or "learning_rate"}
    for finder in builtin_callbacks(trainer, "BatchSizeFinder"):
        require(finder, "_batch_arg_name")
        names.add(finder._batch_arg_name)
    return names


def is_tuning(trainer: Trainer) -> bool:
    """The Tuner calls `fit` with a finder that ends it after the search."""
    tuned_names(trainer)
    finders = builtin_callbacks(trainer, "LearningRateFinder", "BatchSizeFinder")
    return any(vars(each).get("_early_exit") for each in finders)


@contextmanager
def keeping_loaded_checkpoint(trainer: Trainer) -> Iterator[None]:
    """A search ends by loading a checkpoint of its own, which makes Lightning forget the one to resume from."""
    connector = trainer._checkpoint_connector
    require(connector, "_loaded_checkpoint _ckpt_path")
    kept = connector._loaded_checkpoint, connector._ckpt_path
    yield
    connector._loaded_checkpoint, connector._ckpt_path = kept
