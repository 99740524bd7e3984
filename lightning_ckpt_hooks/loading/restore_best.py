"""End training with the best weights in the module, as ModelScope's `restore_best` does."""

from collections.abc import Callable
from functools import partial

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import refuse_sharded
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.loading.delivery import load_on_all
from lightning_ckpt_hooks.loading.warm_start import load_weights
from lightning_ckpt_hooks.run.run import Run


def restore_best_at_end(run: Run, best_path: Callable[[], str]) -> None:
    refuse_sharded(run.trainer, "`restore_best`")
    run.on(Event.FIT_LOOP_DONE, partial(_restore, run, best_path), Order.EXIT)


def _restore(run: Run, best_path: Callable[[], str]) -> None:
    if path := best_path():
        module = run.trainer.lightning_module
        weights = find_weights(load_on_all(run.ranks, path, unpickle=True), path).weights  # It is this run's own file.
        run.ranks.on_each(partial(load_weights, module, None, weights, path, strict=module.strict_loading))
