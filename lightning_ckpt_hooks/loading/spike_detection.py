"""Lightning's `SpikeDetection` fails to load its own state."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.patches import Patches


@contextmanager
def loadable_spike_detection(trainer: Trainer) -> Iterator[None]:
    """Its `load_state_dict` uses `self.running`, but the attribute is named `running_mean`."""
    patches = Patches()
    for each in builtin_callbacks(trainer, "SpikeDetection"):
        if not hasattr(each, "running"):
            patches.set(each, "running", each.running_mean)
    try:
        yield
    finally:
        patches.undo()
