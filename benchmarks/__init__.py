"""Our callbacks beside their peers, as ratios from one run. See docs/performance.md."""

import logging
import warnings

import lightning  # noqa: F401  It sets its log levels on import.
import pytorch_lightning  # noqa: F401

warnings.simplefilter("ignore")
for name in "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_ckpt_hooks":
    logging.getLogger(name).setLevel(logging.ERROR)
