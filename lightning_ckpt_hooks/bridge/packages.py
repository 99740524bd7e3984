"""Import both of Lightning's packages, and leave the user's own as it was.

They share one module for messages, which each points at its own logger when it is imported.
"""

import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import ModuleType

from lightning_utilities.core import rank_zero

_NAMES = "lightning.pytorch", "pytorch_lightning"


def _import_both() -> tuple[ModuleType, ...]:
    if not any(name in sys.modules for name in _NAMES):
        importlib.import_module("lightning.pytorch")
        rank_zero.log.addFilter(_redirect_standalone)  # The user may yet import either.
    bound = rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning
    packages = tuple(importlib.import_module(name) for name in _NAMES)
    rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning = bound
    return packages


def _redirect_standalone(record: logging.LogRecord) -> bool:
    """Send the messages of `pytorch_lightning` to the logger that it would have bound."""
    if not {"pytorch_lightning", "lightning_fabric"} & set(PurePath(record.pathname).parts):
        return True
    logger = logging.getLogger("pytorch_lightning.utilities.rank_zero")
    if logger.isEnabledFor(record.levelno):
        record.name = logger.name
        logger.handle(record)
    return False


PACKAGES = _import_both()
"""The same code under two names, each with classes of its own."""


def filter_notes(rewrite: Callable[[logging.LogRecord], bool]) -> Callable[[], None]:
    """Let `rewrite` see Lightning's notes before any other filter. Returns what ends that."""
    filters = rank_zero.log.filters
    filters.insert(0, rewrite)
    return partial(filters.remove, rewrite)
