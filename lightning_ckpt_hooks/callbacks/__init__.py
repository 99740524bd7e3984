"""The callbacks: thin adapters from the events of a run to the layers below."""

import lightning_ckpt_hooks.bridge  # noqa: F401  It must import Lightning before any file here does.
