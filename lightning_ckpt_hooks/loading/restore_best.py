"""End training with the best weights in the module."""

from collections.abc import Callable

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import delegates_writing, is_sharded, require_torch_shards
from lightning_ckpt_hooks.loading import any_module
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.run.run import Run


def restore_best_at_end(run: Run, best_path: Callable[[], str], on_restored: Callable[[], None]) -> None:
    require_torch_shards(run.trainer, "`restore_best=True`")
    run.use(Verifier)

    def restore() -> None:
        trainer, path = run.trainer, best_path()
        if path:
            if delegates_writing(trainer) and not is_sharded(trainer):
                content = trainer.strategy.load_checkpoint(path)
            else:
                content = any_module.read(run, path, unpickle=True)  # It is this run's own file.
            try:
                any_module.load(run, None, content, path, strict=trainer.lightning_module.strict_loading, is_own=True)
            except ValueError as error:
                raise ValueError(
                    f"Training is done and saved, but `restore_best=True` failed: {error} It runs after "
                    "`on_train_end`. Code that changes layers, such as a merge of adapters, belongs in `on_fit_end`."
                ) from error
            on_restored()
        if run.is_global_zero and path:
            log.info(f"The module now has the weights of {path}.")
        elif run.is_global_zero:
            warn("There is no best checkpoint, so `restore_best=True` leaves the last weights in the module.")

    run.on(Event.FIT_LOOP_DONE, restore, Order.EXIT)
