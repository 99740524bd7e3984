"""Ties a `Launch` to its run."""

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.relaunch.changes import Changes
from lightning_ckpt_hooks.relaunch.curves import Curves
from lightning_ckpt_hooks.relaunch.launch import Launch
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.folders import Folders


class Relaunch:
    def __init__(self, run: Run) -> None:
        launch: Launch | None = run.load_request.launch
        if launch is None:  # The Tuner's `fit` has none.
            return
        run.use(Folders).note(**launch.own_notes())
        Changes(run, launch)
        Curves(run, launch)
        run.on(Event.RESTORED, lambda: _announce(run, launch), Order.EXIT)
        run.on_close(lambda: launch.close(failed=run.trainer.interrupted))


def _announce(run: Run, launch: Launch) -> None:
    if run.state.source or run.load_request.alias != "last" or not run.is_global_zero:
        return
    folder = run.use(Folders).checkpoint_stores[0].url
    if run.load_request.is_automatic and launch.number > 1:
        log.info(f"This is fit number {launch.number} of this process on one folder, so it saves to {folder}.")
    elif launch.job.is_restart and launch.number == 1 and not run.state.interrupted:
        warn(
            f"The scheduler has restarted this job, and there is nothing of its earlier attempt in {folder}, or in a "
            "folder that differs from that only in date and time. Starting afresh."
        )
