from lightning_ckpt_hooks.bridge.base import Hook


class LogReducer(Hook):
    """Make what `self.log` sends to loggers, monitors and schedulers the value over all ranks.

    Values pair by name and travel in one collective, on the steps where something reads them. Means are
    weighted by batch size. Values logged with `sync_dist`, and torchmetrics objects, stay as they are.

    >>> reducer = LogReducer()
    """

    _shows_global_values = True
