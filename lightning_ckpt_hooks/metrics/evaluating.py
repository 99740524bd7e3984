"""Evaluate a module in the middle of training, and leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_ckpt_hooks.torch_state.random_state import RandomState


@contextmanager
def evaluating(module: nn.Module, random: RandomState) -> Iterator[None]:
    """Eval mode and no gradients. Each module's mode and the random state are then restored."""
    state, modes = random.get(), [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        random.set(state)
        for each, training in modes:
            each.train(training)  # Parents come first, so each child's own mode wins.
