"""The callbacks: thin adapters from the events of a run to the layers below."""

from lightning_ckpt_hooks import bridge  # noqa: F401  It must import Lightning before any file here does.
