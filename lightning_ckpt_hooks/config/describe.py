"""`describe_callbacks`."""

from collections.abc import Iterable
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import OwnCallback, hooks_of, in_lightning_order

# Our callbacks act at points of the loops that are not all Lightning hooks.
_WHERE = {
    "BestCheckpoint": "saves after a batch, validation or epoch with a winning value, after all hooks",
    "BestStatsTracker": "after each validation and epoch, and at the end of training",
    "CheckpointLoader": "on_fit_start",
    "EarlyStopper": "after each validation and epoch",
    "ExactResume": "at each save, and before the first resumed batch",
    "CheckpointMirror": "in the background, after each save",
    "ExactValidation": "as validation and test batches are loaded",
    "IntervalCheckpoint": "saves after a batch or epoch that is due, after all hooks",
    "LogPrinter": "after each batch that is due, validation and epoch",
    "LogReducer": "before logged values are read",
    "PeriodicEvaluation": "on_train_epoch_end, before all monitors",
    "SamplerEpochSetter": "before each train and validation iterator is made",
    "SubmoduleSaver": "exports after an epoch or a winning value, after all hooks",
    "TensorBoardStats": "after each batch that is due",
}


def describe_callbacks(callbacks: Iterable[Any]) -> str:
    """A table of where each callback acts, in the order in which Lightning will call them.

    >>> from lightning_ckpt_hooks import IntervalCheckpoint, LogReducer
    >>> print(describe_callbacks([IntervalCheckpoint(), LogReducer()]))
    1. LogReducer          before logged values are read
    2. IntervalCheckpoint  saves after a batch or epoch that is due, after all hooks
    """
    ordered = in_lightning_order(callbacks)
    width = max((len(type(each).__name__) for each in ordered), default=0)
    return "\n".join(f"{n}. {type(each).__name__:{width}}  {_where(each)}" for n, each in enumerate(ordered, 1))


def _where(callback: Any) -> str:
    if not isinstance(callback, OwnCallback):
        return ", ".join(hooks_of(callback)) or "no hooks"
    names = (kind.__name__ for kind in type(callback).__mro__)
    return next((_WHERE[name] for name in names if name in _WHERE), None) or str(vars(callback)["_position"])
