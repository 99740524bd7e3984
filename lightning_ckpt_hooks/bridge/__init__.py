"""Turns Lightning's loops into events. The only place for its private names, and no place for policy."""

import lightning_ckpt_hooks.bridge.packages  # noqa: F401  It must be the first to import Lightning.
